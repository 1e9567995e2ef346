import contextlib
import io
import struct

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import unspool
from tests.tiff.files import noise, one_strip, pages, read, segments, tiff, with_tags
from unspool import InputError
from unspool.images.tiff_reading import shown_pixels
from unspool.tiff import describe_tiff

IMAGE = noise((40, 50, 3))
PLAIN = tiff(IMAGE)


@pytest.mark.parametrize("compression", ["lzw", "zlib", "zstd", "packbits", "lzma", "png"])
@pytest.mark.parametrize("damage", ["zeroed", "cut short"])
def test_damaged_strip_is_named_and_the_next_read_is_right(device, compression, damage, small_slabs):
    image = IMAGE >> 10  # Zstandard stores noise as it is, with no checksum
    good = tiff(image, compression=compression, rowsperstrip=8)
    offset, count = segments(good)[2]
    if damage == "zeroed":
        bad = good[: offset + count // 2] + bytes(count - count // 2) + good[offset + count :]
    else:
        bad = with_tags(good, StripByteCounts=[n // 2 if start == offset else n for start, n in segments(good)])
    read(good, device)  # leaves the right pixels in the reused buffers
    with pytest.raises(InputError, match=r"second\.tif is truncated or damaged: strip 2"):
        unspool.read_tiffs([good, bad], device=device, names=["first.tif", "second.tif"])
    assert_array_equal(read(good, device, "stored"), image)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd", "packbits"])
@pytest.mark.parametrize("count", [0, 100, 10**6, None])
@pytest.mark.parametrize("directory", ["first", "last"])
def test_only_strip_with_a_wrong_or_missing_byte_count(device, compression, count, directory):
    image = IMAGE[..., 0] >> 8
    data = tiff(image, compression=compression)
    [(offset, true_count)] = segments(data)
    if directory == "last":
        code = tifffile.TiffFile(io.BytesIO(data)).pages[0].compression
        data = one_strip(data[offset:] + bytes(true_count % 2), height=40, width=50, bits=16, t259=[code])
    data = with_tags(data, StripByteCounts=count or 0)
    if count is None:
        data = data.replace(struct.pack("<HH", 279, 4), struct.pack("<HH", 280, 4), 1)
    assert_array_equal(read(data, device, "stored")[..., 0], image)
    if directory == "first":
        with pytest.raises(InputError, match="input 0 is truncated"):
            read(data[:-30], device)


def test_short_strip_is_not_filled_up_with_the_directory_behind_it():
    with pytest.raises(InputError, match="holds fewer bytes"):
        read(one_strip(bytes(80), height=10, width=10, bits=8), "cpu")


def test_jpeg_strip_that_lacks_only_its_end_marker(device):
    good = tiff(noise((32, 32, 3), np.uint8), compression="jpeg")
    assert_array_equal(read(with_tags(good, StripByteCounts=segments(good)[0][1] - 2), device), read(good, device))


def test_jpeg_strip_cut_short(device):
    good = tiff(noise((32, 32, 3), np.uint8), compression="jpeg")
    with pytest.raises(InputError, match=r"strip 0 .* no end"):
        read(with_tags(good, StripByteCounts=segments(good)[0][1] - 200), device)


@pytest.mark.gpu
@pytest.mark.parametrize("compression", ["lzw", "zlib"])
def test_both_devices_give_the_same_verdict_on_altered_strips(compression, small_slabs):
    good = tiff(IMAGE >> 12, compression=compression, rowsperstrip=20)
    generator = np.random.default_rng(0)
    for position in generator.integers(segments(good)[0][0], len(good), 60):
        bad = bytearray(good)
        bad[position] ^= 1 << generator.integers(8)
        results = dict.fromkeys(("cpu", "gpu"))
        for device in results:
            with contextlib.suppress(InputError):
                results[device] = read(bad, device, "stored").tobytes()
        assert results["cpu"] == results["gpu"]


@pytest.mark.parametrize(
    "data",
    [
        tiff(IMAGE[:4, :5]),
        tiff(IMAGE[:20, :5], compression="lzw", tile=(16, 16), bigtiff=True),
        one_strip(bytes(range(30)), height=5, width=6, bits=8, t274=[3]),
    ],
    ids=["header first", "tiles", "header last"],
)
def test_every_truncation_is_an_error(data):
    for length in range(len(data)):
        with pytest.raises(InputError, match=r"input 0 is (truncated|empty|not a TIFF)"):
            read(data[:length], "cpu")


def test_stack_cut_between_pages_is_not_taken_for_one_image():
    first = tiff(IMAGE, photometric="rgb")
    data = pages((IMAGE, {"photometric": "rgb"}), (IMAGE, {"photometric": "rgb"}))[: len(first)]
    with pytest.raises(InputError, match="list of pages breaks off after 1"):
        read(data, "cpu")
    assert_array_equal(read(data, "cpu", "stored", page=0), IMAGE)


def test_altered_headers_raise_only_input_errors(monkeypatch):
    monkeypatch.setenv("UNSPOOL_MAX_PIXELS", "1000000")
    generator = np.random.default_rng(0)
    refused = 0
    for good in (PLAIN, tiff(IMAGE, compression="lzw", predictor=True, tile=(16, 16), planarconfig="separate")):
        for _ in range(300):
            bad = bytearray(good)
            bad[generator.integers(segments(good)[0][0])] = generator.integers(256)
            try:
                read(bad, "cpu")
            except InputError:
                refused += 1
    assert refused > 100


@pytest.mark.parametrize("compression", [1, 5, 8])
def test_header_that_claims_too_many_pixels(device, compression):
    data = one_strip(bytes(64), height=200_000, width=200_000, bits=16, t259=[compression])
    with pytest.raises(InputError, match="input 0 has 40,000,000,000 pixels, over the limit of 500,000,000"):
        read(data, device)
    with pytest.raises(InputError, match="over the limit"):
        read(data, device, region=(0, 0, 1, 1))


def test_header_that_claims_too_many_samples():
    with pytest.raises(InputError, match="200,000,000,000 samples, over the limit"):
        read(one_strip(bytes(64), height=20_000, width=20_000, bits=16, samples=500, t259=[8]), "cpu")


def test_file_that_changes_after_its_header_was_read(tmp_path):
    path = tmp_path / "image.tif"
    path.write_bytes(PLAIN)
    layout = describe_tiff(path)
    path.write_bytes(PLAIN[:1000])
    with pytest.raises(InputError, match="changed while it was being read"):
        shown_pixels(layout)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([PLAIN, tiff(IMAGE[:30])], {}, "input 1 is 30x50x3 .* input 0 is 40x50x3"),
        ([PLAIN, tiff(IMAGE.view(np.int16))], {"dtype": "stored"}, "input 1 holds int16"),
        ([b"GIF89a"], {}, "input 0 is not a TIFF"),
        (["no such.tif"], {}, "no such.tif cannot be read"),
        ([3], {}, "pass a path or contiguous bytes"),
        ([one_strip(bytes(4), height=2, width=2, bits=8, t259=[9999])], {}, "uses compression 9999"),
        ([with_tags(tiff(IMAGE, byteorder=">"), Compression=34887)], {}, "big-endian LERC"),
        ([tiff(np.ones((2, 2), np.complex64))], {}, "complex samples"),
        (PLAIN, {}, "takes a list"),
        ("image.tif", {}, "takes a list"),
        ([], {}, "no files"),
        ([PLAIN], {"dtype": "uint8"}, "dtype is 'uint8'"),
        ([PLAIN], {"dtype": "stored", "mean": 0.5}, "Leave out mean"),
        ([PLAIN], {"mean": [1, 2]}, "each of the 3 bands"),
        ([PLAIN], {"std": [1, 0, 1]}, "no value may be 0"),
        ([PLAIN], {"white_level": 0}, "white_level is 0"),
        ([PLAIN], {"page": -1}, "page is -1"),
        ([PLAIN], {"region": (0, 0, 41, 1)}, "reaches outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(device, sources, options, message):
    with pytest.raises(InputError, match=message):
        unspool.read_tiffs(sources, device=device, **options)
