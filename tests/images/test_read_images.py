import io
import tracemalloc
import warnings

import imagecodecs
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torchvision.transforms.v2 import functional

import unspool
from tests.images.emulation import kernels_on_host
from tests.images.test_colours import FILES
from tests.images.test_reading import saved
from tests.tiff.files import noise, one_strip, pages, read, tiff
from tests.tiff.test_levels import LEVELS, PYRAMIDS
from unspool import InputError
from unspool.common.devices import to_host
from unspool.images import read_picture, resizing, to_rgb8
from unspool.images.batch import describe_result

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DEEP, PHOTO = noise((67, 90, 3)), noise((120, 75, 3), np.uint8)


def png(pixels):
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def exact(pixels, **options):
    return unspool.Codec(device="cpu").encode(pixels, max_error=0, **options)


def read_all(sources, device, **options):
    described = []
    batch = unspool.read_images(sources, device=device, on_described=described.append, **options)
    assert type(batch).__module__.startswith("numpy") == (device == "cpu") and batch.flags.c_contiguous
    assert [each.shape for each in described] == [batch.shape]
    return to_host(batch)


def torchvision(unit, size=None, crop=None):
    tensor = torch.from_numpy(np.atleast_3d(unit).astype(np.float64)).permute(2, 0, 1)
    tensor = functional.resize(tensor, size, antialias=True) if size else tensor
    return (functional.center_crop(tensor, crop) if crop else tensor).numpy()


@pytest.fixture(scope="module")
def mixed():
    """Files, and their pixels in 0..1."""
    jpeg, signed = saved(Image.fromarray(PHOTO), "JPEG"), DEEP.view(np.int16)
    floats, turned = noise((50, 55, 3), np.float32), tiff(DEEP, orientation=6, tile=(16, 16), compression="lzw")
    palette = tiff(PHOTO[..., 0], photometric="palette", colormap=noise((3, 256)))
    packed = one_strip(noise(50 * 90, np.uint8).tobytes(), height=50, width=60, bits=12, photometric=0)
    return [
        (tiff(DEEP), DEEP / 65535),
        (tiff(~DEEP), ~DEEP / 65535),
        (png(PHOTO), PHOTO / 255),
        (png(DEEP[..., 0]), DEEP[..., 0] / 65535),
        (jpeg, np.array(Image.open(io.BytesIO(jpeg))) / 255),
        (exact(DEEP), DEEP / 65535),
        (exact(signed[..., 0]), signed[..., 0] / 32768),
        (tiff(signed, planarconfig="separate"), signed / 32768),
        (tiff(floats), floats),
        (tiff(floats.astype(np.float16)), floats.astype(np.float16)),
        *((data, read(data, "cpu")) for data in (turned, palette, palette, packed)),
    ]


@pytest.mark.parametrize(
    ("size", "crop"), [((32, 40), None), (45, 40), ((200, 9), (101, 6)), (None, (33, 48)), ((67, 31), None), (1, 1)]
)
def test_mixed_files_match_torchvision(device, mixed, size, crop):
    batch = read_all([data for data, _ in mixed], device, size=size, crop=crop, mean=MEAN, std=STD)
    for row, (_, unit) in zip(batch, mixed, strict=True):
        restored = row * np.reshape(STD, (3, 1, 1)) + np.reshape(MEAN, (3, 1, 1))
        assert_allclose(restored, np.broadcast_to(torchvision(unit, size, crop), row.shape), atol=2e-6)  # 1/8 level


def test_a_row_does_not_depend_on_its_neighbours(device, mixed, monkeypatch, tmp_path):
    files, options = [data for data, _ in mixed], {"size": 40, "crop": 33, "bands": "rgb", "dtype": "float16"}
    alone = np.concatenate([read_all([data], device, **options) for data in files])
    assert_allclose(alone, read_all(files, device, **options | {"dtype": "float32"}), atol=1e-3)
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    monkeypatch.setattr("unspool.images.batch.DECODED_BYTES", 50_000)
    monkeypatch.setattr(resizing, "SAMPLES_A_JOB", 2000)
    for sources in (files, [tmp_path / str(number) for number in range(len(files))]):
        assert_array_equal(read_all(sources[::-1], device, **options)[::-1], alone, strict=True)


def test_unresized_files_are_exactly_what_read_tiffs_gives(device):
    options = {"white_level": 4095, "mean": MEAN, "std": STD}
    expected = to_host(unspool.read_tiffs([tiff(DEEP >> 4)] * 3, device=device, **options))
    assert_array_equal(read_all([make(DEEP >> 4) for make in (tiff, png, exact)], device, **options), expected)
    assert_array_equal(read_all([png(PHOTO), tiff(PHOTO)], device, white_level=4095).max(), 1)


def test_learned_files(device):
    codec = unspool.Codec(device=device)
    data = codec.encode(PHOTO)
    expected = torchvision(to_host(codec.decode(data)) / 255, 40, 32)
    assert_allclose(read_all([data], device, size=40, crop=32)[0], expected, atol=1e-6)


@pytest.mark.parametrize("make", [tiff, exact])
def test_bands_by_index(device, make):
    five = noise((20, 30, 5))
    assert_array_equal(read_all([make(five)], device)[0], five.transpose(2, 0, 1) / np.float32(65535))
    chosen = read_all([make(five)], device, size=(9, 9), bands=[4, 0, 4])[0]
    assert_allclose(chosen, torchvision(five[..., [4, 0, 4]] / 65535, (9, 9)), atol=1e-6)


