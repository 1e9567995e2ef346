"""What bands mean, and how they become RGB."""

import io
import warnings

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.tiff.files import noise, tiff
from unspool.common.band_meaning import BandMeaning
from unspool.common.devices import array_module, to_host
from unspool.images import LossNotice, describe_image, read_picture, rgb8_losses, to_rgb8

PIXEL = np.array([[[10, 20, 30, 51, 102]]], np.uint8)


def channels(count, **flavour):
    tifffile.imwrite(
        file := io.BytesIO(),
        PIXEL.T[:count].repeat(2, 2),
        photometric="minisblack",
        metadata={"axes": "CYX"},
        **flavour,
    )
    return file.getvalue()


def marked(count, photometric, *extras):
    return tiff(PIXEL[..., :count], photometric=photometric, extrasamples=extras)


FILES = {
    "RGB and infrared": (marked(4, "rgb", "unspecified"), BandMeaning("rgb"), [10, 20, 30]),
    "RGBA": (marked(4, "rgb", "unassalpha"), BandMeaning("rgb", 3), [206, 208, 210]),
    "premultiplied": (marked(4, "rgb", "assocalpha"), BandMeaning("rgb", 3, True), [214, 224, 234]),
    "alpha after infrared": (marked(5, "rgb", "unspecified", "unassalpha"), BandMeaning("rgb", 4), [157, 161, 165]),
    "gray and alpha": (marked(2, "minisblack", "unassalpha"), BandMeaning("gray", 1), [236] * 3),
    "two bands": (marked(2, "minisblack", "unspecified"), BandMeaning("data"), [10] * 3),
    "four bands": (marked(4, "minisblack", 0, 0, 0), BandMeaning("data"), [10, 20, 30]),
    "two bands and alpha": (marked(3, "minisblack", 0, 2), BandMeaning("data", 2), [226] * 3),
    "OME channels": (channels(2, ome=True), BandMeaning("data"), [10] * 3),
    "ImageJ channels": (channels(4, imagej=True), BandMeaning("data"), [10, 20, 30]),
    "CMYK": (marked(4, "separated"), BandMeaning("cmyk"), [196, 188, 180]),
    "CMYK and alpha": (marked(5, "separated", "unassalpha"), BandMeaning("cmyk", 4), [231, 228, 225]),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_band_means_what_its_file_says(kind, device):
    data, meaning, shown = FILES[kind]
    picture = read_picture(data)
    assert picture.meaning == describe_image(data).meaning == meaning
    assert BandMeaning.from_bytes(meaning.to_bytes(), picture.pixels.shape[2]) == meaning
    for pixels in (picture.pixels, picture.pixels * np.uint16(257)):
        assert to_host(to_rgb8(array_module(device).asarray(pixels), meaning))[0, 0].tolist() == shown


@pytest.mark.parametrize(("mode", "levels"), [("CMYK", 1), ("LAB", 8)])
def test_colours_are_those_that_pillow_shows(mode, levels, device):
    image = Image.fromarray(noise((20, 30, 3), np.uint8) // 2 + 80).convert(mode)
    image.save(file := io.BytesIO(), "TIFF")
    picture = read_picture(file.getvalue())
    shown = to_host(to_rgb8(array_module(device).asarray(picture.pixels), picture.meaning))
    assert_allclose(shown.astype(int), np.array(image.convert("RGB")), atol=levels)
    assert np.abs(shown.astype(int) - image.convert("RGB")).mean() < 0.6  # Pillow interpolates Lab in a coarse table


@pytest.mark.parametrize(
    ("pixel", "dtype", "expected"),
    [
        ([7], np.uint8, [7, 7, 7]),
        ([0, 51], np.uint8, [204, 204, 204]),
        ([10, 20, 30, 0], np.uint8, [255, 255, 255]),
        ([257, 385, 386, 65535], np.uint16, [1, 1, 2]),
        ([257, 514, 771, 0], np.uint16, [1, 2, 3]),
        ([-5, 16384, 32767], np.int16, [0, 128, 255]),
        ([1, 2, 3, 4, 5], np.uint8, [1, 2, 3]),
    ],
)
def test_arrays_with_no_meaning(pixel, dtype, expected):
    assert_array_equal(to_rgb8(np.array([[pixel]], dtype)), np.array([[expected]], np.uint8), strict=True)


@pytest.mark.parametrize("stored", [b"", b"\5\0\0\0", b"\2\4\0\0", b"\2\1\2\0", b"\2\1\4\0", b"\2\2\0\0", b"\2\0\3\0"])
def test_impossible_meanings_are_refused(stored):
    with pytest.raises(ValueError, match=r"unknown|cannot be"):
        BandMeaning.from_bytes(stored, 4)


def test_each_loss_is_told_once_with_its_remedy():
    assert rgb8_losses(BandMeaning("rgb"), 3, np.uint8) == rgb8_losses(BandMeaning("gray"), 1, np.uint8) == []
    notice = LossNotice("Pass keep=True.")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for number, dtype in enumerate([np.uint8, np.uint8, np.uint16, np.uint16]):
            notice.to_rgb8(noise((2, 2, 4), dtype), BandMeaning("rgb"), f"{number}.tif")
    assert [str(each.message) for each in told] == [
        "In 0.tif and any image like it, bands after the first 3 are dropped. Pass keep=True.",
        "In 2.tif and any image like it, 16-bit samples become 8-bit. Pass keep=True.",
    ]
