import shutil

import pytest

from tests.codec.exact.emulation import emulated_coder
from unspool import Codec


@pytest.fixture(scope="session", params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def codec(request, tmp_path_factory):
    codec = Codec(device="gpu" if request.param == "gpu" else "cpu")
    if request.param == "emulated":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        coder = emulated_coder(tmp_path_factory.mktemp("kernels"))
        codec._backends.exact = lambda: coder
    codec._backends.exact().fewest_samples = 0  # or the CPU would encode these small images
    return codec


@pytest.fixture(scope="session")
def cpu():
    return Codec(device="cpu")
