"""Taking .nic files apart, and putting them together wrongly with valid checksums."""

import struct
import zlib

import numpy as np

from unspool.codec.batches import plan_batch
from unspool.codec.format import bitstream
from unspool.common.devices import to_host


def rewritten(data, tiles=None, chunks=(), **header_fields):
    stream = bitstream.parse(data, "original")
    coded = [bytes(stream.tile(number)) for number in range(len(stream.checksums))]
    return bitstream.write(stream.header._replace(**header_fields), tiles(coded) if tiles else coded, chunks)


def resealed(data):
    """Correct the header's checksum, wherever the header now says that it is."""
    data = bytearray(data)
    end = int.from_bytes(data[32:36], "little") - 4
    if 0 <= end <= len(data) - 4:
        struct.pack_into("<I", data, end, zlib.crc32(data[:end]))
    return bytes(data)


def hostile(data, seed):
    """Valid checksums around tiles of random, zero or all-one bytes."""
    random, lanes = np.random.default_rng(seed), 2 ** (seed // 2 % 6)
    fill = [random.bytes, bytes, lambda size: b"\xff" * size][seed % 3]

    def tiles(originals):
        return [fill(4 * lanes + int(random.choice([0, 1, 50, 20_000]))) for _ in originals]

    return rewritten(data, tiles, lanes=lanes, step=int(random.integers(-2048, 2049)))


def symbols(codec, data):
    [plan] = plan_batch(codec.checkpoint, [data])
    with codec._backend.active():
        decoded = codec._backend.decode_tiles(plan)
    assert not decoded.faults.any()
    return to_host(decoded.values)
