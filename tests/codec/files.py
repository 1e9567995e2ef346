"""Taking .nic files apart, and putting them together wrongly with valid checksums."""

import contextlib
import struct
import zlib

import numpy as np

from unspool.codec.batches import checkpoint_for, plan_together
from unspool.codec.format import bitstream
from unspool.codec.format.fields import Fields
from unspool.codec.learned.backend import Quantized
from unspool.codec.learned.entropy.trellis import ON_TRELLIS
from unspool.common.devices import to_host


def rewritten(data, tiles=None, chunks=(), **header_fields):
    stream = bitstream.parse(data, "original")
    coded = [bytes(stream.tile(number)) for number in range(len(stream.checksums))]
    header = stream.header._replace(**header_fields)
    write = bitstream.write if header.version == 2 else write_version_1
    return write(header, tiles(coded) if tiles else coded, [*chunks, *stream.chunks.items()])


def write_version_1(header, tiles, chunks):
    index = [number for tile in tiles for number in (len(tile), zlib.crc32(tile))]
    rest = header.groups + struct.pack(f"<{len(header.ranges)}H{len(index)}I", *header.ranges, *index)
    rest += b"".join(struct.pack("<4sI", tag, len(contents)) + contents for tag, contents in chunks)
    head = struct.pack(
        "<4sBBBB8sIIQIHHhHH", b"\x89NIC", 1, 8 * header.dtype.itemsize, len(header.shape), header.lanes,
        bytes.fromhex(header.identity), header.height, header.width, 50 + len(rest) + sum(map(len, tiles)),
        50 + len(rest), header.bands, len(header.groups), header.step, round(1000 * header.quality), header.tile,
    )  # fmt: skip
    return b"".join([head, rest, struct.pack("<I", zlib.crc32(head + rest)), *tiles])


def resealed(data):
    """Correct the header's checksum, wherever the header now says that it is."""
    data, end = bytearray(data), int.from_bytes(data[32:36], "little") - 4
    if data[4:5] == b"\2":
        with contextlib.suppress(ValueError):
            fields = Fields(bytes(data), 5)
            end = fields.varint() + fields.position - 4
    if 0 <= end <= len(data) - 4:
        struct.pack_into("<I", data, end, zlib.crc32(data[:end]))
    return bytes(data)


def hostile(data, seed):
    """Valid checksums around tiles of random, zero or all-one bytes."""
    random, lanes = np.random.default_rng(seed), 2 ** (seed // 2 % 6)
    fill = [random.bytes, bytes, lambda size: b"\xff" * size][seed % 3]

    def tiles(originals):
        # So that most get past the check of a tile's own lanes, and some are on the trellis.
        start = bytes([seed, 0, lanes + ON_TRELLIS * (seed % 4 == 3)]) * (seed % 4 > 0)
        return [start + fill(4 * lanes + int(random.choice([0, 1, 50, 20_000]))) for _ in originals]

    return rewritten(data, tiles, lanes=lanes, step=int(random.integers(-2048, 2049)))


def symbols(codec, data):
    identity = bitstream.read_header(data).identity
    plan = plan_together(checkpoint_for(codec.checkpoint, identity, "the file"), [data])
    backend = codec._backends.learned(identity)
    with backend.active():
        decoded = backend.decode_tiles(plan)
    assert not decoded.faults.any()
    return to_host(decoded.values)


def tiles_holding(codec, tiles, hyper, values):
    """The tiles' bytes for any hyper-latents and symbols, with no table skipped."""
    backend = codec._backend
    with backend.active():
        hyper, values = backend.xp.asarray(hyper), backend.xp.asarray(values)
        prediction = backend.predict(tiles, hyper)
        skips = None
        if codec.checkpoint.entropy.context:
            backend.predict_second_pass(tiles, prediction, values)
            skips = backend.xp.zeros((len(tiles), 2), np.int32)
        return backend.encode_tiles(tiles, hyper, Quantized(values, skips, False), prediction)
