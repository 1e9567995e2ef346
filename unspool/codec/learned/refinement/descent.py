"""The search: a descent on bits plus weighted squared error, over symbols that may be fractions on the way.

A symbol with fraction f stands for rounding up with chance f. That costs bits in between those of the two whole
numbers, and adds curvature * f * (1 - f) / 2 to the squared error. With none of that last term the problem is smooth,
and with all of it the best symbols are whole. So its share, the firmness, grows as the search goes on, and symbols
settle in an order that lets the others make up for each one's rounding. Each step is a proximal one: the squared error
is followed by its gradient, and the bits and the firmness, which have corners at whole numbers, are solved exactly.

The hyper-latents move in the first part only, by Adam through a soft, noisy rounding that hardens (after Yang, Bamler
and Mandt, 2020). In the last steps the first pass is fixed too, so that the second meets its true tables and means.
All along, the error's weight is steered so that the error ends near a goal, and the gain comes as fewer bits.
Nothing here reads a value back from the device.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from unspool.codec.learned.entropy.model import LATENT_BOUND, SIGNED_CHANNELS
from unspool.codec.learned.refinement.distortion import Distortion
from unspool.codec.learned.refinement.layers import Pullback
from unspool.codec.learned.refinement.rate import Forecast, Prices, Rate
from unspool.codec.learned.refinement.window import Window
from unspool.common.devices import Array

FIRMNESS = (0.6, 0.75, 1.2)  # at the start, when the hyper-latents stop, and when the first pass does
MOMENTUM = 0.7
# A step is the gradient over curvature * damping. Damping grows where the gradient swings, as a few channels' does.
LEAST_DAMPING, SWING_DAMPING, SWING_MEMORY, FIRST_SWING = 2.0, 4.0, 0.9, 0.75
LEAST_CURVATURE = 1.7  # In bits a squared step, a tenth of the usual. It steadies channels that the pixels hardly feel.
CONTEXT_TRUST = 0.7  # The context network's gradient overstates what a whole symbol does.
HYPER_TEMPERATURES, HYPER_NOISE = (0.7, 0.2), 0.3
# The hyper-latents see each latent this share of the way to where the pixels want it, rounded this softly, in bits.
LOOK_AHEAD, SOFTNESS = 0.7, 1.2
SMALL_MAGNITUDE = 1.3  # Past it, where a latent falls between whole numbers is luck, which a gradient must not chase.
STEERING, MOST_EMPHASIS = 0.25, 16  # How fast, and how far either way, the error's weight follows the goal.
SIGNED = np.s_[:, -SIGNED_CHANNELS:]


class Budget(NamedTuple):
    """How many steps each part of the search takes."""

    with_hyper: int
    with_anchors: int
    last: int
    hyper_pace: float


class Descent:
    """From effort 1's `bits` and error, which is the `goal`. Symbols, and gradients for them, are in steps."""

    def __init__(
        self, xp: ModuleType, window: Window, rate: Rate, distortion: Distortion, bits: float, goal: float
    ) -> None:
        self._xp, self._window, self._rate, self._distortion = xp, window, rate, distortion
        self._goal = max(goal, 1e-6)
        # A photograph's error is worth about as much as its bits. One far above that, as in text, is cheap to mend.
        self._emphasis = xp.full((1, 1), min(max(3 * bits / self._goal, 1 / MOST_EMPHASIS), 1), np.float32)
        self._first, self._has_context = window.anchors, window.anchors < window.size
        self._gradient: Array | None = None
        self._swings: Array = FIRST_SWING

    def run(self, latents: Array, hyper: Array, budget: Budget) -> tuple[Array, Array]:
        """Better latents, which lie on the quantizer's levels, and whole hyper-latents."""
        xp, rate, first = self._xp, self._rate, self._first
        hyper_stop, anchors_stop = budget.with_hyper, budget.with_hyper + budget.with_anchors
        search, curvature, earlier = _HyperSearch(xp, hyper, budget), self._distortion.curvature(latents), latents
        for turn in range(anchors_stop + budget.last):
            if turn <= hyper_stop:
                hyper = search.softly_rounded() if turn < hyper_stop else xp.rint(search.values)
                expected, to_hyper = rate.expect(self._window, hyper)
                usual_stiffness = xp.maximum(curvature * expected.steps * expected.steps, LEAST_CURVATURE)
            (_, levels, means, steps), stiffness = expected, usual_stiffness * self._emphasis
            settled = self._has_context and turn >= anchors_stop
            symbols = (latents + MOMENTUM * (latents - earlier) - means) / steps
            anchors = ((latents - means) / steps)[:first]
            if settled:
                symbols[:first] = anchors = xp.rint(anchors)
            error, gradient = self._distortion.with_gradient(symbols * steps + means)
            shifts, to_anchors = self._correct(expected, anchors)
            symbols[first:][SIGNED] -= shifts

            gradient = gradient * steps / usual_stiffness
            damping, rows = self._damping(gradient), rate.prices.rows(levels)
            moves, reach = gradient / damping, 1 / (damping * stiffness)
            targets, shrinkage, by_features = symbols - moves, xp.zeros_like(symbols), None
            if turn < hyper_stop:
                wanted = symbols - LOOK_AHEAD * LEAST_DAMPING * moves
                by_levels, by_shifts, by_log_steps = _smooth_slopes(xp, rate.prices, rows, wanted, stiffness)
            elif to_anchors and not settled:
                by_levels, by_shifts = rate.prices.slopes(rows, symbols)[1], gradient * stiffness
            if to_anchors and not settled:
                by_features, by_magnitudes, by_values = to_anchors(by_levels[first:], by_shifts[first:][SIGNED])
                targets[:first][SIGNED] -= by_values * reach[:first][SIGNED]
                shrinkage[:first] = CONTEXT_TRUST * by_magnitudes * reach[:first]
                by_levels[first:] = 0  # The context network replaces these levels.
            if turn < hyper_stop:
                by_hyper = to_hyper(by_features, by_levels, by_shifts / steps, by_log_steps)
                search.step(by_hyper + rate.hyper_prices.slopes(rate.hyper_rows, hyper)[0])

            firmness = float(np.interp(turn, (0, hyper_stop, anchors_stop), FIRMNESS))
            magnitudes = _proximal(xp, rate.prices, rows, abs(targets) - shrinkage, reach, firmness / damping)
            if turn:
                self._steer(error, magnitudes, usual_stiffness)
            is_last = turn == anchors_stop + budget.last - 1
            symbols = xp.copysign(xp.rint(magnitudes) if is_last else magnitudes, targets)
            symbols[first:][SIGNED] += shifts
            if settled:
                symbols[:first] = anchors
            earlier, latents = latents, (symbols * steps + means).clip(-LATENT_BOUND, LATENT_BOUND)
        return latents, hyper

    def _correct(self, expected: Forecast, anchors: Array) -> tuple[Array | float, Pullback | None]:
        """Replace the second pass's levels, if there is one, and give the shifts of its means."""
        if not self._has_context:
            return 0.0, None
        expected.levels[self._first :], shifts, pullback = self._rate.correct(self._window, expected.features, anchors)
        return shifts, pullback

    def _damping(self, gradient: Array) -> Array:
        earlier, self._gradient = gradient if self._gradient is None else self._gradient, gradient
        self._swings = SWING_MEMORY * self._swings + self._xp.square(gradient - earlier)
        return self._xp.sqrt(LEAST_DAMPING**2 + SWING_DAMPING**2 * self._swings)

    def _steer(self, error: Array, magnitudes: Array, stiffness: Array) -> None:
        """The last error will lie between the fractions' and that of rounding them by chance."""
        xp = self._xp
        fractions = magnitudes - xp.floor(magnitudes)
        rounded = error + (stiffness * fractions * (1 - fractions)).sum(keepdims=True) / 2
        excess = (xp.maximum(error, xp.minimum(rounded, self._goal)) / self._goal).clip(0.5, 2)
        self._emphasis = (self._emphasis * excess**STEERING).clip(1 / MOST_EMPHASIS, MOST_EMPHASIS)


