"""How a clip's frames are to be shown, as its first frame describes it."""

import itertools
from dataclasses import dataclass

import av
import numpy as np

from unspool.devices import Array
from unspool.errors import InputError
from unspool.video.reader import Packet, Reader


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


def read_appearance(reader: Reader) -> Appearance:
    frame = _first_frame(reader)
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
    )


def _first_frame(reader: Reader) -> av.VideoFrame:
    key = next((packet for packet in reader.packets(keep=True) if packet.data.is_keyframe), None)
    if key is not None:
        data = bytes(key.data)
        if reader.syntax and reader.codec == "h264":
            data = reader.syntax.headers_only(data)
            # Concealing the missing pixels would take ten times as long. This decoder is not used again.
            reader.decoder.options |= {"ec": "0"}
        copy = av.Packet(len(data))  # It has no discard flag, so it gives a frame even where an edit list hides it.
        copy.update(data)
        for frame in itertools.chain(reader.decode([Packet(0, 0, copy)]), reader.decode(reader.packets(key.number))):
            return frame
    raise InputError(f"{reader.name} has no video frames that can be decoded. Pass a whole, playable clip.")


def _orientation(display_matrix: bytes) -> Orientation | None:
    """The matrix shows the stored point (x, y) at (a x + c y, b x + d y)."""
    a, b, _, c, d = np.frombuffer(display_matrix, np.int32, 5).tolist()
    if b == c == 0:
        return Orientation(False, -1 if d < 0 else 1, -1 if a < 0 else 1)
    if a == d == 0:
        return Orientation(True, -1 if b < 0 else 1, -1 if c < 0 else 1)
    return None
