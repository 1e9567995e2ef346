import os
from pathlib import Path

import pytest

from unspool.common.devices import gpu_count

SHARED_DATA = Path(os.environ.get("UNSPOOL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        if os.environ.get("UNSPOOL_REQUIRE_GPU"):
            pytest.fail("UNSPOOL_REQUIRE_GPU is set, but no GPU is visible")
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shared_data():
    """Return a function that finds a folder of the optional test corpus, or skips the test."""

    def find(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"{name} is not in {SHARED_DATA}; set UNSPOOL_TEST_DATA")
        return SHARED_DATA / name

    return find
