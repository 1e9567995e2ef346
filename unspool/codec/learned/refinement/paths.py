"""Viterbi's search for each latent's cheapest path through the trellis. It runs on the host for both devices."""

import numpy as np

from unspool.codec.learned.entropy.trellis import LARGEST_LEVEL, PARTS, Trellis, level_of, next_state
from unspool.common.jit import jit

UNREACHED = 1e30


@jit
def cheapest_paths(
    trellis: Trellis, targets: np.ndarray, stiffness: np.ndarray, tables: np.ndarray, bits: np.ndarray
) -> np.ndarray:
    """The symbols that minimize bits[table, magnitude] + stiffness * (level - target)^2 / 2, with levels in steps."""
    (latents, channels), sources = targets.shape, _sources(trellis)
    states = sources.shape[1]
    symbols = np.empty((latents, channels), np.int16)
    magnitudes, costs = np.empty((channels, 2, 2), np.int64), np.empty((2, 2))  # by the state's and their own parity
    was_odd, totals, earlier = np.empty((channels, states), np.bool_), np.empty(states), np.empty(states)
    half = (states + 1) // 2
    for latent in range(latents):
        totals[:], totals[0] = UNREACHED, 0
        for channel in range(channels):
            own = latent, channel
            _nearest(trellis, abs(targets[own]), stiffness[own], bits[tables[own]], magnitudes[channel], costs)
            totals, earlier = earlier, totals
            # Only an odd state's feedback sets the next one's top bit.
            for parity in range(states // half):
                even_cost, odd_cost = costs[parity, 0], costs[parity, 1]
                for state in range(parity * half, (parity + 1) * half):
                    even, odd = earlier[sources[0, state]] + even_cost, earlier[sources[1, state]] + odd_cost
                    totals[state], was_odd[channel, state] = min(even, odd), odd < even
        state = int(totals.argmin())
        for channel in range(channels - 1, -1, -1):
            parity = int(was_odd[channel, state])
            state = sources[parity, state]
            magnitude = magnitudes[channel, state & 1, parity]
            symbols[latent, channel] = -magnitude if targets[latent, channel] < 0 else magnitude
    return symbols


@jit
def _sources(trellis: Trellis) -> np.ndarray:
    """For an even and for an odd symbol, the state from which it leads to each state."""
    states = 1 << int(np.log2(trellis.feedback))
    sources = np.empty((2, states), np.uint8)
    for state in range(states):
        for parity in range(2):
            sources[parity, next_state(trellis, state, parity)] = state
    return sources


@jit(inline="always")
def _nearest(
    trellis: Trellis, target: float, stiffness: float, bits: np.ndarray, magnitudes: np.ndarray, costs: np.ndarray
) -> None:
    """The best even and odd magnitudes in an even and in an odd state, and their costs."""
    below = int(target * PARTS / trellis.spacing) if target * PARTS < LARGEST_LEVEL else 0
    for state in range(2):
        for parity in range(2):
            magnitudes[state, parity], costs[state, parity] = parity, UNREACHED
        for magnitude in range(max(below - 1, 0), below + 3):
            error = level_of(trellis, state, magnitude) / PARTS - target
            cost = bits[min(magnitude, len(bits) - 1)] + stiffness * error * error / 2
            if cost < costs[state, magnitude & 1]:
                magnitudes[state, magnitude & 1], costs[state, magnitude & 1] = magnitude, cost
