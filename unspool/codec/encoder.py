"""From an image to a `.nic` file, on either device."""

from collections.abc import Iterator

import numpy as np

from unspool.codec import bitstream
from unspool.codec.backend import ANALYSIS_WINDOW, HYPER_WINDOW, Backend
from unspool.codec.bands import band_groups, unit_plane, value_ranges
from unspool.codec.bitstream import CELL_LATENTS, LATENT_PIXELS, STEP_OCTAVE, Header
from unspool.codec.checkpoint import Checkpoint, check_size
from unspool.codec.layout import Tiles
from unspool.devices import Array
from unspool.errors import InputError

TILE = HYPER_WINDOW * LATENT_PIXELS
# Images this large are mostly read by region, whose time is that of one tile. Smaller tiles cost a few percent.
HUGE_PIXELS, HUGE_TILE = 2**25, 256
TILES_AT_ONCE = 64


class Encoder:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self._checkpoint, self._backend, self._xp = checkpoint, backend, backend.xp
        self._rounding = self._xp.asarray(checkpoint.rounding)

    def encode(self, image: Array, quality: float) -> bytes:
        step = self._checkpoint.step(quality)
        check_image(image)
        shape, dtype = image.shape, image.dtype.newbyteorder("=")
        image = self._xp.asarray(image.astype(dtype, copy=False)).reshape(*shape[:2], -1)
        groups, ranges = band_groups(image.shape[2]), value_ranges(image)
        tile, lanes = _tile_and_lanes(*shape[:2])
        coded = []
        for bands in groups:
            latents = self._analyse(image, bands, ranges, step / STEP_OCTAVE)
            side = tile // LATENT_PIXELS
            parts = [
                latents[top : top + side, left : left + side]
                for top in range(0, latents.shape[0], side)
                for left in range(0, latents.shape[1], side)
            ]
            for start in range(0, len(parts), TILES_AT_ONCE):
                coded += self._encode_tiles(parts[start : start + TILES_AT_ONCE], step, lanes)
        grouping, bounds = bytes(map(len, groups)), tuple(ranges.ravel().tolist())
        header = Header(shape, dtype, float(quality), self._checkpoint.identity, step, tile, lanes, grouping, bounds)
        return bitstream.write(header, coded)

    def _analyse(self, image: Array, bands: range, ranges: np.ndarray, log_step: float) -> Array:
        rows, columns = (-(-side // LATENT_PIXELS) for side in image.shape[:2])
        latents = self._xp.empty((rows, columns, self._checkpoint.latent_channels), np.float16)
        for down, kept_rows in _windows(rows, self._checkpoint.analysis_halo):
            for across, kept_columns in _windows(columns, self._checkpoint.analysis_halo):
                window = image[_in_pixels(down), _in_pixels(across)]
                plane = unit_plane(self._padded(window, LATENT_PIXELS), bands, ranges)
                squares = plane.reshape(plane.shape[0] // 8, 8, -1, 24).transpose(0, 2, 1, 3)
                blocks = squares.astype(np.float16, order="C").reshape(*squares.shape[:2], -1)
                found = self._backend.analyse(blocks, log_step)
                latents[down, across][kept_rows, kept_columns] = found[kept_rows, kept_columns]
        return latents

    def _padded(self, array: Array, multiple: int) -> Array:
        missing = [(0, -side % multiple) for side in array.shape[:2]]
        return self._xp.pad(array, [*missing, (0, 0)], "edge") if any(after for _, after in missing) else array

    def _encode_tiles(self, parts: list[Array], step: int, lanes: int) -> list[bytes]:
        xp, log_step = self._xp, step / STEP_OCTAVE
        tiles, cells = Tiles(), []
        for part in parts:
            tiles.add(0, part.shape[0], part.shape[1], step, lanes)
            found = self._backend.hyper_analyse(self._padded(part, CELL_LATENTS), log_step)
            cells.append(found.reshape(-1, found.shape[2]))
        hyper = xp.rint(xp.concatenate(cells)).clip(-127, 127).astype(np.int8)
        tables, means = self._backend.predict(tiles, hyper)

        latents = xp.concatenate([part.reshape(-1, part.shape[2]) for part in parts])
        residual = (latents.astype(np.float32) - means) / xp.asarray(self._checkpoint.entropy.steps(log_step))
        distance = xp.abs(residual)
        whole = distance.astype(np.int32)
        # Rounding leans towards the cheaper symbol.
        threshold = self._rounding[tables, whole.clip(0, self._rounding.shape[1] - 1)]
        magnitude = xp.minimum(xp.floor(distance + (1 - threshold)), 32767)
        symbols = xp.copysign(magnitude, residual).astype(np.int16)
        finite = xp.isfinite(distance.max())
        coded = self._backend.encode_tiles(tiles, hyper, symbols, tables)
        if not finite:
            raise InputError(f"The networks in {self._checkpoint.folder} overflow on this image. Train them further.")
        return coded


def check_image(image: Array) -> None:
    if not hasattr(image, "dtype") or not isinstance(image.dtype, np.dtype):
        raise InputError(f"The image is a {type(image).__name__}; give a NumPy or CuPy array.")
    if image.dtype.kind != "u" or image.dtype.itemsize > 2:
        kind = {"i": "signed ", "f": "floating-point "}.get(image.dtype.kind, "")
        raise InputError(
            f"The image has {kind}{image.dtype.name} samples, which .nic cannot hold. Use uint8 or uint16."
        )
    if image.ndim not in (2, 3) or not image.size:
        raise InputError(f"The image has shape {image.shape}; give height x width or height x width x bands.")
    check_size(image.shape[0], image.shape[1], image.shape[2] if image.ndim == 3 else 1, "The image")


def _tile_and_lanes(height: int, width: int) -> tuple[int, int]:
    """Each lane costs four bytes, so a small image gets only as many as make it decode as fast as a whole tile."""
    if height * width >= HUGE_PIXELS:
        return HUGE_TILE, 32
    share = min(height, TILE) * min(width, TILE) / TILE**2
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
