"""The search: a descent on bits plus weighted squared error, over symbols that may be fractions on the way.

A symbol with fraction f stands for rounding up with chance f. That costs bits in between those of the two whole
numbers, and adds curvature * f * (1 - f) / 2 to the squared error. With none of that last term the problem is smooth,
and with all of it the best symbols are whole. The search counts a share of it, the firmness. Each step is a proximal
one: the squared error is followed by its gradient, and the bits and the firmness, which have corners at whole numbers,
are solved exactly.

In the first part the hyper-latents move too, by RMSprop through a soft, noisy rounding that hardens (after Yang, Bamler
and Mandt, 2020). Then a quarter of the latents at a time get whole symbols from the trellis, and the rest make up for
their errors. The first pass goes first, so that the second meets its true tables and means. All along, the error's
weight is steered so that the error ends near a goal, and the gain comes as fewer bits.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from unspool.codec.learned.entropy.model import LATENT_BOUND, SIGNED_CHANNELS
from unspool.codec.learned.entropy.trellis import PARTS, follow
from unspool.codec.learned.refinement.distortion import Distortion
from unspool.codec.learned.refinement.layers import Pullback
from unspool.codec.learned.refinement.paths import cheapest_paths
from unspool.codec.learned.refinement.rate import MAGNITUDES, Forecast, Prices, Rate
from unspool.codec.learned.refinement.window import Window
from unspool.common.devices import Array, to_host

FIRMNESS = (0.6, 0.7, 0.5)  # at the start, and just before and after the hyper-latents stop
LARGER_FIRMNESS = 0.3  # The share of it past a magnitude of 1, where the trellis has levels between whole numbers.
MOMENTUM = 0.7
# A step is the gradient over curvature * damping. Damping grows where the gradient swings, as a few channels' does.
LEAST_DAMPING, SWING_DAMPING, SWING_MEMORY, FIRST_SWING = 2.0, 4.0, 0.9, 0.75
LEAST_CURVATURE = 1.7  # In bits a squared step, a tenth of the usual. It steadies channels that the pixels hardly feel.
# The gradient of a channel that gates others moves by over this many times what its curvature says. It is made stiffer.
UNSTEADY = 1.3
CONTEXT_TRUST = 0.5  # The context network's gradient overstates what a whole symbol does.
HYPER_TEMPERATURES, HYPER_NOISE = (0.8, 0.22), 0.15
# The hyper-latents see each latent this share of the way to where the pixels want it, rounded this softly, in bits.
LOOK_AHEAD, SOFTNESS = 0.7, 1.2
SMALL_MAGNITUDE = 1.3  # Past it, where a latent falls between whole numbers is luck, which a gradient must not chase.
STEERING, MOST_EMPHASIS = 0.25, 16  # How fast, and how far either way, the error's weight follows the goal.
# What whole symbols will add to the squared error: a share of rounding by chance under 1, and squared steps past it.
ROUNDING_SHARE, LARGER_NOISE = 0.8, np.float32(0.04)
SIGNED = np.s_[:, -SIGNED_CHANNELS:]


class Budget(NamedTuple):
    with_hyper: int  # steps
    hyper_pace: float
    before_a_quarter: int  # steps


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
        """Better int16 symbols, and whole hyper-latents."""
        xp, rate, first, hyper_stop = self._xp, self._rate, self._first, budget.with_hyper
        search, curvature = _HyperSearch(xp, hyper, budget), self._distortion.curvature(latents)
        unsteadiness = self._unsteadiness(latents, curvature, rate.expect(self._window, hyper)[0].steps)
        shown = self._distortion.unclipped_shares()
        earlier, whole, settled = latents, xp.zeros(latents.shape, np.int16), 0
        pause: list[slice | None] = [None] * budget.before_a_quarter
        endings = [step for quarter in self._window.quarters for step in (*pause, quarter)]
        for turn, quarter in enumerate([*[None] * hyper_stop, *endings]):
            if turn <= hyper_stop:
                hyper = search.softly_rounded() if turn < hyper_stop else xp.rint(search.values)
                expected, to_hyper = rate.expect(self._window, hyper)
                usual_stiffness = _stiffness(xp, curvature, expected.steps) * unsteadiness
            (_, levels, means, steps), stiffness = expected, usual_stiffness * self._emphasis
            symbols = (latents + (0 if quarter else MOMENTUM) * (latents - earlier) - means) / steps
            anchors = ((latents - means) / steps)[:first]
            anchors[:settled] = whole[:first][:settled]
            error, gradient = self._distortion.with_gradient(symbols * steps + means)
            shifts, to_anchors = self._correct(expected, anchors)
            symbols[first:][SIGNED] -= shifts

            gradient = gradient * steps / usual_stiffness
            damping, rows = 1 if quarter else self._damping(gradient), rate.prices.rows(levels)
            moves, reach = gradient / damping, 1 / (damping * stiffness)
            targets, shrinkage, by_features = symbols - moves, xp.zeros_like(symbols), None
            if turn < hyper_stop:
                wanted = symbols - LOOK_AHEAD * LEAST_DAMPING * moves
                by_levels, by_shifts, by_log_steps = _smooth_slopes(xp, rate.prices, rows, wanted, stiffness)
            elif to_anchors and settled < first:
                by_levels, by_shifts = rate.prices.slopes(rows, symbols)[1], gradient * stiffness
            if to_anchors and settled < first:
                by_features, by_magnitudes, by_values = to_anchors(by_levels[first:], by_shifts[first:][SIGNED])
                targets[:first][SIGNED] -= by_values * reach[:first][SIGNED]
                shrinkage[:first] = CONTEXT_TRUST * by_magnitudes * reach[:first]
                by_levels[first:] = 0  # The context network replaces these levels.
            if turn < hyper_stop:
                by_hyper = to_hyper(by_features, by_levels, by_shifts / steps, by_log_steps)
                search.step(by_hyper + rate.hyper_prices.slopes(rate.hyper_rows, hyper)[0])

            distances = xp.maximum(abs(targets) - shrinkage, 0)
            if quarter:
                wishes = (xp.copysign(distances, targets), stiffness, rows // MAGNITUDES)
                whole[quarter], symbols[quarter] = self._settle(*(values[quarter] for values in wishes))
            else:
                firmness = float(np.interp(turn, (0, hyper_stop - 1, hyper_stop), FIRMNESS))
                magnitudes = _proximal(xp, rate.prices, rows, distances, reach, firmness / damping)
                if turn:
                    self._steer(error, magnitudes[settled:], (usual_stiffness * shown)[settled:])
                symbols = xp.copysign(magnitudes, targets)
            symbols[first:][SIGNED] += shifts
            moved = (symbols * steps + means).clip(-LATENT_BOUND, LATENT_BOUND)
            moved[:settled] = latents[:settled]
            earlier, latents, settled = moved if quarter else latents, moved, quarter.stop if quarter else settled
        return whole, hyper

    def _unsteadiness(self, latents: Array, curvature: Array, steps: Array) -> Array:
        """A factor on each channel's stiffness."""
        xp, response = self._xp, self._distortion.response(latents, steps) * steps
        squares = xp.square(response / _stiffness(xp, curvature, steps)).mean(0)
        return xp.where(squares > UNSTEADY**2, squares, np.float32(1))

    def _settle(self, targets: Array, stiffness: Array, tables: Array) -> tuple[Array, Array]:
        """Whole symbols, and their levels in steps."""
        trellis, bits = self._rate.trellis, self._rate.prices.whole_bits
        symbols = cheapest_paths(trellis, to_host(targets), to_host(stiffness), to_host(tables), bits)
        return self._xp.asarray(symbols), self._xp.asarray(follow(trellis, symbols) / np.float32(PARTS))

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
        xp = self._xp
        noise = xp.where(magnitudes < 1, ROUNDING_SHARE * magnitudes * (1 - magnitudes), LARGER_NOISE)
        excess = ((error + (stiffness * noise).sum(keepdims=True) / 2) / self._goal).clip(0.5, 2)
        self._emphasis = (self._emphasis * excess**STEERING).clip(1 / MOST_EMPHASIS, MOST_EMPHASIS)


