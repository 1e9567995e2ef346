"""Which tiles of which pages to decode, and where they go. This needs no device, and can be pickled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unspool.codec.exact.layout import BAD_CHECKSUM, ExactTile
from unspool.codec.exact.model import inflate_model, unpack_model
from unspool.codec.format.header import REMEDY, Bitstream, bad_checksum
from unspool.common.errors import InputError
from unspool.common.jit import jit
from unspool.common.sources import Region

_TILE_FIELDS = len(ExactTile._fields)


class PagePlan(NamedTuple):
    name: str
    image: int  # in the plan
    place: int  # among that image's decoded pages
    bands: int
    dtype: np.dtype
    model: bytes
    coded: np.ndarray  # the tiles' bytes, end to end. The device checks them, which spreads that work too.
    tiles: np.ndarray  # a row of ExactTile's fields for each

    def unpacked_model(self) -> np.ndarray:
        """Empty if the page has none, because all its tiles hold plain samples."""
        try:
            return unpack_model(self.model, self.bands, self.dtype) if self.model else np.empty(0, np.int32)
        except ValueError as error:
            raise self._bad_model(error) from None

    def inflated_model(self) -> bytes:
        try:
            return self.model and inflate_model(self.model, self.bands)
        except ValueError as error:
            raise self._bad_model(error) from None

    def _bad_model(self, error: ValueError) -> InputError:
        return InputError(f"{self.name} is damaged: a page's model is invalid, as {error}. {REMEDY}")

    def report(self, fault: int, tile: int) -> None:
        if fault == BAD_CHECKSUM:
            raise bad_checksum(self.name, tile)
        if fault:
            raise InputError(f"{self.name} is damaged: tile {tile} does not hold a valid stream. {REMEDY}")


class ExactPlan:
    def __init__(self, streams: Sequence[Bitstream], regions: Sequence[Region], pages: Sequence[int | None]) -> None:
        self.images: list[tuple[tuple[int, ...], np.dtype]] = []
        self.pages: list[PagePlan] = []
        for image, (stream, region, page) in enumerate(zip(streams, regions, pages, strict=True)):
            header = stream.header
            stacked = header.shape[:-3] if page is None else ()
            self.images.append(((*stacked, *region[2:], *header.shape[2:][-1:]), header.dtype))
            index = np.array(stream.offsets, np.int64), np.array(stream.checksums, np.int64)
            for place, number in enumerate(range(header.pages) if page is None else [page]):
                first, bands = number * (1 + header.plane_tiles), header.bands
                size = (
                    header.height,
                    header.width,
                    header.tile,
                    bands,
                    header.dtype.itemsize,
                    int(header.dtype.kind == "i"),
                )
                tiles, runs = _wanted_tiles(*index, first + 1, size, region)
                parts = [np.frombuffer(stream.data[start:end], np.uint8) for start, end in runs.tolist()]
                coded = parts[0] if len(parts) == 1 else np.concatenate(parts)
                model = bytes(stream.tile(first))
                self.pages.append(PagePlan(stream.name, image, place, bands, header.dtype, model, coded, tiles))


@jit
def _wanted_tiles(
    offsets: np.ndarray, checksums: np.ndarray, first: int, size: tuple[int, ...], region: Region
) -> tuple[np.ndarray, np.ndarray]:
    """The table of the region's tiles, and the runs of the file's bytes that hold them."""
    all_height, all_width, side, bands, sample_bytes, is_signed = size
    top, left, height, width = region
    rows, columns = range(top // side, -(-(top + height) // side)), range(left // side, -(-(left + width) // side))
    tiles, runs = np.zeros((len(rows) * len(columns), _TILE_FIELDS), np.int64), np.empty((len(rows), 2), np.int64)
    count = run = start = 0
    for row in rows:
        for column in columns:
            number = first + row * -(-all_width // side) + column
            length = offsets[number + 1] - offsets[number]
            tile = ExactTile(
                start, length, checksums[number], number,
                min(side, all_height - row * side), min(side, all_width - column * side),
                row * side - top, column * side - left, height, width, bands, sample_bytes, is_signed, 0, 0, 0, 0,
            )  # fmt: skip
            for field in range(_TILE_FIELDS):
                tiles[count, field] = tile[field]
            if not count or (column == columns.start and runs[run - 1, 1] != offsets[number]):
                runs[run, 0] = offsets[number]
                run += 1
            runs[run - 1, 1] = offsets[number + 1]
            count, start = count + 1, start + length
    return tiles, runs[:run]
