"""Whether this Triton can be trusted with a Python model's GPU outputs.

When its GPU pool is full, an ensemble puts a step's output in its pinned pool. The Python backend never copies a GPU
output there, and reports no error, so the next step reads whatever that memory held before.
"""

import argparse
import functools
from collections.abc import Sequence

import psutil


def has_pinned_pool(triton_command: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--pinned-memory-pool-byte-size", dest="size")
    return bool(parser.parse_known_args(triton_command)[0].size != "0")


@functools.cache
def takes_gpu_outputs() -> bool:
    """For a model's process, whose parent is Triton."""
    parent = psutil.Process().parent()
    return parent is not None and not has_pinned_pool(parent.cmdline())
