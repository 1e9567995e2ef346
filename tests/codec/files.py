"""Taking .nic files apart, and putting them together wrongly with valid checksums."""

import struct
import zlib

from unspool.codec import bitstream
from unspool.devices import to_host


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


def symbols(codec, data):
    [plan] = codec._plans([data], None, None, None)
    with codec._backend.active():
        decoded = codec._backend.decode_tiles(plan)
    assert not decoded.faults.any()
    return to_host(decoded.values)
