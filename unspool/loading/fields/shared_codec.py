"""One codec for all of a process's loaders and pipelines, because starting one takes seconds and GPU memory."""

import threading

from cachetools import LRUCache

from unspool.codec import Checkpoint, load_checkpoint
from unspool.codec.staged import StagedCodec
from unspool.common.devices import Device, array_module
from unspool.common.forks import ProcessLocal
from unspool.loading.data.catalog import Location

_codecs: ProcessLocal[tuple[threading.Lock, LRUCache[tuple[Checkpoint, int | None], StagedCodec]]]
_codecs = ProcessLocal(lambda: (threading.Lock(), LRUCache(8)))


class _BackgroundCodec(StagedCodec):
    _is_urgent = False  # A model that trains beside it loses less if its kernels are not overtaken.


def shared_codec(checkpoint: Location | None, device: Device) -> StagedCodec:
    """For the GPU, the current one."""
    gpu = array_module("gpu").cuda.Device().id if device == "gpu" else None
    lock, codecs = _codecs.get()
    with lock:
        if (key := (load_checkpoint(checkpoint), gpu)) not in codecs:
            codecs[key] = _BackgroundCodec(key[0].folder, device)
        return codecs[key]