def _proximal(xp: ModuleType, prices: Prices, rows: Array, targets: Array, reach: Array, firmness: Array) -> Array:
    """The magnitudes m, with fractions f, that minimize (m - target)^2 / 2 + reach * bits + firmness * f(1 - f) / 2."""
    pull = reach * prices.by_magnitude(prices.places(rows, xp.maximum(targets - 0.5, 0)))
    whole = xp.floor(xp.maximum(targets - pull, 0))
    pull = reach * prices.by_magnitude(prices.places(rows, whole))
    return whole + ((targets - whole - pull - firmness / 2) / (1 - firmness)).clip(0, 1)


def _smooth_slopes(
    xp: ModuleType, prices: Prices, rows: Array, symbols: Array, stiffness: Array
) -> tuple[Array, Array, Array]:
    """How the cost of rounding these well changes with their levels, their means in steps, and their log steps."""
    magnitudes = abs(symbols)
    fractions, places = magnitudes - xp.floor(magnitudes), prices.places(rows, magnitudes)
    dearer, is_small = prices.by_magnitude(places), magnitudes < SMALL_MAGNITUDE
    up = 0.5 + 0.5 * xp.tanh((stiffness * (fractions - 0.5) - dearer) / (2 * SOFTNESS))
    by_magnitudes = xp.where(is_small, stiffness * (fractions - up), dearer)
    squared_errors = xp.where(is_small, fractions * (fractions - 2 * up) + up, np.float32(1 / 12))
    by_levels = prices.by_level(places, xp.where(is_small, up, fractions))
    return by_levels, -by_magnitudes * xp.sign(symbols), stiffness * squared_errors - by_magnitudes * magnitudes


