"""Keeping decoding off the default CUDA stream, where it would wait for the model."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unspool.common.devices import array_module


@contextmanager
def side_stream(gpu: int | None) -> Iterator[Any]:
    """Make the GPU current, None being the current one, with a CuPy stream that belongs to this thread."""
    with array_module("gpu").cuda.Device(gpu) as device, _stream(device.id, threading.get_ident()) as stream:
        yield stream


@functools.cache
def _stream(_gpu: int, _thread: int) -> Any:
    return array_module("gpu").cuda.Stream(non_blocking=True)
