"""A copy that bypasses the CPU's caches, for bytes that only the GPU will read.

An ordinary copy first reads the memory that it overwrites, which costs a third of the bandwidth.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from unspool.common.addresses import bytes_at
from unspool.common.jit import jit

LINE = 64


@intrinsic
def _copy_line(typing: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE // 8).as_pointer()
        target, source = (builder.inttoptr(address, line) for address in addresses)
        store = builder.store(builder.load(source, align=1), target, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(numba.intp, numba.intp), generate


@intrinsic
def _finish_stores(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), generate


@jit
def streaming_copy(target: np.ndarray, source: np.ndarray) -> None:
    """Both are contiguous bytes."""
    if len(target) != len(source):
        raise ValueError("a copy's ends differ in size")
    to, start = int(np.intp(target.ctypes.data)), int(np.intp(source.ctypes.data))
    first = min(-to % LINE, len(target))
    last = first + (len(target) - first) // LINE * LINE
    for offset in range(first):
        target[offset] = source[offset]
    for offset in range(first, last, LINE):
        _copy_line(to + offset, start + offset)  # type: ignore[call-arg]
    for offset in range(last, len(target)):
        target[offset] = source[offset]
    _finish_stores()  # type: ignore[call-arg]


@jit
def streaming_join(parts: np.ndarray, target: np.ndarray) -> None:
    """Write runs of bytes end to end. Each row of `parts` starts with an address and a length."""
    done = 0
    for part in parts:
        streaming_copy(target[done : done + part[1]], bytes_at(part[0], part[1]))
        done += part[1]
