"""PNG and JPEG files that are unusual but whole, beside those that only look whole."""

import io
import os

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, PngImagePlugin

from tests.images.test_reading import PHOTO, RGB, saved
from unspool import InputError
from unspool.images import read_image, read_picture

JPEGS = {
    "baseline": saved(PHOTO, "JPEG"),
    "gray": saved(PHOTO.convert("L"), "JPEG", optimize=True),
    "progressive": saved(PHOTO, "JPEG", progressive=True),
    "restarts": saved(PHOTO, "JPEG", restart_marker_blocks=1),
    "flat": saved(Image.new("RGB", (48, 32), (128, 128, 128)), "JPEG"),
}


def pillow(data):
    return np.array(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("place", [2, 20])
@pytest.mark.parametrize(
    "oddity",
    [
        bytes(4),
        b"junk",
        b"\xff\xff\xff",
        b"\xff\x01",
        b"\xff\xe0\0\7JFIF\0",
        b"\xff\xee\0\7Adobe",
        b"\xff\xe5\0\0",
        b"\xff\xe1\0\x0aExif\0\0MM",
        b"\xff\xe2\0\x0eICC_PROFILE\0",
        b"\xff\xe1\0\6\xff\xd8\xff\xd9",
    ],
)
def test_jpeg_headers_that_libjpeg_accepts(oddity, place):
    jpeg = JPEGS["baseline"]
    assert_array_equal(read_picture(jpeg[:place] + oddity + jpeg[place:], metadata=True).pixels, pillow(jpeg))


def test_12_bit_jpeg_fills_the_16_bit_range():
    ramp = np.add.outer(np.arange(32), np.arange(32)).astype(np.uint16) * 64
    assert_allclose(
        read_image(imagecodecs.jpeg8_encode(ramp, level=98, bitspersample=12)) / 65535, ramp / 4095, atol=2e-3
    )


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("ending", [b"", b"\xff", bytes(64), b"\xff\xd9 and a trailer \xff\xd8"])
def test_whole_jpeg_with_any_ending(kind, ending):
    assert_array_equal(read_image(JPEGS[kind][:-2] + ending), pillow(JPEGS[kind]))


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("zeroed", [False, True])
def test_jpeg_cut_anywhere_is_refused_or_right(kind, zeroed):
    jpeg = JPEGS[kind]
    for length in range(jpeg.index(b"\xff\xda"), len(jpeg) - 2):
        try:
            pixels = read_image(jpeg[:length] + bytes(zeroed * (len(jpeg) - length)))
        except InputError:
            continue
        # Zeros that complete the last block are a sound file of another picture, which nothing can tell.
        certain = np.s_[:, :30] if zeroed else np.s_[:]
        assert_array_equal(pixels[certain], pillow(jpeg)[certain])


def test_cut_jpeg_that_was_given_an_end_marker_is_refused():
    with pytest.raises(InputError, match="pixels end early"):
        read_image(JPEGS["baseline"][:-300] + b"\xff\xd9")


@pytest.mark.parametrize("ending", [b"", bytes(12), b"\0\0\0\0IE", b"\0\0\0\0IEND\0\0\0\0", b"\0\0\1\0tEXtcut short"])
def test_whole_png_with_any_ending(ending):
    assert_array_equal(read_image(saved(PHOTO, "PNG")[:-12] + ending), RGB)


def test_png_that_ends_between_chunks_of_pixels_is_refused():
    data = bytes(imagecodecs.png_encode(np.tile(RGB, (9, 1, 1)), level=0))
    assert data.count(b"IDAT") > 1
    with pytest.raises(InputError, match="truncated"):
        read_image(data[: data.rindex(b"IDAT") - 4])


def test_png_with_megabytes_of_metadata():
    profile, text = os.urandom(1000) * 9000, PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="3"/>' + " " * 2**21, zip=True)
    picture = read_picture(saved(PHOTO, "PNG", icc_profile=profile, pnginfo=text), metadata=True)
    assert_array_equal(picture.pixels, RGB[::-1, ::-1])
    assert picture.tags[34675][1] == profile
    assert picture.dropped == ("XMP",)
