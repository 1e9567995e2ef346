import numpy as np
import pytest

from unspool_client import copying
from unspool_client.connection import MAX_MESSAGE_BYTES


@pytest.fixture(autouse=True)
def several_threads(monkeypatch):
    monkeypatch.setattr(copying, "BYTES_A_THREAD", 2**8)
    monkeypatch.setattr(copying.os, "cpu_count", lambda: 4)


@pytest.mark.parametrize("shape", [(3, 101, 37), (1, 2, 700), (5, 1, 1), (60, 9, 11)])
def test_planes_become_a_contiguous_image(shape):
    planes = np.random.default_rng(0).random(shape, np.float32)
    image = copying.bands_last(planes)
    assert image.flags.c_contiguous and np.array_equal(image, planes.transpose(1, 2, 0))


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize("extra_rows, dtype, used", [(0, np.uint16, True), (1, np.uint16, False), (0, np.uint8, False)])
def test_prepared_arrays_are_used_only_if_they_fit(count, extra_rows, dtype, used):
    arrays = [np.random.default_rng(n).integers(0, 2**16, (50 + n, 40, 3), np.uint16) for n in range(count)]
    shapes = [(len(array) + extra_rows, 40, 3) for array in arrays]
    with copying.preparing(shapes, np.dtype(dtype), MAX_MESSAGE_BYTES) as spares:
        found = copying.copies(arrays, spares())
        assert [copy is spare for copy, spare in zip(found, spares(), strict=True)] == [used] * count
    assert all(map(np.array_equal, found, arrays))


def test_nothing_is_prepared_for_a_result_that_no_response_holds():
    with copying.preparing([(2**20, 2**20, 3)], np.dtype(np.uint8), MAX_MESSAGE_BYTES) as spares:
        assert spares() == []