class _HyperSearch:
    def __init__(self, xp: ModuleType, values: Array, budget: Budget) -> None:
        self._xp, self.values, self._budget, self._turn = xp, values, budget, 0
        noise = np.random.default_rng(0).logistic(0, HYPER_NOISE, (budget.with_hyper, *values.shape))
        self._noise = xp.asarray(noise.astype(np.float32))
        self._slopes, self._mean, self._mean_square = (xp.zeros_like(values) for _ in range(3))

    def softly_rounded(self) -> Array:
        xp, (warm, cold) = self._xp, HYPER_TEMPERATURES
        temperature = warm * math.pow(cold / warm, self._turn / self._budget.with_hyper)
        whole = xp.floor(self.values)
        past = (self.values - whole).clip(1e-4, 1 - 1e-4)
        short = 1 - past
        odds = (xp.arctanh(past) - xp.arctanh(short)) / temperature + self._noise[self._turn]
        up = 0.5 + 0.5 * xp.tanh(odds / (2 * temperature))
        self._slopes = up * (1 - up) / temperature**2 * (1 / (1 - past * past) + 1 / (1 - short * short))
        return whole + up

    def step(self, gradient: Array) -> None:
        """`gradient` is for the last result of `softly_rounded`."""
        pace = self._budget.hyper_pace * (1 - 0.6 * self._turn / self._budget.with_hyper)
        gradient, self._turn = gradient * self._slopes, self._turn + 1
        self._mean = 0.5 * (self._mean + gradient)
        self._mean_square = 0.99 * self._mean_square + 0.01 * gradient * gradient
        pace *= math.sqrt(1 - 0.99**self._turn) / (1 - 0.5**self._turn)
        self.values = (self.values - pace * self._mean / (self._xp.sqrt(self._mean_square) + 1e-6)).clip(-127, 127)
