"""How a clip's frames are to be shown, as its first frame describes it."""

import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import av
import numpy as np

from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.shared_cache import SharedCache
from unspool.video.picture_formats import declared_formats
from unspool.video.reader import ClipReader, Packet

REMEMBERED_FORMATS = 1024


@dataclass(frozen=True)
class Orientation:
    transpose: bool = False
    row_step: int = 1
    column_step: int = 1

    def apply(self, image: Array) -> Array:
        return (image.swapaxes(0, 1) if self.transpose else image)[:: self.row_step, :: self.column_step]


@dataclass(frozen=True)
class Appearance:
    height: int  # as stored
    width: int
    pixel_format: str
    matrix: int  # an ITU-T H.273 code
    full_range: bool
    interlaced: bool
    reordered: bool  # whether frames may be stored out of display order
    orientation: Orientation | None  # None for an angle that is not a multiple of 90 degrees
    declared: frozenset[Hashable]  # by the first keyframe of VP8, VP9 or AV1


# Clips from one encoder have the same headers, and starting a decoder is half the host's work for a short one.
_by_headers: SharedCache[Appearance] = SharedCache(REMEMBERED_FORMATS)


def read_appearance(reader: ClipReader) -> Appearance:
    key = next((packet for packet in reader.packets(keep=True) if packet.data.is_keyframe), None)
    if key is None:
        raise _no_frames(reader)
    data = bytes(key.data)
    headers = _headers_digest(reader, data)
    if headers and (known := _by_headers.get(headers)):
        check_limit("pixels", known.height * known.width, f"A frame of {reader.name}")
        return known
    for frame in _decode_alone(reader, data):
        appearance = _describe(frame, reader, data)
        if headers:
            _by_headers.put(headers, appearance)
        return appearance
    for frame in reader.decode(reader.packets(key.number)):
        return _describe(frame, reader, data)
    raise _no_frames(reader)


def _no_frames(reader: ClipReader) -> InputError:
    return InputError(f"{reader.name} has no video frames that can be decoded. Pass a whole, playable clip.")


def _headers_digest(reader: ClipReader, keyframe: bytes) -> bytes | None:
    """Of everything in the container and in an H.264 keyframe that the appearance depends on."""
    decoder = reader.decoder
    side_data = getattr(decoder, "coded_side_data", None)  # It holds the rotation, which PyAV 18 does not show.
    if reader.codec != "h264" or reader.syntax is None or side_data is None:
        return None
    in_frame = reader.syntax.format_headers(keyframe)
    if in_frame is None:
        return None
    in_container = decoder.height, decoder.width, decoder.colorspace, decoder.color_range, decoder.reorder_depth
    return hashlib.sha256(repr((in_frame, in_container, side_data, reader.extradata)).encode()).digest()


def _describe(frame: av.VideoFrame, reader: ClipReader, keyframe: bytes) -> Appearance:
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    return Appearance(
        height=frame.height,
        width=frame.width,
        pixel_format=frame.format.name,
        matrix=frame.colorspace,
        full_range=frame.color_range == av.video.reformatter.ColorRange.JPEG,
        interlaced=frame.interlaced_frame,
        reordered=reader.decoder.has_b_frames,
        orientation=Orientation() if display_matrix is None else _orientation(bytes(display_matrix)),
        declared=frozenset(declared_formats(reader.codec, keyframe)),
    )


def _decode_alone(reader: ClipReader, data: bytes) -> Iterator[av.VideoFrame]:
    if reader.syntax and reader.codec == "h264":
        data = reader.syntax.headers_only(data)
        # Concealing the missing pixels would take ten times as long. This decoder is not used again.
        reader.decoder.options |= {"ec": "0"}
    copy = av.Packet(len(data))  # It has no discard flag, so it gives a frame even where an edit list hides it.
    copy.update(data)
    return reader.decode([Packet(0, 0, copy)])


def _orientation(display_matrix: bytes) -> Orientation | None:
    """The matrix shows the stored point (x, y) at (a x + c y, b x + d y)."""
    a, b, _, c, d = np.frombuffer(display_matrix, np.int32, 5).tolist()
    if b == c == 0:
        return Orientation(False, -1 if d < 0 else 1, -1 if a < 0 else 1)
    if a == d == 0:
        return Orientation(True, -1 if b < 0 else 1, -1 if c < 0 else 1)
    return None
