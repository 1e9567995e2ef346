"""Small files and requests that ask for more than each default limit allows."""

import functools
import io
import struct
import zlib
from collections.abc import Callable

import numpy as np
import tifffile

from benchmarks.inputs import photograph, pillow_file, tiff
from benchmarks.video.frames import make_clip
from unspool import Codec, InputError, read_frames, read_tiffs
from unspool.codec.format import bitstream
from unspool.common.band_meaning import BandMeaning
from unspool.images import read_image

SIDE = 60_000


def claiming_png() -> bytes:
    data = bytearray(pillow_file(photograph(8, 8), "PNG"))
    struct.pack_into(">II", data, 16, SIDE, SIDE)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


def claiming_jpeg() -> bytes:
    data = bytearray(pillow_file(photograph(8, 8), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, SIDE, SIDE)
    return bytes(data)


def claiming_tiff(side: int, bands: int = 1) -> bytes:
    file = io.BytesIO(tiff(np.zeros((2, 2, bands), np.uint16), compression="zlib", metadata=None))
    with tifffile.TiffFile(file) as opened:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            opened.pages.first.tags[name].overwrite(side)
    return file.getvalue()


def claiming_nic(data: bytes, height: int, width: int, bands: int) -> bytes:
    real = bitstream.parse(data, "the real file")
    tiles = bands * -(-height // 2048) * -(-width // 2048)
    fields = {"shape": (height, width, bands), "groups": b"\1" * bands, "ranges": (0, 255) * bands, "tile": 2048}
    return bitstream.write(real.header._replace(meaning=BandMeaning("data"), **fields), [real.tile(0)] * tiles)


def oversized_calls(device: str) -> dict[str, Callable[[], object]]:
    """Calls by their names, which start with the limit that they exceed."""
    codec, clip = Codec(device=device), make_clip(0, 144, 0)
    nic = codec.encode(photograph(8, 8))
    tiffs, frames = (functools.partial(read, device=device) for read in (read_tiffs, read_frames))
    calls = {
        "pixels of a .nic file": (codec.decode, claiming_nic(nic, SIDE, SIDE, 1)),
        "pixels of a TIFF": (tiffs, [claiming_tiff(SIDE)]),
        "pixels of a PNG": (read_image, claiming_png()),
        "pixels of a JPEG": (read_image, claiming_jpeg()),
        "pixels of a frame": (functools.partial(frames, size=(SIDE, SIDE)), [clip], [[0]]),
        "bands of a .nic file": (codec.decode, claiming_nic(nic, 1000, 1000, 600)),
        "bands of a TIFF": (tiffs, [claiming_tiff(1000, 600)]),
        "frames of a clip": (frames, [clip], [[0] * 10_001]),
        "batch of .nic files": (codec.decode_batch, [claiming_nic(nic, 1000, 1000, 1)] * 4097),
        "batch of TIFFs": (tiffs, [claiming_tiff(1000)] * 4097),
        "batch of clips": (frames, [clip] * 4097, [[0]] * 4097),
    }
    return {name: functools.partial(*call) for name, call in calls.items()}


def refusal(call: Callable[[], object]) -> str:
    try:
        call()
    except InputError as error:
        return str(error)
    raise AssertionError("The call was not refused.")
