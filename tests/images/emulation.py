import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from unspool.images.resizing import KERNELS


def kernels_on_host(folder):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    (folder / "source.cu").write_text(KERNELS.source)
    source, library = Path(__file__).with_name("cuda_on_host.cpp"), folder / "kernel.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-I", folder, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))
