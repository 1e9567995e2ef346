"""The CUDA kernels' logic, compiled for the host so that a machine with no GPU checks it too."""

import ctypes
import shutil
import subprocess
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.tiff.files import noise
from unspool.tiff.kernels import KERNELS
from unspool.tiff.lzw_check import decoded_size


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path_factory.mktemp("kernels") / "kernels.so"
    source, include = Path(__file__).with_name("cuda_on_host.cpp"), library.parent
    (include / "source.cu").write_text(KERNELS.source)
    subprocess.run(["g++", "-O1", "-shared", "-fPIC", "-I", include, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def decode(kernels, encoded, capacity):
    packed, table = np.frombuffer(encoded, np.uint8), np.array([0, len(encoded)], np.int32)
    output = np.full(capacity + 64, 0xAB, np.uint8)
    kernels.launch_decode_lzw(1, packed.ctypes, table.ctypes, output.ctypes, capacity)
    assert (output[capacity:] == 0xAB).all()
    size = decoded_size(packed)  # the host's check must agree with the kernel's
    assert table[1] == (size if size <= capacity else -1)
    return None if table[1] < 0 else output[: table[1]].tobytes()


@pytest.mark.parametrize(
    "data",
    [b"a", bytes(300_000), b"abc" * 9000, noise(20_000, np.uint8).tobytes(), (noise(40_000, np.uint8) >> 6).tobytes()],
    ids=["one byte", "flat", "periodic", "noise", "few values"],
)
def test_lzw(kernels, data):
    encoded = imagecodecs.lzw_encode(data)
    assert decode(kernels, encoded, len(data)) == data
    assert decode(kernels, encoded, len(data) - 1) is None
    assert decode(kernels, encoded[:-2], len(data)) is None


def test_altered_lzw_is_refused_or_decoded_as_on_the_host(kernels):
    data = (noise(3000, np.uint8) >> 5).tobytes()
    generator = np.random.default_rng(0)
    outcomes = set()
    for _ in range(100):
        encoded = bytearray(imagecodecs.lzw_encode(data))
        encoded[generator.integers(len(encoded))] ^= 1 << generator.integers(8)
        decoded = decode(kernels, encoded, len(data))
        assert decoded is None or decoded == imagecodecs.lzw_decode(encoded)
        outcomes.add(decoded is None)
    assert outcomes == {True, False}


def inflate(kernels, encoded, capacity, start=0):
    packed = np.frombuffer(bytes(start) + encoded + bytes(3), np.uint8)
    table, output = np.array([start, len(encoded)], np.int32), np.full(capacity + 64, 0xAB, np.uint8)
    for launch in (kernels.launch_decode_deflate, kernels.launch_check_adler):
        launch(1, packed.ctypes, table.ctypes, output.ctypes, capacity)
    assert (output[capacity:] == 0xAB).all()
    return None if table[1] < 0 else output[: table[1]].tobytes()


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.deflate_encode,
        zlib.compress,
        lambda data: zlib.compress(data, 0),
        lambda data: (packer := zlib.compressobj(strategy=zlib.Z_FIXED)).compress(data) + packer.flush(),
    ],
    ids=["libdeflate", "zlib", "stored", "fixed codes"],
)
def test_deflate(kernels, encode):
    skewed = np.random.default_rng(0).geometric(0.05, 32_000).astype(np.uint8).tobytes()  # has codes of 15 bits
    every_length = b"".join(skewed[40 * length : 41 * length] for length in range(260))
    for start, data in enumerate([b"a", bytes(70_000), b"abc" * 900, skewed + skewed[:9000], skewed + every_length]):
        encoded = encode(data)
        assert inflate(kernels, encoded + b"padding", len(data), start) == data
        assert inflate(kernels, encoded, len(data) - 1, start) is None
        assert inflate(kernels, encoded[:-1], len(data), start) is None


def test_altered_deflate_is_refused_or_decoded_as_on_the_host(kernels):
    data = (noise(300, np.uint8) >> 5).tobytes()
    good = zlib.compress(data)
    for position in range(len(good)):
        encoded = good[:position] + bytes([good[position] ^ 1 << position % 8]) + good[position + 1 :]
        decoded = inflate(kernels, encoded, len(data))
        assert decoded is None or decoded == zlib.decompress(encoded)


@pytest.mark.parametrize(
    ("dtype", "differenced"), [("u1", True), ("<u2", True), (">u2", True), (">u4", True), (">u8", False)]
)
def test_restore_rows(kernels, dtype, differenced):
    native = np.dtype(dtype).newbyteorder("=")
    samples = noise((2, 1100, 3), native.type)
    rows = samples.astype(dtype)
    kernels.launch_restore_rows(2, rows.ctypes, 1100, 3, rows.itemsize, dtype[0] == ">", differenced)
    assert_array_equal(rows.view(native), samples.cumsum(axis=1, dtype=native) if differenced else samples)
