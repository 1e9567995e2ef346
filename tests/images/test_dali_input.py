import io
import json

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from nvidia.dali import fn, pipeline_def, types
from PIL import Image

from tests.tiff.files import noise, segments, tiff, with_tags
from unspool import InputError
from unspool.images import read_image, tiff_reading
from unspool.images.dali_input import for_dali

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
    "lzw strips": tiff(IMAGE, compression="lzw", predictor=True, rowsperstrip=20),
    "lzw big-endian gray tiles": tiff(IMAGE[..., 0], compression="lzw", predictor=True, byteorder=">", tile=(16, 32)),
    "deflate tiles": tiff(IMAGE, compression="zlib", predictor=True, tile=(32, 32)),
    "deflate big-endian strips": tiff(IMAGE, compression=32946, byteorder=">", rowsperstrip=7),
}
REWRITTEN = {
    "planar": tiff(IMAGE, planarconfig="separate"),
    "rotated": tiff(IMAGE, orientation=6),
    "min is white": tiff(IMAGE[..., 0], photometric="miniswhite"),
    "8-bit": tiff(noise((45, 70, 3), np.uint8)),
    "lzma": tiff(IMAGE, compression="lzma"),
    "padded last strip": with_tags(tiff(IMAGE, compression="lzw", rowsperstrip=15), ImageLength=40),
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

    pipeline = decoder()

    def decode(file):
        (images,) = pipeline.run(file=[file.copy()])
        return np.array(images.as_cpu()[0])

    return decode


@pytest.mark.parametrize("kind", PLAIN | REWRITTEN)
def test_dali_gives_exactly_read_images_pixels(decode_with_dali, kind):
    data = (PLAIN | REWRITTEN)[kind]
    image = np.atleast_3d(read_image(data))
    file, dtype = for_dali(data, kind)
    assert dtype == image.dtype
    assert_array_equal(decode_with_dali(file), image * np.uint16(257 if dtype == np.uint8 else 1))


@pytest.mark.parametrize("folder", ["public", "generated"])
def test_corpus_through_dali(decode_with_dali, shared_data, folder):
    root = shared_data(f"tiff/{folder}")
    entries = json.loads((root / "manifest.json").read_text())
    paths = [root / each["file"] for each in entries if each["dtype"] in ("uint8", "uint16") and each["pages"] == 1]
    wrong = []
    for path in paths:
        file, dtype = for_dali(path, path.name)
        expected = np.atleast_3d(read_image(path)) * np.uint16(257 if dtype == np.uint8 else 1)
        if not np.array_equal(decode_with_dali(file), expected):
            wrong.append(path.name)
    assert paths and not wrong


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_tiff_is_passed_on_undecoded(monkeypatch, kind):
    monkeypatch.delattr(tiff_reading, "run_on_cpu")
    assert for_dali(PLAIN[kind], kind)[0].tobytes() == PLAIN[kind]


@pytest.mark.parametrize("kind", REWRITTEN)
def test_any_other_file_is_rewritten(kind):
    data = np.frombuffer(REWRITTEN[kind], np.uint8)
    assert not np.shares_memory(for_dali(data, kind)[0], data)


@pytest.mark.parametrize("kind", ["lzw strips", "deflate tiles"])
@pytest.mark.parametrize("damage", ["zeroed", "short"])
def test_damaged_segment_never_reaches_dali(kind, damage):
    data = bytearray(PLAIN[kind])
    offset, count = segments(data)[1]
    if damage == "zeroed":
        data[offset + count // 2 : offset + count] = bytes(count - count // 2)
    else:
        short = (imagecodecs.lzw_encode if "lzw" in kind else imagecodecs.zlib_encode)(bytes(840))
        data[offset : offset + len(short)] = short
    with pytest.raises(InputError, match=r"scan\.tif is truncated or damaged: (strip|tile) 1"):
        for_dali(data, "scan.tif")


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
