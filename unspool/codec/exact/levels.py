"""The values that a band decodes to. A sample is coded as the rank of its level, so unused values cost nothing."""

import numpy as np

from unspool.common.blas import matmul

_BITS_A_LISTED_LEVEL = 12  # what listing one must save, since uneven gaps also make ranks harder to predict
_OFFSETS_TRIED = 32


def choose_levels(
    values: np.ndarray, counts: np.ndarray, max_error: int, nodata: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """From the ascending values that occur and their counts: the levels, and the rank of each value.

    No level stands for values on both sides of `nodata`, and each lies among its side's values, so none becomes it.
    """
    sides = [np.ones(len(values), bool)] if nodata is None else [values < nodata, values == nodata, values > nodata]
    levels, ranks = np.empty(0, np.int64), np.empty(len(values), np.int64)
    for side in filter(np.any, sides):
        own_levels, own_ranks = _levels_of_run(values[side], counts[side], max_error)
        ranks[side], levels = own_ranks + len(levels), np.append(levels, own_levels)
    return levels, ranks


def _levels_of_run(values: np.ndarray, counts: np.ndarray, max_error: int) -> tuple[np.ndarray, np.ndarray]:
    # Samples from a 12-bit sensor are often stored as multiples of 16.
    spacing = int(np.gcd.reduce(np.diff(values), initial=0)) or 1
    places, merged = (values - values[0]) // spacing, 2 * max_error // spacing + 1
    offset = _best_offset(places, counts, merged)
    bins = (places + offset) // merged
    middles = values[0] + (np.arange(bins[-1] + 1) * merged - offset) * spacing + (merged - 1) * spacing // 2
    levels, filled = middles.clip(values[0], values[-1]), np.bincount(bins, counts)
    used = np.flatnonzero(filled)
    # Leaving out the unused levels saves each sample the bits of the gap beside it.
    if len(used) > 1 and matmul(filled[used], np.log2(np.gradient(used))) > _BITS_A_LISTED_LEVEL * len(used) / 4:
        return levels[used], np.searchsorted(used, bins)
    return levels, bins


def _best_offset(places: np.ndarray, counts: np.ndarray, merged: int) -> int:
    """A background that lies inside one bin costs far less than one that flickers between two."""

    def certainty(offset: int) -> float:
        filled = np.bincount((places + offset) // merged, counts)
        return float(matmul(filled, np.log(np.maximum(filled, 1))))

    return max(range(0, merged, -(-merged // _OFFSETS_TRIED)), key=certainty) if merged > 1 else 0
