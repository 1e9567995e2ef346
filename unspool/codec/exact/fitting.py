"""Fitting a band's weights to patches of it. This is floating point, since a decoder only sees the rounded result.

Both fits are least squares reweighted towards the least absolute error relative to the local noise, which is close to
the fewest bits. The features are those of wavefront.py, in the same units.
"""

import numpy as np

from unspool.codec.exact.layout import CLASSES, FINE_GRADES, WEIGHTS
from unspool.common.jit import jit

# Rows and columns away: W, N, NW, NE, WW, NN, NWW, NEE, NNW, NNE, NNWW and NNEE.
NEIGHBOURS: tuple[tuple[int, int], ...] = ((0, -1), (-1, 0), (-1, -1), (-1, 1), (0, -2), (-2, 0), (-1, -2), (-1, 2))
NEIGHBOURS += ((-2, -1), (-2, 1), (-2, -2), (-2, 2))
PATCH_SIDE, MOST_PATCHES = 24, 64
_ACTIVITY_QUANTILES = (0.5, 0.85)
_STEPPED_SHARE = 0.2  # of samples that the median must hit exactly, for it to be worth trying
_AT_ONCE = 256
_BITS_A_CLASS = 200  # what storing its own weights costs
# A tile's first row has only WW beside W, and its second has nothing two rows up.
_FIRST_ROW = np.isin(np.arange(WEIGHTS - 1), (3, 13, 14))
_SECOND_ROW = np.isin(np.arange(WEIGHTS - 1), (4, 7, 8, 9, 10), invert=True)


