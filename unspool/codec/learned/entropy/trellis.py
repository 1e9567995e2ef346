"""Trellis-coded quantization (Marcellin and Fischer, 1990): what a symbol is worth depends on those before it.

Rounding each value alone wastes about a quarter of a bit on it. Here a latent's channels share a state, which the
parity of each symbol moves, and which picks one of two interleaved sets of levels. The encoder can then look for the
best path through all the channels at once, and that lies closer to the latent for the same bits. The entropy coder
sees only the symbols. trellis.cu follows a path in the same way.
"""

from typing import NamedTuple

import numpy as np

from unspool.codec.learned.entropy.model import PREFIX_BYTES
from unspool.common.jit import jit

ON_TRELLIS = 128  # Added to the number of lanes in the prefix of a tile that uses it.
PARTS = 32  # of a quantizer step, in which levels are counted
LARGEST_LEVEL = 32767


class Trellis(NamedTuple):
    feedback: int  # With `parity_taps`, Ungerboeck's code. There are as many states as its top bit is worth.
    parity_taps: int
    spacing: int  # Magnitude m, if not 0, has the level spacing * m + offset.
    even_offset: int  # in an even state
    odd_offset: int


TRELLIS = Trellis(0o515, 0o362, 35, 4, -10)
ROUNDING = Trellis(1, 0, PARTS, 0, 0)  # Its one state makes it the plain quantizer.


def marked_as_on_trellis(tile: bytes) -> bytes:
    return tile[: PREFIX_BYTES - 1] + bytes([tile[PREFIX_BYTES - 1] + ON_TRELLIS]) + tile[PREFIX_BYTES:]


@jit(inline="always")
def next_state(trellis: Trellis, state: int, magnitude: int) -> int:
    return (state ^ (state & 1) * trellis.feedback ^ (magnitude & 1) * trellis.parity_taps) >> 1


@jit(inline="always")
def level_of(trellis: Trellis, state: int, magnitude: int) -> int:
    offset = trellis.odd_offset if state & 1 else trellis.even_offset
    return min(trellis.spacing * magnitude + offset, LARGEST_LEVEL) if magnitude else 0


@jit
def follow(trellis: Trellis, symbols: np.ndarray) -> np.ndarray:
    """The levels of int16 [latents, channels]."""
    levels = np.empty_like(symbols)
    for latent in range(len(symbols)):
        state = 0
        for channel in range(symbols.shape[1]):
            symbol = np.int64(symbols[latent, channel])
            levels[latent, channel] = np.sign(symbol) * level_of(trellis, state, abs(symbol))
            state = next_state(trellis, state, abs(symbol))
    return levels
