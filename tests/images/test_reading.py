import io

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile, ImageOps

from tests.tiff.files import noise, one_strip, tiff
from unspool import InputError
from unspool.images import describe_image, read_image, sniff, write_image

RGB = noise((24, 40, 3), np.uint8)
PHOTO = Image.fromarray(RGB)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def read_and_describe(data):
    image, description = read_image(data), describe_image(data)
    assert (description.shape, description.dtype) == (np.atleast_3d(image).shape, image.dtype)
    assert image.flags.c_contiguous and image.flags.writeable
    return image


@pytest.mark.parametrize(
    ("kind", "mode", "shown_as", "options"),
    [
        ("JPEG", "RGB", "RGB", {"progressive": True}),
        ("JPEG", "L", "L", {}),
        ("JPEG", "CMYK", "RGB", {}),
        ("PNG", "1", "L", {}),
        ("PNG", "P", "RGB", {}),
        ("PNG", "P", "RGBA", {"transparency": 100}),
        ("PNG", "L", "LA", {"transparency": 100}),
        ("PNG", "RGBA", "RGBA", {}),
        ("GIF", "P", "RGB", {}),
        ("BMP", "RGB", "RGB", {}),
        ("WEBP", "RGB", "RGB", {}),
        ("PPM", "RGB", "RGB", {}),
        ("TGA", "RGB", "RGB", {}),
        ("TIFF", "P", "RGB", {}),
        ("TIFF", "1", "L", {"compression": "group4"}),
    ],
)
def test_formats_whatever_the_extension(tmp_path, kind, mode, shown_as, options):
    path = tmp_path / "фото.JPG"
    path.write_bytes(saved(PHOTO.convert(mode), kind, **options))
    with Image.open(path) as reference:
        assert_array_equal(read_and_describe(path), np.array(reference.convert(shown_as)), strict=True)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(PHOTO, kind, exif=exif)
    assert_array_equal(read_and_describe(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("shape", [(5, 3), (3, 4, 2), (1, 1, 3), (4, 3, 4)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_written_images_read_back(tmp_path, suffix, shape, dtype):
    write_image(tmp_path / f"image{suffix}", noise(shape, dtype))
    assert_array_equal(read_and_describe(tmp_path / f"image{suffix}"), noise(shape, dtype), strict=True)


@pytest.mark.parametrize(("name", "image"), [("a.jpg", noise((4, 4))), ("a.png", noise((4, 4, 5))), ("a.txt", RGB)])
def test_write_refuses_to_lose_data(tmp_path, name, image):
    with pytest.raises(InputError, match=rf"{name}.*\.tif"):
        write_image(tmp_path / name, image)
    assert not list(tmp_path.iterdir())


def test_packed_tiff_fills_the_16_bit_range():
    data = one_strip(bytes.fromhex("000800fff001"), height=1, width=4, bits=12)
    assert read_and_describe(data).tolist() == [[0, 32776, 65535, 16]]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF"])
@pytest.mark.parametrize("pillow_is_lenient", [False, True])
def test_truncated_files(monkeypatch, kind, pillow_is_lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", pillow_is_lenient and kind not in ("BMP", "GIF"))
    data = saved(PHOTO, kind)
    for length in (30, len(data) // 2, len(data) - 40):
        with pytest.raises(InputError, match="photo is truncated"):
            read_image(data[:length], "photo")


def test_other_bad_files(monkeypatch):
    altered = bytearray(imagecodecs.png_encode(RGB))
    altered[200] ^= 1
    for data, message in [
        (b"", "is empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "is not an image"),
        (altered, "checksum"),
        (tiff(noise((2, 2), np.int16)), "signed"),
        (tiff(noise((2, 2), np.float32)), "floating-point"),
    ]:
        with pytest.raises(InputError, match=f"photo .*{message}"):
            read_image(data, "photo")
    monkeypatch.setenv("UNSPOOL_MAX_PIXELS", "900")
    for kind in ("PNG", "JPEG", "TIFF"):
        with pytest.raises(InputError, match="960 pixels, over the limit"):
            describe_image(saved(PHOTO, kind))


def test_sniff():
    assert [sniff(saved(PHOTO, kind)) for kind in ("TIFF", "PNG", "JPEG", "WEBP")] == ["tiff", "png", "jpeg", "webp"]
    assert sniff(b"") is None
    assert sniff(b"\0\0\0\x18ftypisom") is None
