import shutil

import pytest

from tests.codec.exact.emulation import emulated_coder
from unspool import Codec


@pytest.fixture(scope="session", params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def codec(request, tmp_path_factory):
    if request.param != "emulated":
        return Codec(device=request.param)
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    codec, coder = Codec(device="cpu"), emulated_coder(tmp_path_factory.mktemp("kernels"))
    codec._backends.exact = lambda: coder
    return codec


@pytest.fixture(scope="session")
def cpu():
    return Codec(device="cpu")
