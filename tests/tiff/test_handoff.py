import io

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from nvidia.dali import fn, pipeline_def, types
from PIL import Image

from tests.tiff.files import noise, segments, tiff
from unspool import InputError
from unspool.images import read_image
from unspool.tiff import for_dali, reading

IMAGE = noise((45, 70, 3))


def jpeg():
    file = io.BytesIO()
    Image.fromarray(noise((45, 70, 3), np.uint8)).save(file, "JPEG")
    return file.getvalue()


PLAIN = {
    "rgb": tiff(IMAGE),
    "gray": tiff(IMAGE[..., 0], rowsperstrip=7),
    "big-endian tiles": tiff(IMAGE, byteorder=">", tile=(16, 32)),
    "bigtiff": tiff(IMAGE, bigtiff=True),
}
REWRITTEN = {
    "planar": tiff(IMAGE, planarconfig="separate"),
    "rotated": tiff(IMAGE, orientation=6),
    "min is white": tiff(IMAGE[..., 0], photometric="miniswhite"),
    "8-bit": tiff(noise((45, 70, 3), np.uint8)),
    "lzma": tiff(IMAGE, compression="lzma"),
    "png": bytes(imagecodecs.png_encode(IMAGE)),
    "jpeg": jpeg(),
    "one pixel": bytes(imagecodecs.png_encode(IMAGE[:1, :1].copy())),
    **{f"{bands} bands": tiff(noise((45, 70, bands))) for bands in (2, 4, 5, 8, 13, 32)},
}


@pytest.fixture(scope="module")
def decode_with_dali(device):
    @pipeline_def(batch_size=1, num_threads=1, device_id=0 if device == "gpu" else None, prefetch_queue_depth=1)
    def decoder():
        where = "mixed" if device == "gpu" else "cpu"
        return fn.decoders.image(
            fn.external_source(name="file"), device=where, output_type=types.ANY_DATA, dtype=types.UINT16
        )

    def decode(file):
        (images,) = decoder().run(file=[file.copy()])
        return np.array(images.as_cpu()[0])

    return decode


@pytest.mark.parametrize("kind", PLAIN | REWRITTEN)
def test_dali_gives_exactly_read_images_pixels(decode_with_dali, kind):
    data = (PLAIN | REWRITTEN)[kind]
    image = np.atleast_3d(read_image(data))
    file, dtype = for_dali(data, kind)
    assert dtype == image.dtype
    assert_array_equal(decode_with_dali(file), image * np.uint16(257 if dtype == np.uint8 else 1))


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_tiff_is_passed_on_undecoded(monkeypatch, kind):
    monkeypatch.delattr(reading, "run_on_cpu")
    assert for_dali(PLAIN[kind], kind)[0].tobytes() == PLAIN[kind]


def test_what_dali_would_get_wrong_is_refused():
    damaged = bytearray(tiff(IMAGE, compression="zlib"))
    damaged[segments(damaged)[0][0] + 500] ^= 1
    for data, message in [
        (damaged, "damaged"),
        (PLAIN["rgb"][:-1], "truncated"),
        (tiff(IMAGE.view("i2")), "signed"),
        (tiff(noise((2, 2, 33))), "33 bands"),
    ]:
        with pytest.raises(InputError, match=f"scan.tif .*{message}"):
            for_dali(data, "scan.tif")
