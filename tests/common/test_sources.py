import io
import os
import pickle
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tests.pictures import largest_difference
from unspool import Codec, InputError
from unspool.common.memory_file import MemoryFile
from unspool.common.sources import SMALL_FILE_BYTES, open_source, source_bytes

DATA = np.random.default_rng(0).bytes(2 * SMALL_FILE_BYTES)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    return tmp_path / "file"


def test_a_large_file_slices_as_bytes_do(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    opened = pickle.loads(pickle.dumps(open_source("file", "it")))
    monkeypatch.chdir("/")
    assert len(opened) == len(DATA)
    for span in np.s_[:5, 7:100_000, -9:, 50:10, len(DATA) - 3 : 10**12]:
        assert opened[span] == DATA[span]


@pytest.mark.parametrize("change", ["shrink", "rewrite", "replace"])
def test_a_file_that_changes_is_refused(path, change):
    os.utime(path, (1, 1))
    whole, opened = source_bytes(path, "it"), open_source(path, "it")
    if change == "replace":
        (other := path.with_name("other")).write_bytes(DATA[::-1])
        os.utime(other, (1, 1))
        other.replace(path)
    else:
        path.write_bytes(DATA[::-1] if change == "rewrite" else b"")
    with pytest.raises(InputError, match="it changed while it was being read"):
        opened[:10]
    assert whole.tobytes() == DATA


def test_a_pipe_is_read_whole():
    reading, writing = os.pipe()
    os.write(writing, b"piped")
    os.close(writing)
    assert open_source(f"/dev/fd/{reading}", "it") == b"piped"
    os.close(reading)


def test_a_memory_file_reads_as_a_file_does():
    ours, theirs = MemoryFile(np.frombuffer(DATA, np.uint8)), io.BytesIO(DATA)
    for offset, whence, size in [(5, 0, 10), (3, 1, 4), (-6, 2, 100), (9, 2, 1), (100, 0, -1)]:
        assert (ours.seek(offset, whence), ours.read(size)) == (theirs.seek(offset, whence), theirs.read(size))
    with pytest.raises(OSError, match="before the start"):
        ours.seek(-1)


@pytest.fixture(scope="module")
def large_file():
    noise = np.random.default_rng(0).integers(0, 256, (128, 8192, 3), np.uint8)
    return Codec(device="cpu").encode(noise, 6)


def test_a_region_reads_only_its_own_tiles(large_file, tmp_path):
    (path := tmp_path / "large.nic").write_bytes(large_file)
    codec, region = Codec(device="cpu"), (10, 10, 20, 20)
    expected = codec.decode(large_file, region)
    before = psutil.Process().io_counters().read_chars
    assert largest_difference(codec.decode(path, region), expected) == 0
    assert psutil.Process().io_counters().read_chars - before < len(large_file) / 4


def test_a_file_that_is_being_rewritten_never_kills_the_reader(large_file, tmp_path):
    (path := tmp_path / "large.nic").write_bytes(large_file)
    code = """
import pathlib, sys, threading, unspool
path, codec = pathlib.Path(sys.argv[1]), unspool.Codec(device="cpu")
data, refused = path.read_bytes(), 0
def rewrite():
    while True:
        path.write_bytes(data)
threading.Thread(target=rewrite, daemon=True).start()
while refused < 2000:
    try:
        codec.verify(path)
    except unspool.InputError:
        refused += 1
"""
    subprocess.run([sys.executable, "-c", code, path], check=True)
