"""The `bands` argument of `read_images`: which of an image's bands, or which blend of them, a model gets."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from unspool.common.band_meaning import BandMeaning
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.images.colours import needs_blending, shown_bands

Bands: TypeAlias = Literal["rgb", "gray", "all"] | Sequence[int] | None


class BandChoice(NamedTuple):
    blend: Literal["colours", "luma"] | None  # what the image is turned into first
    indices: tuple[int, ...]


def check_bands(bands: Any) -> Bands:
    if bands is None or (isinstance(bands, str) and bands.lower() in ("rgb", "gray", "all")):
        return cast(Bands, bands and bands.lower())
    try:
        indices = tuple(map(operator.index, () if isinstance(bands, str | bytes) else bands))
    except TypeError:
        indices = ()
    if not indices or min(indices) < 0:
        raise InputError(
            f'bands is {bands!r}; give "rgb", "gray", "all", or a list of indices from 0 such as [2, 1, 0].'
        )
    check_limit("bands", len(indices), "The result")
    return indices


def choose_bands(bands: Bands, meaning: BandMeaning, count: int, name: str) -> BandChoice:
    """For an image of `count` bands."""
    shown = shown_bands(meaning, count)
    blend: Literal["colours"] | None = "colours" if needs_blending(meaning) else None
    if bands == "rgb":
        return BandChoice(blend, (0, 1, 2) if shown == 3 else (0, 0, 0))
    if bands == "gray":
        return BandChoice("luma" if shown == 3 else blend, (0,))
    holds_only_colours = meaning.colour != "data" and count == meaning.colour_bands + (meaning.alpha is not None)
    if bands is None and holds_only_colours:
        return BandChoice(blend, tuple(range(shown)))
    if bands is None or isinstance(bands, str):
        return BandChoice(None, tuple(range(count)))
    if count == 1 and max(bands) < 3:
        return BandChoice(None, (0,) * len(bands))  # Gray is red, green and blue alike.
    if max(bands) >= count:
        raise InputError(f"{name} has {count} bands, numbered from 0, so it has no band {max(bands)}.")
    return BandChoice(None, tuple(bands))
