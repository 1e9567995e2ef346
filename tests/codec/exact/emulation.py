"""GpuCoder on a machine with no GPU: its kernels compiled for the host, and host memory in place of the GPU's."""

import ctypes
import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from unspool.codec.exact.kernels import KERNELS


class Idle:
    """A device, a stream or an event. Everything has finished by the time that it returns."""

    id = ptr = 0
    done = True

    def __init__(self, *arguments, **options):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def synchronize(self):
        pass

    def record(self):
        return self

    def wait_event(self, event):
        pass


def emulated_coder(folder):
    (folder / "kernels.cu").write_text(KERNELS.source)
    options = ["-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-strict-aliasing", "-shared", "-fPIC"]
    source = Path(__file__).with_name("warp_on_host.cpp")
    subprocess.run(["g++", *options, "-I", folder, source, "-o", folder / "kernels.so"], check=True)
    library = ctypes.CDLL(str(folder / "kernels.so"))

    def as_c(value):
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            return value.ctypes
        return ctypes.c_void_p(int(value)) if isinstance(value, np.integer) else value

    def launch(name, grid, block, *arguments):
        assert block == (32,)
        getattr(library, f"launch_{name}")(*grid, *map(as_c, arguments))

    runtime = SimpleNamespace(
        memcpyAsync=lambda target, source, size, *_: ctypes.memmove(target, source, size),
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
    )
    cuda = SimpleNamespace(
        Device=Idle, Stream=Idle, get_current_stream=Idle, alloc_pinned_memory=bytearray, runtime=runtime
    )
    names = ("ndarray", "empty", "zeros", "asarray", "ascontiguousarray")
    specification = importlib.util.find_spec("unspool.codec.exact.gpu")
    module = importlib.util.module_from_spec(specification)
    with mock.patch.dict(sys.modules, cupy=SimpleNamespace(cuda=cuda, **{name: getattr(np, name) for name in names})):
        specification.loader.exec_module(module)
    module.KERNELS = SimpleNamespace(launch=launch)
    module._address = lambda array: array.ctypes.data
    # Small enough for small images to be divided.
    module.UPLOAD_BYTES, module.ENCODING_BYTES, module.STREAMS, module.PINNED_BUFFERS = 10_000, 400_000, 2, 3
    return module.GpuCoder()
