"""Many small files in one call: those that are alike are read together, and none is taken for its neighbour."""

import io
import multiprocessing
import threading

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import unspool
from tests.tiff.files import noise, read, segments, tiff, with_tags
from tests.tiff.test_layouts import CODECS, LAYOUTS
from unspool import InputError
from unspool.common.devices import to_host
from unspool.tiff import alike

IMAGES = noise((70, 21, 37, 3)) >> np.arange(70, dtype=np.uint16)[:, None, None, None] % 12


def read_all(files, device, dtype="stored", **options):
    return to_host(unspool.read_tiffs(files, dtype, device=device, **options)).transpose(0, 2, 3, 1)


def tile(number, **options):
    """With a place and a description of its own, as the tiles of a dataset have."""
    place = [(33922, "d", 6, (0, 0, 0, number, 0, 0))]
    return tiff(IMAGES[number], description="tile " * number, extratags=place, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("codec", ["none", "lzw predictor", "deflate predictor", "zstd"])
def test_alike_files_share_one_reading_of_their_headers(device, layout, codec, monkeypatch, tmp_path):
    files = [tile(number, **LAYOUTS[layout], **CODECS[codec]) for number in range(len(IMAGES))]
    for number in range(0, len(files), 3):
        (path := tmp_path / f"{number}.tif").write_bytes(files[number])
        files[number] = path
    read(files[0], "cpu")
    monkeypatch.delattr(alike, "read_layout")
    monkeypatch.setattr("unspool.tiff.slabs.SLAB_BYTES", 30_000)
    assert_array_equal(read_all(files, device), IMAGES)
    part = read_all(files, device, "float32", region=(6, 17, 15, 19))
    assert_array_equal(part, IMAGES[:, 6:, 17:36] / np.float32(65535))


@pytest.mark.parametrize(
    "options",
    [{"photometric": "miniswhite"}, {"orientation": 3}, {"byteorder": ">"}, {"predictor": True}, {"rowsperstrip": 12}],
)
def test_a_file_that_differs_in_one_tag_is_not_read_like_its_neighbours(device, options):
    usual = {"compression": "lzw", "rowsperstrip": 11}
    files = [tiff(IMAGES[number, ..., 0], **usual | (options if number % 3 == 2 else {})) for number in range(7)]
    expected = IMAGES[:7, ..., :1].copy()
    if "photometric" in options:
        expected[2::3] = ~expected[2::3]
    if "orientation" in options:
        expected[2::3] = expected[2::3, ::-1, ::-1]
    assert_array_equal(read_all(files, device, "float32"), expected / np.float32(65535))


def test_palettes_and_stacks_are_not_taken_from_a_neighbour(device):
    indices, palettes = noise((8, 9), np.uint8), noise((2, 3, 256))
    files = [tiff(indices, photometric="palette", colormap=palettes[number % 2]) for number in (0, 0, 1, 0)]
    expected = np.stack([palettes[number].T[indices] for number in (0, 0, 1, 0)])
    assert_array_equal(read_all(files, device, "float32"), expected / np.float32(65535))
    single = tiff(indices, description="a picture")
    with pytest.raises(InputError, match="input 1 has 3 pages"):
        read_all([single, tiff(indices, description="ImageJ=1.5\nimages=3\n") + bytes(200)], device)


def test_a_header_with_the_last_one_s_bytes_is_not_taken_apart_again(device, monkeypatch):
    def described(number, words):
        return tiff(IMAGES[number], description=words.ljust(20), compression="zstd", rowsperstrip=4)

    seen, fingerprint = [], alike._fingerprint
    monkeypatch.setattr(alike, "_fingerprint", lambda raw: seen.append(raw) or fingerprint(raw))
    files = [described(number, "tile" if number < 6 else "other tile") for number in range(9)]
    assert_array_equal(read_all(files, device), IMAGES[:9])
    assert len(seen) == 2
    for length in (6, 40, 150, 250):
        with pytest.raises(InputError, match="input 2 "):
            read_all([*files[:2], files[2][:length], files[3]], device)


def test_channels_and_levels_of_alike_files(device):
    files = []
    for image in IMAGES[:5]:
        tifffile.imwrite(file := io.BytesIO(), image.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
        files.append(file.getvalue())
    assert_array_equal(read_all(files, device), IMAGES[:5])
    assert_array_equal(read_all(files, device, page=2), IMAGES[:5, ..., 2:])


@pytest.mark.parametrize("codec", ["none", "lzw", "deflate predictor", "zstd"])
def test_the_damaged_one_among_alike_files_is_named(device, codec):
    files = [tile(number, rowsperstrip=8, **CODECS[codec]) for number in range(40)]
    offsets, counts = zip(*segments(files[23]), strict=True)
    for bad in (
        files[23][:-9],
        with_tags(files[23], StripByteCounts=(counts[0], counts[1] // 2, counts[2])),
        with_tags(files[23], StripByteCounts=(counts[0], 0, counts[2])),
        with_tags(files[23], StripOffsets=(offsets[0], 0, offsets[2])),
        with_tags(files[23], StripOffsets=(offsets[0], len(files[23]) - 1, offsets[2])),
    ):
        with pytest.raises(InputError, match=r"input 23 is (truncated|damaged)"):
            read_all([*files[:23], bad, *files[24:]], device)


@pytest.mark.parametrize("in_memory", [True, False])
def test_many_zstandard_segments_are_decompressed_without_python(device, in_memory, monkeypatch, tmp_path):
    files = [tile(number, rowsperstrip=4, compression="zstd", predictor=True) for number in range(len(IMAGES))]
    if not in_memory:
        (path := tmp_path / "last.tif").write_bytes(files.pop())
        files.append(path)
    monkeypatch.setattr("unspool.tiff.segments.FEWEST_AT_ONCE", 1)  # With many cores, a slab has only a file or two.
    monkeypatch.delattr("unspool.tiff.segments._decompressor")
    assert_array_equal(read_all(files, device), IMAGES)


@pytest.mark.parametrize("rows", [(3, 5, 4, 4, 4, 1), (4, 4, 4, 4, 4, 0), (4, 4, 4, 4, 1, 4), (4, 4, 4, 4, 4, 5)])
def test_a_zstandard_strip_of_the_wrong_length_is_found_among_many(device, rows):
    def write(heights):
        strips = (imagecodecs.zstd_encode(IMAGES[0, :height].tobytes()) for height in heights)
        options = {"shape": IMAGES[0].shape, "dtype": np.uint16, "rowsperstrip": 4, "compression": "zstd"}
        tifffile.imwrite(file := io.BytesIO(), strips, photometric="rgb", **options)
        return file.getvalue()

    sound = write((4, 4, 4, 4, 4, 1))
    assert_array_equal(read_all([sound] * 9, device)[8, 4:8], IMAGES[0, :4])
    with pytest.raises(InputError, match=r"input 5 .*strip"):
        read_all([sound] * 5 + [write(rows)] + [sound] * 3, device)


def test_files_are_read_in_lots_when_their_tables_are_large(device, monkeypatch):
    monkeypatch.setattr("unspool.tiff.reading.SEGMENTS_AT_A_TIME", 20)
    monkeypatch.setattr(alike, "SEGMENTS_IN_A_LAYOUT", 10)
    files = [tile(number, tile=(16, 16), compression="lzw") for number in range(11)]
    assert_array_equal(read_all(files, device), IMAGES[:11])
    with pytest.raises(InputError, match=r"input 11 is 5x37x3 .* input 0 is 21x37x3"):
        read_all([*files, tiff(IMAGES[0, :5])], device)


@pytest.mark.parametrize("layout", [{}, {"tile": (16, 1024), "byteorder": ">"}])
def test_rows_larger_than_a_slab_are_cut_across(device, small_slabs, layout):
    image = noise((3, 9000, 3))
    assert_array_equal(read(tiff(image, **layout), device, "stored"), image)
    assert_array_equal(read(tiff(image, **layout), device, "stored", region=(1, 901, 2, 7000)), image[1:, 901:7901])


def test_a_child_forked_while_another_thread_is_inside_tifffile(monkeypatch):
    inside, forked, decompressors = threading.Event(), threading.Event(), type(tifffile.TIFF.DECOMPRESSORS)
    find = decompressors.__getitem__

    def pause(self, key):
        if threading.current_thread() is holder:
            inside.set(), forked.wait(60)
        return find(self, key)

    data = tiff(IMAGES[0, :13], compression="lzw")
    monkeypatch.setattr(decompressors, "__getitem__", pause)
    holder = threading.Thread(target=lambda: tifffile.imread(io.BytesIO(data)))
    child = multiprocessing.get_context("fork").Process(target=read, args=(data, "cpu"))
    holder.start(), inside.wait(60)
    try:
        child.start(), child.join(30)
    finally:
        forked.set(), child.kill(), holder.join()
    assert child.exitcode == 0
