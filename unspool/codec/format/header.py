"""What every version's parser returns, and the checks and messages that they share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import imagecodecs
import numpy as np

from unspool.common.band_meaning import BandMeaning
from unspool.common.errors import InputError
from unspool.common.sources import FileSlices

MAGIC = b"\x89NIC"
STEP_OCTAVE = 256  # The header holds log2 of the quantizer step in these units.
MAX_TILE = 2048
TUNES = ("psnr", "vision")  # A tuning's place here is its code in files.
REMEDY = "Fetch or encode it again."
SEALED = 0x2144DF1C  # the CRC-32 of any bytes that end in their own CRC-32

FileBytes: TypeAlias = memoryview | FileSlices
crc32: Callable[..., int] = imagecodecs.deflate_crc32  # zlib's CRC-32, several times as fast


class Header(NamedTuple):
    """What a `.nic` file says about itself. Fields of the other method keep their defaults."""

    shape: tuple[int, ...]  # H,W or H,W,C, or P,H,W,C for a stack of pages
    dtype: np.dtype
    quality: float = 0
    identity: str = ""  # of the weights that decode it
    step: int = 0
    tile: int = 0  # in pixels
    lanes: int = 0
    groups: bytes = b""  # how many bands each plane holds: 1 or 3
    ranges: tuple[int, ...] = ()  # low and high for each band in turn
    version: int = 2
    tune: str = "psnr"
    max_error: int | None = None  # None for the learned method
    meaning: BandMeaning = BandMeaning("data")
    nodata: int | None = None

    @property
    def method(self) -> Literal["learned", "exact"]:
        return "learned" if self.max_error is None else "exact"

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 4

    @property
    def pages(self) -> int:
        return self.shape[0] if len(self.shape) == 4 else 1

    @property
    def height(self) -> int:
        return self.shape[len(self.shape) == 4]

    @property
    def width(self) -> int:
        return self.shape[1 + (len(self.shape) == 4)]

    @property
    def bands(self) -> int:
        return self.shape[-1] if len(self.shape) > 2 else 1

    @property
    def plane_tiles(self) -> int:
        """The tiles that cover one plane or page."""
        return -(-self.height // self.tile) * -(-self.width // self.tile)


class Bitstream(NamedTuple):
    """A file whose header and index have been checked. Its tiles are checked as they are read."""

    name: str
    header: Header
    data: FileBytes
    offsets: Sequence[int]  # where each tile starts, and where the last one ends
    checksums: Sequence[int]
    chunks: Mapping[bytes, memoryview]

    def tile(self, number: int) -> memoryview:
        coded = self.data[self.offsets[number] : self.offsets[number + 1]]
        if crc32(coded) != self.checksums[number]:
            raise bad_checksum(self.name, number)
        return coded

    def check_tiles(self) -> None:
        for number in range(len(self.checksums)):
            self.tile(number)


def long_index(head: memoryview, start: int, tiles: int, length_bytes: int) -> tuple[int, memoryview, memoryview]:
    """The shortest tile's length, and the tiles' offsets and checksums, where there are enough for NumPy to pay off."""
    entries = np.frombuffer(head, [("length", f"<u{length_bytes}"), ("checksum", "<u4")], tiles, start)
    offsets = np.concatenate([[len(head)], entries["length"]]).astype(np.int64).cumsum()
    return int(entries["length"].min()), offsets.data, entries["checksum"].astype(np.int64).data


def check_learned(header: Header) -> None:
    """Raise ValueError, naming what was found, unless the learned method's fields are in range."""
    lanes, tile, step = header.lanes, header.tile, header.step
    if lanes not in (1, 2, 4, 8, 16, 32) or tile % 64 or not 0 < tile <= MAX_TILE or abs(step) > 8 * STEP_OCTAVE:
        raise ValueError(f"{lanes} lanes, tile size {tile} and step {step}")
    if header.groups.strip(b"\1\3") or sum(header.groups) != header.bands:
        raise ValueError(f"band groups that do not make {header.bands} bands")
    for low, high in zip(header.ranges[::2], header.ranges[1::2], strict=True):
        if not low <= high < 256**header.dtype.itemsize:
            raise ValueError(f"the value range {low} to {high}")


def bad_checksum(name: str, tile: int) -> InputError:
    return InputError(f"{name} is damaged: tile {tile} fails its checksum. {REMEDY}")


def bad_header_checksum(name: str) -> InputError:
    return InputError(f"{name} is damaged: its header fails its checksum. {REMEDY}")


def wrong_length(name: str, size: int, length: int) -> InputError:
    fault = "is truncated" if size < length else "has trailing bytes"
    return InputError(f"{name} {fault}: it has {size:,} bytes and should have {length:,}. {REMEDY}")


def no_header(name: str, size: int) -> InputError:
    return InputError(f"{name} is truncated or damaged: its {size:,} bytes do not hold its header. {REMEDY}")


def invalid(name: str, found: object) -> InputError:
    return InputError(f"{name} has an invalid header, with {found}. {REMEDY}")
