"""Trying other whole symbols for the anchors, each at its true cost to the second pass.

An anchor's symbol moves its four neighbours' means and tables, and so decides how well their latents happen to round.
A gradient sees little of that. Here the context network is run for each trial, and the neighbours are rounded anew.
The squared error is taken to be stiffness * (symbol - target)^2 / 2, which holds for a few changes at a time.
"""

from types import ModuleType

import numpy as np

from unspool.codec.learned.entropy.model import SIGNED_CHANNELS
from unspool.codec.learned.refinement.rate import Forecast, Rate
from unspool.codec.learned.refinement.window import Group, Window
from unspool.common.devices import Array

TRIALS = 12  # For each anchor, in the channels where a change costs the anchor itself least.


def try_anchors(
    xp: ModuleType,
    window: Window,
    rate: Rate,
    expected: Forecast,
    group: Group,
    symbols: Array,
    targets: Array,
    stiffness: Array,
) -> Array:
    """Better `symbols`, which like the `targets` are in steps from the hyper-latents' means, so include the shifts."""
    first, prices, (members, owned) = window.anchors, rate.prices, group
    anchors, nothing = xp.rint(symbols[:first]), xp.zeros(1, np.float32)

    def second_pass() -> tuple[Array, Array]:
        levels, shifts, _ = rate.correct(window, expected.features, anchors)
        wanted = targets[first:].copy()
        wanted[:, -SIGNED_CHANNELS:] -= shifts
        later, costs = prices.cheapest(prices.rows(levels), wanted, stiffness[first:])
        later[:, -SIGNED_CHANNELS:] += shifts
        return later, xp.concatenate([costs.sum(1), nothing]).take(owned).sum(1)

    own, rows = anchors[members], prices.rows(expected.levels[members])
    now, up, down = (
        prices.cost(rows, abs(tried), targets[members] * xp.copysign(np.float32(1), tried), stiffness[members])
        for tried in (own, own + 1, own - 1)
    )
    others, dearer = xp.where(up < down, own + 1, own - 1), xp.minimum(up, down) - now
    costs, each = second_pass()[1], xp.arange(len(members))
    for channels in xp.argsort(dearer, 1)[:, :TRIALS].T:
        anchors[members, channels] = others[each, channels]
        tried = second_pass()[1]
        is_better = tried + dearer[each, channels] < costs
        anchors[members, channels] = xp.where(is_better, others[each, channels], own[each, channels])
        costs = xp.where(is_better, tried, costs)
    return xp.concatenate([anchors, second_pass()[0]])
