"""The rules that turn stored samples into the picture a viewer shows."""

import numpy as np
from tifffile import PHOTOMETRIC

from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.common.sources import Region
from unspool.tiff.layout import Layout

# For each orientation: whether to swap the picture's axes, then to reverse its rows and columns, to get what is stored.
_UNDO_ORIENTATION = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def as_stored(picture: Array, orientation: int) -> Array:
    """A view of an upright picture, whose last axes are H,W, in the order in which it is stored."""
    swap, reverse_rows, reverse_columns = _UNDO_ORIENTATION[orientation]
    picture = picture.swapaxes(-1, -2) if swap else picture
    return picture[..., :: -1 if reverse_rows else 1, :: -1 if reverse_columns else 1]


def as_shown(stored: Array, orientation: int) -> Array:
    """The opposite of `as_stored`."""
    return as_stored(stored, {6: 8, 8: 6}.get(orientation, orientation))


def stored_window(region: Region, orientation: int, stored_height: int, stored_width: int) -> Region:
    """Where a region of the upright picture lies in the stored image."""
    swap, reverse_rows, reverse_columns = _UNDO_ORIENTATION[orientation]
    top, left, height, width = region
    if swap:
        top, left, height, width = left, top, width, height
    top = stored_height - top - height if reverse_rows else top
    left = stored_width - left - width if reverse_columns else left
    return top, left, height, width


def needs_colouring(layout: Layout) -> bool:
    return layout.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR)


def check_viewable(layout: Layout) -> None:
    if layout.stored_dtype.kind == "c":
        kind = "complex samples"
    elif needs_colouring(layout) and len(layout.planes) > 1:
        kind = "palette or YCbCr colour in separate planes"
    elif layout.photometric == PHOTOMETRIC.YCBCR and layout.stored_dtype.kind != "u":
        kind = "signed or floating-point YCbCr"
    else:
        return
    raise InputError(f'{layout.name} holds {kind}, which cannot be shown as a picture. Read it with dtype="stored".')


def coloured(layout: Layout, samples: np.ndarray) -> np.ndarray:
    """Turn H,W,C palette indices or YCbCr into RGB. Any further bands follow."""
    if layout.palette is not None:
        colours = layout.palette.take(samples[..., 0], axis=0)
        if samples.shape[2] == 1:
            return colours
        return np.dstack([colours, np.rint(samples[..., 1:] * (65535 / (2**layout.bits - 1))).astype(np.uint16)])
    top, middle = 2**layout.bits - 1, 2 ** (layout.bits - 1)
    kr, kg, kb = _rationals(layout, 529, [0.299, 0.587, 0.114])
    black, white = _rationals(layout, 532, [0, top, middle, top, middle, top]).reshape(3, 2).T
    ranges = np.array([top, middle - 1, middle - 1], np.float32)
    luma, cb, cr = np.moveaxis((samples[..., :3] - black) * (ranges / np.maximum(white - black, 1)), 2, 0)
    red, blue = luma + cr * (2 - 2 * kr), luma + cb * (2 - 2 * kb)
    colours = np.dstack([red, (luma - kr * red - kb * blue) / kg, blue])
    return np.dstack([np.rint(colours).clip(0, top).astype(samples.dtype), samples[..., 3:]])


def _rationals(layout: Layout, code: int, default: list[float]) -> np.ndarray:
    pairs = np.ravel(layout.directory.tags.valueof(code, ()))
    if len(pairs) == 2 * len(default) and pairs[1::2].all():
        return (pairs[::2] / pairs[1::2]).astype(np.float32)
    return np.array(pairs if len(pairs) == len(default) else default, np.float32)


def coefficients(
    layout: Layout, white_level: float | None = None, mean: np.ndarray | float = 0.0, std: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return float32 [5, C, 1, 1], the terms of ((origin + sign * sample) / white - mean) / std for each band."""
    kind = layout.stored_dtype.kind
    if kind == "f":
        white, mirror = 1.0, 1.0
    elif kind == "i":
        white, mirror = 2.0 ** (layout.bits - 1), -1.0
    else:
        # A colour map has its own white.
        white = mirror = (white_level or 2.0**layout.bits - 1) if layout.palette is None else 65535.0
    inverted = np.zeros(layout.shape[2], bool)
    if layout.photometric == PHOTOMETRIC.MINISWHITE:
        samples = layout.directory.samplesperpixel
        inverted = np.arange(len(inverted)) % samples < max(1, samples - len(layout.directory.extrasamples))
    terms = np.broadcast_arrays(inverted * mirror, np.where(inverted, -1, 1), white, mean, std)
    return np.array(terms, np.float32)[..., None, None]
