"""What photographs lack, in both tunings: flat and saturated colour, text, line art and noise."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.pictures import psnr
from unspool.common.devices import to_host

pytestmark = pytest.mark.parametrize("tune", ["psnr", "vision"])
ROWS, COLUMNS = np.mgrid[:96, :96]


def round_trip(codec, image, tune, quality=3):
    return to_host(codec.decode(codec.encode(image, quality, tune)))


@pytest.mark.parametrize(
    "colour", [(0, 0, 0), (255, 255, 255), (128, 128, 128), (255, 0, 0), (0, 255, 255), (0, 0, 255)]
)
def test_flat_colour_stays_flat_across_tiles(codec, tune, colour):
    image = np.full((80, 600, 3), colour, np.uint8)
    error = np.abs(round_trip(codec, image, tune).astype(int) - image)
    assert error[16:-16, 16:-16].max() <= 4
    assert error.max() <= 8  # The corner pixels are the worst.


@pytest.mark.parametrize("shift", [0, 3])
def test_a_saturated_chequerboard_keeps_its_colours(codec, tune, shift):
    squares = ((ROWS + shift) // 8 + (COLUMNS + shift) // 8) % 2
    board = np.where(squares[..., None], [250, 30, 30], [30, 60, 250]).astype(np.uint8)
    assert psnr(board, round_trip(codec, board, tune)) > 16.5


def test_text_and_lines_stay_readable(codec, tune):
    page = Image.new("RGB", (192, 96), "white")
    ImageDraw.Draw(page).text((4, 4), "Encoded bytes in,\ntensors out.", "black", font_size=20)
    assert psnr(np.array(page), round_trip(codec, np.array(page), tune)) > 28
    for top in range(0, 96, 9):
        ImageDraw.Draw(page).line((0, top, 191, 95 - top), "black")
    assert psnr(np.array(page), round_trip(codec, np.array(page), tune)) > 20


def test_what_cannot_be_kept_is_no_worse_than_its_mean(codec, tune):
    stripes = np.where((COLUMNS % 2)[..., None], [255, 0, 255], [0, 255, 0])
    for noise in (np.random.default_rng(0).integers(0, 256, (96, 96, 3)), (ROWS + COLUMNS) % 2 * 255, stripes):
        assert psnr(noise, round_trip(codec, noise.astype(np.uint8), tune, 6)) > psnr(noise, noise.mean()) - 0.5