def _stiffness(xp: ModuleType, curvature: Array, steps: Array) -> Array:
    return xp.maximum(curvature * steps * steps, LEAST_CURVATURE)


def _proximal(xp: ModuleType, prices: Prices, rows: Array, targets: Array, reach: Array, firmness: Array) -> Array:
    """The magnitudes m, with fractions f, that minimize (m - target)^2 / 2 + reach * bits + firmness * f(1 - f) / 2."""
    pull = reach * prices.by_magnitude(prices.places(rows, xp.maximum(targets - 0.5, 0)))
    whole = xp.floor(xp.maximum(targets - pull, 0))
    pull = reach * prices.by_magnitude(prices.places(rows, whole))
    firmness = xp.where(whole > 0, LARGER_FIRMNESS * firmness, firmness)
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
        self._slopes, self._mean_square = xp.zeros_like(values), xp.zeros_like(values)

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
        """`gradient` is for the last result of `softly_rounded`. Momentum only makes files larger here."""
        pace = self._budget.hyper_pace * (1 - 0.9 * self._turn / self._budget.with_hyper)
        gradient, self._turn = gradient * self._slopes, self._turn + 1
        self._mean_square = 0.99 * self._mean_square + 0.01 * gradient * gradient
        pace *= math.sqrt(1 - 0.99**self._turn)
        self.values = (self.values - pace * gradient / (self._xp.sqrt(self._mean_square) + 1e-6)).clip(-127, 127)
