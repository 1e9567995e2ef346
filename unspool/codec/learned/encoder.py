"""From an image to a `.nic` file, on either device."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from unspool.codec.format.bitstream import LATENT_PIXELS, Header
from unspool.codec.format.header import TUNES
from unspool.codec.learned.analysis.planes import band_groups, value_ranges
from unspool.codec.learned.backend import ANALYSIS_WINDOW, HYPER_WINDOW, Backend, Setting, check_finite
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.planning.plan import Tiles, as_table
from unspool.codec.learned.refinement.refiner import Plane, Refiner
from unspool.codec.learned.refinement.synthesis import SynthesisWithGradient, UnknownGraphError
from unspool.common.devices import Array

TILE = HYPER_WINDOW * LATENT_PIXELS
# Images this large are mostly read by region, whose time is that of one tile. Smaller tiles cost a few percent.
HUGE_PIXELS, HUGE_TILE = 2**25, 192


class Encoder:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self._checkpoint, self._backend, self._xp = checkpoint, backend, backend.xp
        self._refiner = functools.lru_cache(maxsize=2)(self._make_refiner)

    def encode(
        self, images: Sequence[Array], quality: float, tune: str, effort: int
    ) -> list[tuple[Header, list[bytes]]]:
        """Coding a tile is slow but takes only one warp, so the tiles of several images are coded together."""
        setting = Setting(self._checkpoint.step(quality, tune), TUNES.index(tune))
        headers: list[Header] = []
        files: list[list[bytes]] = [[] for _ in images]
        planes = self._planes(images, float(quality), setting, headers)
        if effort > 1 and (refiner := self._refiner(setting)):
            for owner, plane in planes:
                files[owner] += refiner.encode(plane, effort)
        else:
            for owner, tile in self._encode_planes(planes, setting, headers):
                files[owner].append(tile)
        return [(header._replace(tune=tune), tiles) for header, tiles in zip(headers, files, strict=True)]

    def _make_refiner(self, setting: Setting) -> Refiner | None:
        if TUNES[setting.tune] != "psnr":
            reason = f'with tune="{TUNES[setting.tune]}", which refining for squared error would undo'
        else:
            try:
                synthesis = SynthesisWithGradient(self._xp, self._checkpoint.synthesis_path)
                return Refiner(self._checkpoint, self._backend, synthesis, setting)
            except UnknownGraphError as error:
                reason = f"with {self._checkpoint.folder}, because refining cannot follow its synthesis graph's {error}"
        warnings.warn(f"effort has no effect {reason}. The files are those of effort 1.", stacklevel=1)
        return None

    def _planes(
        self, images: Sequence[Array], quality: float, setting: Setting, headers: list[Header]
    ) -> Iterator[tuple[int, Plane]]:
        """Yield each plane with its image's number, and add each image's header to `headers`."""
        for number, given in enumerate(self._backend.on_device(images)):
            shape, dtype, image = given.shape, given.dtype, given.reshape(*given.shape[:2], -1)
            groups, ranges = band_groups(image.shape[2]), value_ranges(image)
            tile, lanes = _tile_and_lanes(*shape[:2], tiles_choose=bool(self._checkpoint.entropy.context))
            bands = bytes(map(len, groups)), tuple(ranges.ravel().tolist())
            headers.append(Header(shape, dtype, quality, self._checkpoint.identity, setting.step, tile, lanes, *bands))
            side = tile // LATENT_PIXELS
            for group in groups:
                latents = self._analyse(image, group, ranges, setting)
                cells, own = self._backend.hyper_analyse(latents, side, setting), slice(group.start, group.stop)
                yield number, Plane(image[..., own], ranges[own], latents, cells, side, lanes)

    def _analyse(self, image: Array, bands: range, ranges: np.ndarray, setting: Setting) -> Array:
        rows, columns = (-(-side // LATENT_PIXELS) for side in image.shape[:2])
        latents = self._xp.empty((rows, columns, self._checkpoint.latent_channels), np.float16)
        setting = setting._replace(step=setting.step - self._checkpoint.analysis_leads[setting.tune])
        for down, kept_rows in _windows(rows, self._checkpoint.analysis_halo):
            for across, kept_columns in _windows(columns, self._checkpoint.analysis_halo):
                found = self._backend.analyse(image, (_in_pixels(down), _in_pixels(across)), bands, ranges, setting)
                latents[down, across][kept_rows, kept_columns] = found[kept_rows, kept_columns]
        return latents

    def _encode_planes(
        self, planes: Iterator[tuple[int, Plane]], setting: Setting, headers: list[Header]
    ) -> Iterator[tuple[int, bytes]]:
        pending = (
            (owner, plane.latents[top : top + plane.tile, left : left + plane.tile], plane.cells[top, left])
            for owner, plane in planes
            for top, left in sorted(plane.cells)
        )
        # Smaller tiles go in larger groups, because each group waits for the device.
        for side, alike in itertools.groupby(pending, lambda tile: headers[tile[0]].tile):
            while group := list(itertools.islice(alike, self._backend.tiles_at_once * (TILE // side))):
                owners, parts, cells = zip(*group, strict=True)
                coded = self._encode_tiles(parts, cells, [headers[owner].lanes for owner in owners], setting)
                yield from zip(owners, coded, strict=True)

    def _encode_tiles(
        self, parts: Sequence[Array], cells: Sequence[Array], lanes: Sequence[int], setting: Setting
    ) -> list[bytes]:
        backend = self._backend
        shapes = [(*part.shape[:2], *setting, count) for part, count in zip(parts, lanes, strict=True)]
        tiles = Tiles(as_table(shapes), np.zeros(len(parts), np.int64))
        latents, hyper = backend.join(tiles, parts, cells)
        prediction = backend.predict(tiles, hyper)
        quantized = backend.quantize(tiles, latents, prediction)
        coded = backend.encode_tiles(tiles, hyper, quantized, prediction)
        check_finite(quantized, self._checkpoint)
        return coded


def _tile_and_lanes(height: int, width: int, *, tiles_choose: bool) -> tuple[int, int]:
    """Each lane costs four bytes, so a small image gets only as many as make it decode as fast as a whole tile.

    Where tiles choose their own lanes, these are the fewest that they may.
    """
    if height * width >= HUGE_PIXELS:
        return HUGE_TILE, 32
    share = 0 if tiles_choose else min(height, TILE) * min(width, TILE) / TILE**2
    return TILE, next(lanes for lanes in (1, 2, 4, 8, 16, 32) if lanes >= 32 * share)


def _windows(latents: int, halo: int) -> Iterator[tuple[slice, slice]]:
    """Overlapping windows along one axis, and the part of each that its edges do not affect."""
    done = 0
    while done < latents:
        start = max(0, done - halo)
        stop = min(latents, start + ANALYSIS_WINDOW)
        end = stop if stop == latents else stop - halo
        yield slice(start, stop), slice(done - start, end - start)
        done = end


def _in_pixels(latents: slice) -> slice:
    return slice(latents.start * LATENT_PIXELS, latents.stop * LATENT_PIXELS)
