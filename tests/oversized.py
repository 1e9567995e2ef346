"""Small files and requests that ask for more than each default limit allows.

Run as a program, it makes each call with little memory to spare, and prints the refusals as JSON.
"""

import functools
import json
import resource
import struct
import zlib

import psutil

from tests.codec.files import rewritten
from tests.pictures import photograph
from tests.serving.files import pillow_file
from tests.tiff.files import one_strip
from tests.video.clips import encode
from unspool import Codec, InputError, read_frames, read_tiffs
from unspool.common.band_meaning import BandMeaning
from unspool.images import read_image

SIDE = 60_000
SPARE_BYTES = 2**27


def claiming_png():
    data = bytearray(pillow_file(photograph(8, 8), "PNG"))
    struct.pack_into(">II", data, 16, SIDE, SIDE)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


def claiming_jpeg():
    data = bytearray(pillow_file(photograph(8, 8), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, SIDE, SIDE)
    return bytes(data)


def claiming_nic(data, height, width, bands):
    tiles = bands * -(-height // 2048) * -(-width // 2048)
    fields = {"shape": (height, width, bands), "groups": b"\1" * bands, "ranges": (0, 255) * bands, "tile": 2048}
    return rewritten(data, lambda real: real[:1] * tiles, meaning=BandMeaning("data"), **fields)


def oversized_calls(device):
    """Calls by their names, which start with the limit that they exceed."""
    codec, clip = Codec(device=device), encode()
    nic, tiff = codec.encode(photograph(8, 8)), functools.partial(one_strip, bytes(64), bits=16, t259=[8])
    tiffs, frames = (functools.partial(read, device=device) for read in (read_tiffs, read_frames))
    calls = {
        "pixels of a .nic file": (codec.decode, claiming_nic(nic, SIDE, SIDE, 1)),
        "pixels of a TIFF": (tiffs, [tiff(height=SIDE, width=SIDE)]),
        "pixels of a PNG": (read_image, claiming_png()),
        "pixels of a JPEG": (read_image, claiming_jpeg()),
        "pixels of a frame": (functools.partial(frames, size=(SIDE, SIDE)), [clip], [[0]]),
        "bands of a .nic file": (codec.decode, claiming_nic(nic, 1000, 1000, 600)),
        "bands of a TIFF": (tiffs, [tiff(height=1000, width=1000, samples=600)]),
        "frames of a clip": (frames, [clip], [[0] * 10_001]),
        "batch of .nic files": (codec.decode_batch, [claiming_nic(nic, 1000, 1000, 1)] * 4097),
        "batch of TIFFs": (tiffs, [tiff(height=1000, width=1000)] * 4097),
        "batch of clips": (frames, [clip] * 4097, [[0]] * 4097),
    }
    return {name: functools.partial(*call) for name, call in calls.items()}


def refusal(call):
    try:
        call()
    except InputError as error:
        return str(error)
    raise AssertionError("The call was not refused.")


if __name__ == "__main__":
    calls = oversized_calls("cpu")
    cap = psutil.Process().memory_info().data + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    print(json.dumps({name: refusal(call) for name, call in calls.items()}))