def test_gray_fits_an_rgb_model(device):
    gray = png(PHOTO[..., 0])
    [alone] = read_all([gray], device)
    assert alone.shape == (1, 120, 75)
    for options in ({"bands": "rgb"}, {"bands": [2, 1, 0]}, {"mean": [0, 0, 0]}):
        assert_array_equal(read_all([gray], device, **options)[0], alone.repeat(3, 0))
    luma = np.array(Image.fromarray(PHOTO).convert("L")) / 255
    assert_allclose(read_all([png(PHOTO)], device, bands="gray")[0, 0], luma, atol=0.51 / 255)


@pytest.mark.parametrize("kind", [*FILES, "Lab"])
def test_rgb_follows_what_the_bands_mean(device, kind):
    data = FILES[kind][0] if kind in FILES else saved(Image.fromarray(PHOTO).convert("LAB"), "TIFF")
    picture = read_picture(data)
    expected = to_rgb8(picture.pixels, picture.meaning).transpose(2, 0, 1) / 255
    for row in read_all([data, exact(picture.pixels, meaning=picture.meaning)], device, bands="rgb"):
        assert_allclose(row, expected, atol=0.51 / 255)
    assert_allclose(read_all([data], device, bands="all")[0], picture.pixels.transpose(2, 0, 1) / 255, atol=1e-7)


def test_dropping_alpha_unasked_is_told_once(device):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        batch = read_all([FILES["RGBA"][0]] * 2 + [FILES["gray and alpha"][0]], device)
    [message] = [str(each.message) for each in told if each.category is UserWarning]
    assert "alpha is laid over white" in message and 'bands="all"' in message
    assert np.rint(batch[..., 0, 0] * 255).tolist() == [[206, 208, 210]] * 2 + [[236] * 3]


def test_page_level_and_region(device):
    stack = np.stack([DEEP, ~DEEP])
    files = [pages(*((page, {}) for page in stack)), exact(stack)]
    for size in (None, (10, 10)):
        for row in read_all(files, device, page=1, region=(5, 7, 30, 41), size=size, crop=8):
            assert_allclose(row, torchvision(stack[1, 5:35, 7:48] / 65535, size, 8), atol=1e-6)
    for data in files:
        with pytest.raises(InputError, match="input 0 has 2 pages"):
            unspool.read_images([data], device=device)
    assert_allclose(
        read_all([PYRAMIDS["COG"]], device, level=1, size=20)[0], torchvision(LEVELS[1] / 255, 20), atol=1e-6
    )


def test_a_large_image_is_not_held_as_floats():
    image = np.zeros((3000, 6000, 3), np.uint16)
    files = [tiff(image)]
    unspool.read_images([tiff(DEEP)], size=32, device="cpu")  # compiles
    tracemalloc.start()
    unspool.read_images(files, size=32, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * image.nbytes  # which its floats alone would take


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([tiff(DEEP), png(PHOTO)], {}, r"input 1 would be 120x75 .* input 0 would be 67x90\. Give size="),
        ([tiff(DEEP), png(PHOTO)], {"size": 30}, "input 1 would be 48x30"),
        ([tiff(DEEP), tiff(noise((67, 90, 5)))], {}, 'input 1 would have 5 bands.*bands="rgb"'),
        ([png(PHOTO)], {"size": 30, "crop": 31}, "48x30 once resized, which is too small for a crop of 31x31"),
        ([png(PHOTO)], {"bands": [3]}, "input 0 has 3 bands, numbered from 0, so it has no band 3"),
        ([png(PHOTO)], {"bands": 3}, "bands is 3"),
        ([png(PHOTO)], {"size": (1, 2, 3)}, "size is"),
        ([png(PHOTO)], {"crop": 0}, "crop is 0"),
        ([png(PHOTO)], {"size": 20_000}, "UNSPOOL_MAX_PIXELS"),
        ([png(PHOTO)] * 4000, {"size": (20_000, 20_000)}, "does not fit in the .PU's free memory"),
        ([png(PHOTO)], {"dtype": "uint8"}, "dtype is 'uint8'"),
        ([png(PHOTO)], {"mean": [1, 2]}, "each of the 3 bands"),
        ([png(PHOTO)], {"page": 1}, "has no page 1"),
        ([png(PHOTO)], {"level": 1}, "has no level 1"),
        ([tiff(DEEP), png(DEEP)[:-99]], {}, "input 1 is truncated"),
        ([b"words"], {}, "input 0 is not an image"),
        (["no such.png"], {}, "no such.png cannot be read"),
        (png(PHOTO), {}, "read_images takes a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(device, sources, options, message):
    with pytest.raises(InputError, match=message):
        unspool.read_images(sources, device=device, **options)


def test_the_cuda_kernel_compiled_for_the_host_agrees_with_the_cpu(tmp_path):
    terms = np.array([[9, 0], [-1, 1], [255, 4095], [0.5, 0], [2, 1]], np.float32)
    sources = [PHOTO, DEEP.swapaxes(0, 1)[::-1], DEEP.view(np.int16)[:9, :8], noise((30, 25, 3), np.float32)]
    images = [resizing.Resizing(pixels, (2, 0), terms, (30, 25), (3, 4), 3 - n) for n, pixels in enumerate(sources)]
    expected, found = np.empty((2, 4, 2, 20, 19), np.float32)
    resizing.resize_into(expected, images)
    tables = resizing.kernel_tables(images, [pixels.ctypes.data for pixels in sources])
    arguments = *(table.ctypes for table in tables), 20, 19, 0, found.ctypes
    kernels_on_host(tmp_path).launch_resample(2, 2, 4, 256, 1, 1, *arguments)
    assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


def test_only_the_crop_is_decoded_unless_the_image_is_resized():
    files = [tiff(DEEP)] * 2
    assert describe_result(files, crop=10) == ((2, 3, 10, 10), 2 * 10 * 10)
    assert describe_result(files, size=20, crop=10) == ((2, 3, 10, 10), 2 * 67 * 90)
