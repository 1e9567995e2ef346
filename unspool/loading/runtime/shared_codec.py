"""One codec for all of a process's loaders and pipelines, because starting one takes seconds and GPU memory."""

import functools
import os
import threading

from unspool.codec import Checkpoint, load_checkpoint
from unspool.codec.staged import StagedCodec
from unspool.common.devices import Device, array_module
from unspool.loading.data.catalog import Location


def shared_codec(checkpoint: Location | None, device: Device) -> StagedCodec:
    """For the GPU, the current one. A forked process gets its own, since a codec's threads do not survive that."""
    gpu = array_module("gpu").cuda.Device().id if device == "gpu" else None
    with _lock(os.getpid()):
        return _codec(load_checkpoint(checkpoint), gpu, os.getpid())


@functools.cache
def _lock(_process: int) -> threading.Lock:
    return threading.Lock()


@functools.lru_cache(maxsize=8)
def _codec(checkpoint: Checkpoint, gpu: int | None, _process: int) -> StagedCodec:
    return StagedCodec(checkpoint.folder, "cpu" if gpu is None else "gpu")
