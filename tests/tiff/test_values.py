import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from tests.tiff.files import noise, read, tiff
from unspool.tiff import describe_tiff


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_and_region_follow_the_viewer(device, small_slabs, orientation):
    image = noise((45, 70, 3), np.uint8)
    reference = Image.fromarray(image)
    reference.getexif()[274] = orientation
    shown = np.array(ImageOps.exif_transpose(reference)) / np.float32(255)
    data = tiff(image, orientation=orientation, tile=(16, 16))
    assert describe_tiff(data).shape == shown.shape
    assert_array_equal(read(data, device), shown)
    assert_array_equal(read(data, device, region=(3, 17, 30, 21)), shown[3:33, 17:38])
    assert_array_equal(read(data, device, "stored"), image)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 1e-3)])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_mean_and_std_come_after_the_white_level(device, dtype, tolerance, planarconfig):
    image = noise((20, 30, 3)) >> 4
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    result = read(tiff(image, planarconfig=planarconfig), device, dtype, white_level=4095, mean=mean, std=std)
    assert result.dtype == dtype
    assert_allclose(result, (image / 4095 - mean) / std, atol=tolerance, rtol=tolerance)


def test_min_is_white_inverts_gray_but_not_alpha(device):
    image = noise((20, 30, 2))
    data = tiff(image, photometric="miniswhite", extrasamples=["unassalpha"])
    assert_allclose(read(data, device), np.dstack([65535 - image[..., 0], image[..., 1]]) / 65535, rtol=1e-6)
    assert_array_equal(read(data, device, "stored"), image)


@pytest.mark.parametrize(("index_type", "white"), [(np.uint8, 65535), (np.uint16, 65535), (np.uint8, 255)])
def test_palette_is_expanded(device, small_slabs, index_type, white):
    indices = noise((45, 70), index_type)
    colours = noise((3, np.iinfo(index_type).max + 1), seed=1) & white
    data = tiff(indices, photometric="palette", colormap=colours, compression="lzw", predictor=True, tile=(32, 32))
    assert_allclose(read(data, device), colours.T[indices] / white, rtol=1e-6)
    assert_array_equal(read(data, device, white_level=255), read(data, device))
    assert_array_equal(read(data, device, "stored")[..., 0], indices)


def test_floats_pass_through(device):
    image = np.array([[np.nan, -np.inf, -3.5, 1e30]], np.float32)
    assert_array_equal(read(tiff(image), device, white_level=10)[..., 0], image)


def test_cmyk_keeps_its_four_bands(device):
    image = noise((5, 6, 4))
    assert_array_equal(read(tiff(image, photometric="separated"), device), image / np.float32(65535))
