"""The container of either version, read from docs/format.md alone. It shares no code with Unspool."""

import io
import struct
import zlib
from types import SimpleNamespace


def fields(file, layout):
    return struct.unpack("<" + layout, file.read(struct.calcsize("<" + layout)))


def varint(file):
    [byte] = file.read(1)
    return byte if byte < 128 else byte - 128 + 128 * varint(file)


def read(data):
    """The header's fields by name, with `chunks`, and `tiles` in the order of the index."""
    file = io.BytesIO(data)
    magic, version = fields(file, "4sB")
    assert magic == b"\x89NIC"
    head = {1: version_1, 2: version_2}[version](file)
    assert file.tell() == head.length - 4 and fields(file, "I")[0] == zlib.crc32(data[: head.length - 4])
    head.tiles = [file.read(length) for length, _ in head.index]
    assert [(len(tile), zlib.crc32(tile)) for tile in head.tiles] == head.index and not file.read()
    head.shape = (head.pages, head.height, head.width, head.bands)[head.axes < 4 :][: head.axes]
    return head


def squares(head):
    return -(-head.height // head.tile) * -(-head.width // head.tile)


def version_1(file):
    head = SimpleNamespace(method=0, pages=1, tune=0, nodata=None, meaning=None, chunks={})
    bits, head.axes, head.lanes, head.identity, head.height, head.width, _, head.length = fields(file, "BBB8sIIQI")
    head.bands, planes, head.step, head.quality, head.tile = fields(file, "HHhHH")
    head.dtype, head.groups = f"u{bits // 8}", file.read(planes)
    head.ranges = [fields(file, "HH") for _ in range(head.bands)]
    head.index = [fields(file, "II") for _ in range(planes * squares(head))]
    file.seek(head.length - 4)
    return head


def version_2(file):
    head = SimpleNamespace(length=varint(file) + file.tell(), chunks={})
    end = varint(file) + file.tell()
    head.height, head.width = varint(file), varint(file)
    head.method, sample_type, head.axes, flags, head.tile = fields(file, "BBBBH")
    head.dtype = ["u1", "u2", "i2"][sample_type]
    head.pages, head.bands = varint(file) if head.axes == 4 else 1, varint(file)
    head.meaning = fields(file, "BBH") if flags & 2 else None
    head.nodata = fields(file, "i")[0] if flags & 4 else None
    if head.method == 1:
        head.max_error, count = varint(file), head.pages * (1 + squares(head))
    else:
        head.identity, head.step, head.quality, head.lanes, head.tune = fields(file, "8shHBB")
        if flags & 8:
            head.groups = file.read(varint(file))
            head.ranges = [fields(file, "HH") for _ in range(head.bands)]
        else:
            head.groups = {3: b"\3", 4: b"\3\1"}.get(head.bands, b"\1" * head.bands)
            head.ranges = [(0, 65535 if sample_type else 255)] * head.bands
        count = len(head.groups) * squares(head)
    assert file.tell() == end
    head.index = [fields(file, "II" if flags & 1 else "HI") for _ in range(count)]
    while file.tell() < head.length - 4:
        tag = file.read(4)
        head.chunks[tag] = file.read(varint(file))
    return head
