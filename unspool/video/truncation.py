"""Whether a file is shorter than its container says. FFmpeg reads such a file as a shorter clip, with no error."""

import io
from collections.abc import Iterator
from typing import BinaryIO


def is_truncated(file: BinaryIO, container: str) -> bool:
    """`container` is FFmpeg's name for the format. One that records no lengths is taken to be whole."""
    size = file.seek(0, io.SEEK_END)
    check = _CHECKS.get(container)
    return check is not None and check(file, size)


def records_packet_lengths(container: str) -> bool:
    return container in ("mov", "matroska", "avi")


def is_fragmented_mp4(file: BinaryIO) -> bool:
    return any(kind == b"moof" for kind, _ in _boxes(file))


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _boxes(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """The type and the end of each outermost box of an MP4."""
    offset, size = 0, file.seek(0, io.SEEK_END)
    while offset + 8 <= size:
        header = _read(file, offset, 16)
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        offset = offset + length if length >= 8 else size  # 0 means the rest of the file.
        yield header[4:8], offset


def _mp4(file: BinaryIO, size: int) -> bool:
    for kind, end in _boxes(file):
        if end > size:  # Cameras append trailers that are not boxes.
            return kind in (b"mdat", b"moov", b"moof")
        if kind == b"moof" and end + 8 > size:
            return True
    return False


def _matroska(file: BinaryIO, size: int) -> bool:
    segment, offset = b"\x18\x53\x80\x67", 0
    while offset < size:
        header = _read(file, offset, 17).ljust(17, b"\x80")
        id_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            return False
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown
        # A live recording leaves outer lengths unknown, so the walk steps inside those elements.
        offset += id_bytes + length_bytes + (0 if length == unknown else length)
        if header.startswith(segment) and length != unknown:
            break
    return offset > size


def _avi(file: BinaryIO, size: int) -> bool:
    offset = 0
    while (header := _read(file, offset, 8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # Written to a pipe.
            return False
        if offset + 8 + length > size:
            return True
        offset += 8 + length + length % 2
    return False


def _transport_stream(file: BinaryIO, size: int) -> bool:
    # A recording may start in mid-packet, so only its end is held to the packet grid.
    tail = _read(file, max(0, size - 408), 408)
    return not any(tail[-sync:][:1] == tail[-sync - step :][:1] == b"G" for sync, step in _TRANSPORT_GRIDS)


def _jpeg_stream(file: BinaryIO, size: int) -> bool:
    tail = _read(file, max(0, size - 4096), 4096).rstrip(b"\0\r\n\xff")  # Cameras pad their frames.
    return bool(tail) and not tail.endswith(b"\xff\xd9")


_TRANSPORT_GRIDS = ((188, 188), (188, 192), (204, 204))  # from the last sync byte to the end, and between sync bytes
_CHECKS = {"mov": _mp4, "matroska": _matroska, "avi": _avi, "mpegts": _transport_stream, "mjpeg": _jpeg_stream}