def patch_places(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns that index an image to [patches, rows, columns], with two more above and on each side."""
    rows, columns = min(height, PATCH_SIDE), min(width, PATCH_SIDE)
    down, across = -(-height // rows), -(-width // columns)
    count = min(down * across, MOST_PATCHES * PATCH_SIDE**2 // (rows * columns))
    # One at random from each run of patches, which covers the image without falling in step with a pattern in it.
    chosen = ((np.arange(count) + np.random.default_rng(0).random(count)) * (down * across / count)).astype(int)
    tops, lefts = (
        np.minimum(chosen // across * rows, height - rows),
        np.minimum(chosen % across * columns, width - columns),
    )
    return (
        (tops[:, None] + np.arange(-2, rows)).clip(0, height - 1)[:, :, None],
        (lefts[:, None] + np.arange(-2, columns + 2)).clip(0, width - 1)[:, None, :],
    )


def fit_band(patches: np.ndarray, carried: np.ndarray, pixels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A BandModel's settings and weights, and the next band's `carried`: the last two bands' residuals."""
    patches = patches.astype(np.float32)
    around = [_shifted(patches, *offset).ravel() for offset in NEIGHBOURS]
    west, north, north_west, north_east, west2, north2 = around[:6]
    ranks = _shifted(patches, 0, 0)
    across = abs(west - west2) + abs(north - north_west) + abs(north - north_east)
    down = abs(west - north_west) + abs(north - north2) + abs(north_east - around[9])
    activity = across + down
    limits = (
        np.quantile(activity[activity > 0], _ACTIVITY_QUANTILES).astype(int) if activity.any() else np.zeros(2, int)
    )
    classes = 3 * np.searchsorted(limits, activity) + (across > 2 * down) + 2 * (down > 2 * across)

    nearest = np.array(around[:4])
    features = np.array([*around[1:], nearest.min(0), nearest.max(0), *carried, np.ones_like(west), ranks.ravel()])
    features[:13] -= west
    features[-1] -= west
    weights, residuals = _fit_classes(features, activity, classes.astype(np.uint8), pixels / ranks.size)
    varied = (activity > 0) | (carried[0] != 0)

    def fit_scale(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        others = [activity, ranks.ravel() - residuals, abs(carried[0])]
        return _fit_scale(64 * abs(residuals).reshape(ranks.shape), others, varied)

    scale_weights, octaves = fit_scale(residuals)
    # Depth maps, labels and enlarged images are flat between steps, which a weighted sum would smear.
    steps = ranks.ravel() - np.clip(west + north - north_west, np.minimum(west, north), np.maximum(west, north))
    is_stepped = False
    if np.count_nonzero(varied & (steps == 0)) > _STEPPED_SHARE * np.count_nonzero(varied):
        own_weights, own_octaves = fit_scale(steps)
        pattern = (west == north_west) + 2 * (north == north_west) + 4 * (north == north_east)
        flipped = np.where(nearest.sum(0) < 4 * (ranks.ravel() - steps), -steps, steps)
        fraction = np.rint(residuals) - residuals
        rounded = np.rint(np.where(fraction < 0, -residuals, residuals))
        by_weights = 8 * octaves + (abs(fraction) * 7.9).astype(int) * (octaves < FINE_GRADES // 4)
        if _bits(flipped, (1 + 8 * own_octaves + pattern) * varied) < _bits(rounded, (1 + by_weights) * varied):
            is_stepped, residuals, scale_weights, weights = True, steps, own_weights, np.zeros_like(weights)
    seeds = int(np.median(ranks)), min(int(64 * abs(residuals).mean()), 2**22 - 1)
    settings = np.array([*seeds, *limits, is_stepped, *scale_weights])
    return settings, weights, np.array([np.floor(4 * residuals).clip(-32767, 32767), carried[0]])


def _bits(residuals: np.ndarray, contexts: np.ndarray) -> float:
    """About what whole residuals cost in these contexts, with their tables."""
    sizes = abs(residuals).astype(np.int64)
    plain = np.maximum(np.frexp(sizes)[1] - 3, 0)
    counts = np.bincount(contexts * 256 + 2 * (4 * plain + (sizes >> plain)) + (residuals < 0))
    totals, counts = np.bincount(contexts), counts[counts > 0]
    return float((totals * np.log2(np.maximum(totals, 1))).sum() + (3 - counts * np.log2(counts)).sum() + plain.sum())


def _shifted(patches: np.ndarray, down: int, across: int) -> np.ndarray:
    return patches[:, 2 + down : patches.shape[1] + down, 2 + across : patches.shape[2] - 2 + across]


# Full fastmath divides approximately in vectors but exactly without, and the arrays' addresses choose between the two.
@jit(fastmath={"reassoc", "contract"}, error_model="numpy")
def _normal_equations(features: np.ndarray, start: int, spread: np.ndarray) -> np.ndarray:
    """The products of the features from `start` on with each other and with the target, which is the last of them.

    This and `_weighted` are too small for BLAS, which would spend longer waking its threads.
    """
    count = len(features)
    products, scaled = np.zeros((count, count)), np.empty((count, _AT_ONCE), np.float32)
    for first in range(0, len(spread), _AT_ONCE):
        divisors = spread[first : first + _AT_ONCE]
        for row in range(count):
            source, own = features[row, start + first :], scaled[row]
            for place in range(len(divisors)):
                own[place] = source[place] / divisors[place]
            for column in range(row + 1):
                total, other = np.float32(0), scaled[column]
                for place in range(len(divisors)):
                    total += own[place] * other[place]
                products[row, column] += total
                products[column, row] = products[row, column]
    return products[:-1]


def _weighted(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("f,fs->s", weights.astype(np.float32), features[:-1])


def _solve(equations: np.ndarray, unit: int, used: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Whole weights, in which `unit` stands for one."""
    products, weights = equations[:, :-1], np.zeros(len(equations))
    products = products + np.diag(4e-6 * products.diagonal() + 1e-3)  # more than float32's rounding
    weights[used] = np.linalg.solve(products[used][:, used], equations[used, -1])
    return np.rint(weights * unit).clip(-(2**30), 2**30).astype(np.int64)


def _fit_classes(
    features: np.ndarray, activity: np.ndarray, classes: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """The weights of each class, and the residuals. Each sample stands for `share` of the page's."""
    order, ends = np.argsort(classes, kind="stable"), np.bincount(classes, minlength=CLASSES - 2).cumsum()[:-1]
    ordered, noises = features.take(order, 1), activity[order] / 6 + 0.5
    groups = list(zip(np.split(ordered, ends, 1), np.split(noises, ends), strict=True))
    weights = np.tile(_solve(_normal_equations(ordered, 0, noises), 1024), (CLASSES, 1))
    for _ in range(2):
        equations = [
            _normal_equations(ordered, start, np.sqrt(noise * (abs(_residuals(group, own)) + 0.3 * noise + 0.15)))
            for (group, noise), start, own in zip(groups, [0, *ends], weights, strict=False)
        ]
        together = np.sum(equations, 0)
        # A little of the other classes keeps a rare one from fitting its few samples.
        weights[:-2] = [_solve(own + together * (30 / len(order)), 1024) for own in equations]
    weights[-2:] = _solve(together, 1024, _FIRST_ROW), _solve(together, 1024, _SECOND_ROW)
    common, residuals = _solve(together, 1024), np.empty_like(activity)
    for kind, ((group, noise), members) in enumerate(zip(groups, np.split(order, ends), strict=True)):
        own, shared = _residuals(group, weights[kind]), _residuals(group, common)
        own_cost, shared_cost = (float((abs(each) / noise).sum()) + 1e-6 for each in (own, shared))
        if (len(members) * np.log2(shared_cost / own_cost) - WEIGHTS) * share < _BITS_A_CLASS:
            weights[kind], own = common, shared
        residuals[members] = own
    return weights, residuals


def _residuals(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return features[-1] - _weighted(features, weights / 1024)


def _fit_scale(errors: np.ndarray, others: list[np.ndarray], varied: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights that predict the size of a residual, and the octave that they predict for each.

    Flat neighbourhoods have a context of their own.
    """
    padded = np.pad(errors, [(0, 0), (2, 0), (2, 2)])
    near = [_shifted(padded, *offset) for offset in NEIGHBOURS[:8]]
    local = [near[0], near[1], near[2] + near[3], near[4] + near[6] + near[7], _running_mean(errors)]
    features = np.array([*(each.ravel() for each in local), *others, np.ones(errors.size, np.float32), errors.ravel()])
    inside = _shifted(np.pad(np.ones(errors.shape, bool), [(0, 0), (2, 0), (2, 2)]), -1, -2).copy()
    inside[:, :, -2:] = False
    chosen = np.flatnonzero(varied & inside.ravel())
    weights = np.array([32, 32, 16, 0, 160, 0, 0, 0, 0])
    if len(chosen) >= 200:
        fitted = features.take(chosen, 1)
        expected = fitted[4] + 0.2 * fitted[2] + 6
        for _ in range(3):
            weights = _solve(_normal_equations(fitted, 0, expected), 256)
            predicted = _weighted(fitted, weights / 256)
            expected = 0.3 * expected + 0.7 * np.maximum(predicted, 2 + 0.2 * fitted[4])
    return weights, np.frexp(_weighted(features, weights / 256).clip(2, 2**19))[1] - 2


@jit
def _running_mean(errors: np.ndarray) -> np.ndarray:
    count, rows, columns = errors.shape
    before, after = np.empty_like(errors), np.empty((rows, columns), np.float32)
    for patch in range(count):
        seed = errors[patch, :2].mean()
        for row in range(rows):
            for column in range(columns):
                west = after[row, column - 1] if column else after[row - 1, 0] if row else seed
                mean = (west + after[row - 1, min(column + 2, columns - 1)]) / 2 if row else west
                before[patch, row, column] = mean
                after[row, column] = mean + (errors[patch, row, column] - mean) / 8
    return before
