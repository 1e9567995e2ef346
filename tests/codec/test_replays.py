"""Small plans whose size keeps coming are decoded from recorded launches, which must change nothing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.codec.files import rewritten
from tests.pictures import photograph
from unspool import Codec, InputError
from unspool.common.devices import to_host

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cases():
    """Files of one size that differ in all else, and their pixels from a batch too large to be recorded."""
    codec, image = Codec(device="gpu"), photograph(400, 700)
    files = [codec.encode(np.roll(image, 31 * n, 1), 1 + n % 6, ("psnr", "vision")[n % 2]) for n in range(12)]
    return files, list(map(to_host, codec.decode_batch(files)))


def test_each_file_and_region_keeps_its_own_pixels(cases):
    codec = Codec(device="gpu")
    for region in (None, (9, 400, 200, 250), (0, 0, 50, 60), None):
        top, left, height, width = region or (0, 0, 400, 700)
        found = [codec.decode(file, region) for file in cases[0]]
        for image, expected in zip(found, cases[1], strict=True):
            assert np.array_equal(to_host(image), expected[top : top + height, left : left + width])
    assert len(codec._backend._replays._recordings) == 2


def test_a_damaged_file_fails_only_its_own_call_among_threads(cases):
    codec, (files, images) = Codec(device="gpu"), cases
    damaged = rewritten(files[0], lambda tiles: tiles[::-1])

    def decode(number):
        if number % 3:
            assert np.array_equal(to_host(codec.decode(files[number % 12])), images[number % 12])
        else:
            with pytest.raises(InputError, match="valid stream"):
                codec.decode(damaged)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode, range(120)))
    assert codec._backend._replays._recordings
