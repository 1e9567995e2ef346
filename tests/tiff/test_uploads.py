"""How slabs are grouped and routed."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unspool
from tests.tiff.files import noise, read, tiff
from unspool.common.devices import to_host
from unspool.common.streaming_copy import streaming_copy, streaming_join
from unspool.tiff.file_bytes import FileBytes, copy_jobs


@pytest.mark.gpu
@pytest.mark.parametrize("compression", ["lzw", "zlib"])
@pytest.mark.parametrize("layout", [{"rowsperstrip": 8}, {"tile": (256, 256)}], ids=["strips", "tiles"])
def test_sound_files_never_fall_back_to_the_host(compression, layout, monkeypatch):
    image = noise((803, 700, 3))
    image[:600] >>= 8
    image[200:300] = image[200, :7].repeat(100, axis=0)
    image[300:400] = 0
    image[400:500] = np.tile(image[400, :7], (100, 1))
    monkeypatch.setattr("unspool.tiff.slabs.SLAB_BYTES", 2**17)
    monkeypatch.delattr("unspool.tiff.staging.fill_jobs")
    data = tiff(image, compression=compression, predictor=True, **layout)
    assert_array_equal(read(data, "gpu", "stored"), image)


def test_files_of_different_kinds_in_one_call(device, small_slabs):
    kinds = [
        {},
        {"compression": "zstd"},
        {"compression": "lzw", "rowsperstrip": 7, "byteorder": ">"},
        {"compression": "lzw", "rowsperstrip": 9, "predictor": True},
        {"compression": "zlib", "tile": (16, 32), "planarconfig": "separate"},
    ]
    images = noise((len(kinds), 50, 40, 3)) >> 6
    files = [tiff(image, **kind) for image, kind in zip(images, kinds, strict=True)]
    assert_array_equal(to_host(unspool.read_tiffs(files, "stored", device=device)), images.transpose(0, 3, 1, 2))


def test_the_input_is_let_go_without_a_collection(device):
    data = np.frombuffer(tiff(noise((8, 8, 3))), np.uint8).copy()
    reference = weakref.ref(data)
    gc.disable()
    try:
        read(data, device)
        del data
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 200, 4096])
def test_the_streaming_copy_writes_its_target_alone_at_any_alignment(size):
    source = noise(size + 70, np.uint8)
    for start in range(70):
        room = np.zeros(size + 140, np.uint8)
        streaming_copy(room[start : start + size], source[69 - start :][:size])
        assert_array_equal(room, np.pad(source[69 - start :][:size], (start, 140 - start)))


@pytest.mark.parametrize("join", [None, streaming_join])
def test_ranges_of_many_files_are_copied_end_to_end(join, monkeypatch, tmp_path):
    monkeypatch.setattr("unspool.tiff.file_bytes.PIECE_BYTES", 1000)
    contents = noise((40, 300), np.uint8)
    (path := tmp_path / "one").write_bytes(contents[21])
    files = [FileBytes(path if number == 21 else row, "") for number, row in enumerate(contents)]
    ranges, target = (np.arange(40).repeat(2), np.tile([200, 3], 40), np.tile([100, 70], 40)), np.zeros(6801, np.uint8)
    for job in copy_jobs(files, *ranges, target, join)[1]:
        job()
    assert_array_equal(target, np.append(np.hstack([contents[:, 200:], contents[:, 3:73]]), 0))
    with pytest.raises(ValueError, match="broadcast"):
        copy_jobs(files, np.array([0]), np.array([250]), np.array([51]), target, join)[1][0]()
