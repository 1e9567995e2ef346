"""From an image to the exact method's header and tiles, on either device."""

import itertools
from types import ModuleType
from typing import Protocol

import numpy as np

from unspool.codec.exact.cpu import CpuCoder
from unspool.codec.exact.fitting import fit_band, patch_places
from unspool.codec.exact.levels import choose_levels
from unspool.codec.exact.model import BandModel, pack_model, unpack_model
from unspool.codec.exact.plan import ExactPlan
from unspool.codec.exact.tables import choose_tables
from unspool.codec.format.header import Header
from unspool.codec.format.version2 import EXACT_TILES
from unspool.common.devices import Array, to_host

HUGE_PIXELS = 2**23
_FEWEST_PIXELS = 64  # A model would be larger than fewer.


class Coder(Protocol):
    """What the exact method needs from a device. `samples` are a page's H,W,C, viewed as unsigned."""

    xp: ModuleType
    fewest_samples: int  # in a page that it encodes. The CPU does smaller ones sooner, and gives the same bytes.

    def upload(self, page: Array) -> Array:
        """The page as a contiguous array on the device."""

    def count_values(self, samples: Array) -> np.ndarray:
        """[bands, values of the sample type]"""

    def count_tokens(self, samples: Array, side: int, rank_of: Array, model: np.ndarray) -> np.ndarray:
        """[bands, CONTEXTS, TOKENS] for the page in tiles of `side`. `rank_of` is indexed by band and sample."""

    def encode_tiles(self, samples: Array, side: int, rank_of: Array, model: np.ndarray) -> list[memoryview | None]:
        """None for a tile whose stream would be no shorter than its samples."""

    def decode(self, plan: ExactPlan) -> list[Array]: ...


def encode_exactly(
    coder: Coder, image: Array, max_error: int, nodata: int | None
) -> tuple[Header, list[bytes | memoryview]]:
    dtype = image.dtype.newbyteorder("=")
    header = Header(tuple(image.shape), dtype, max_error=max_error)
    header = header._replace(tile=_tile_side(header.height, header.width, header.bands))
    if header.height * header.width * header.bands < coder.fewest_samples:
        coder, image = CpuCoder(), to_host(image)
    tiles = []
    for page in image if header.is_stack else [image]:
        samples = coder.upload(page.astype(dtype, copy=False))
        samples = samples.reshape(header.height, header.width, header.bands).view(f"u{dtype.itemsize}")
        tiles += _encode_page(coder, samples, dtype, header.tile, max_error, nodata)
    return header, tiles


def _tile_side(height: int, width: int, bands: int) -> int:
    """A tile costs about 100 bytes and its edges, and takes one warp or core for as long as it has samples."""
    longest = max(height, width)
    if height * width >= HUGE_PIXELS:
        most = 192 if bands == 1 else 128
    else:
        most = 320 if bands == 1 else 256 if bands <= 4 else 128
    return max(-(-longest // -(-longest // most)), EXACT_TILES.start)


def _encode_page(
    coder: Coder, samples: Array, dtype: np.dtype, side: int, max_error: int, nodata: int | None
) -> list[bytes | memoryview]:
    """The model and the tiles. Whatever coding would not shrink is stored as it is."""
    height, width, bands = samples.shape
    corners = list(itertools.product(range(0, height, side), range(0, width, side)))

    def plain(top: int, left: int) -> bytes:
        return to_host(coder.xp.ascontiguousarray(samples[top : top + side, left : left + side])).tobytes()

    if height * width >= _FEWEST_PIXELS:
        models, rank_of = _fit_page(coder, samples, dtype, max_error, nodata)
        counts = coder.count_tokens(samples, side, rank_of, unpack_model(pack_model(models), bands, dtype))
        tables = map(choose_tables, counts)
        stored = pack_model([BandModel(*model[:3], *own) for model, own in zip(models, tables, strict=True)])
        streams = coder.encode_tiles(samples, side, rank_of, unpack_model(stored, bands, dtype))
        parts: list[bytes | memoryview] = [
            stored,
            *(stream or plain(*corner) for stream, corner in zip(streams, corners, strict=True)),
        ]
        if sum(map(len, parts)) < samples.nbytes:
            return parts
    return [b"", *itertools.starmap(plain, corners)]


def _fit_page(
    coder: Coder, samples: Array, dtype: np.dtype, max_error: int, nodata: int | None
) -> tuple[list[BandModel], Array]:
    """Each band's model, still without tables, and the rank of each of its samples."""
    height, width, bands = samples.shape
    xp, (rows, columns) = coder.xp, patch_places(height, width)
    patches = to_host(samples[xp.asarray(rows), xp.asarray(columns)])
    rank_of = np.zeros((bands, 256**dtype.itemsize), np.uint16)
    models, carried = [], np.zeros((2, patches[:, 2:, 2:-2, 0].size), np.float32)
    for band, counts in enumerate(coder.count_values(samples)):
        values = np.sort(np.flatnonzero(counts).astype(dtype)).astype(np.int64)  # A negative one indexes from the end.
        levels, rank_of[band, values] = choose_levels(values, counts[values], max_error, nodata)
        settings, weights, carried = fit_band(rank_of[band][patches[..., band]], carried, height * width)
        models.append(BandModel(levels, settings, weights))
    return models, xp.asarray(rank_of)
