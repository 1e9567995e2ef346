"""GpuCoder on a machine with no GPU: its kernels compiled for the host, and host memory in place of the GPU's."""

import ctypes
import importlib.util
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from unspool.codec.exact.kernels import KERNELS


class Idle:
    """A device or a stream. Everything has finished by the time that it returns."""

    id = ptr = 0

    def __init__(self, *arguments, **options):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def synchronize(self):
        pass


def memory(size):
    held = np.full(size, 0xAB, np.uint8)
    return SimpleNamespace(held=held, size=size, ptr=held.ctypes.data)


def emulated_coder(folder):
    (folder / "kernels.cu").write_text(KERNELS.source)
    options = ["-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-strict-aliasing", "-shared", "-fPIC"]
    source = Path(__file__).with_name("warp_on_host.cpp")
    subprocess.run(["g++", *options, "-I", folder, source, "-o", folder / "kernels.so"], check=True)
    library, one_warp = ctypes.CDLL(str(folder / "kernels.so")), threading.Lock()

    def as_c(value):
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            return value.ctypes
        return ctypes.c_void_p(int(value)) if isinstance(value, np.uintp) else value

    def launch(name, grid, block, *arguments):
        assert block == (32,)
        with one_warp:
            getattr(library, f"launch_{name}")(*grid, *map(as_c, arguments))

    runtime = SimpleNamespace(
        memcpyAsync=lambda target, source, size, *_: ctypes.memmove(target, source, size),
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
    )
    cuda = SimpleNamespace(
        Device=Idle, Stream=Idle, get_current_stream=Idle, Memory=memory, alloc_pinned_memory=bytearray, runtime=runtime
    )
    names = ("ndarray", "empty", "zeros", "asarray", "ascontiguousarray", "bincount")
    specification = importlib.util.find_spec("unspool.codec.exact.gpu")
    module = importlib.util.module_from_spec(specification)
    with mock.patch.dict(sys.modules, cupy=SimpleNamespace(cuda=cuda, **{name: getattr(np, name) for name in names})):
        specification.loader.exec_module(module)
    module.KERNELS = SimpleNamespace(load=lambda name: None, launch=launch)
    module._address = lambda array: array.ctypes.data
    # Small enough for small images to be divided.
    module.LOAD_SAMPLES, module.UPLOAD_BYTES, module.ENCODING_BYTES = 100_000, 10_000, 400_000
    return module.GpuCoder()
