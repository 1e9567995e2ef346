"""Interleaved rANS on the CPU. rans_*.cu code the same bytes.

An rANS coder keeps one integer, its state, that grows with each symbol by the symbol's cost in bits and sheds whole
bytes as it does. Each symbol needs the state that the last one left, so one coder cannot be parallel. A tile therefore
has up to 32 coders, its lanes, which take the symbols in turn and share one stream of bytes. A GPU runs a lane on each
thread of a warp. Decoding undoes encoding exactly, so the encoder works from the last symbol to the first.
"""

import numpy as np

from unspool.common.jit import jit

LOWEST_STATE = 1 << 24
MOST_LANES = 32
# A lane wastes nearly four bytes, and a batch waits for its longest lane. So a tile gets a lane for this many symbols.
LANE_SYMBOLS = 4096


@jit
def decode(
    coded: np.ndarray,
    cursor: int,
    states: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    entries: np.ndarray,
    shortcuts: np.ndarray,
) -> int:
    """Replace each table number in `values` with its symbol, and return the cursor. Past its end, `coded` repeats
    its last byte, and the caller finds the cursor out of place. Afterwards, the lane whose turn is next is first."""
    last, lane = len(coded) - 1, 0
    for index in range(len(values)):
        table, state = values[index], states[lane]
        slot = state & 0xFFFF
        first = starts[table]
        place = np.int64(shortcuts[table, slot >> 8])
        entry = np.int64(entries[first + place])
        while slot >= (entry & 0xFFFF) + (entry >> 16):
            place += 1
            entry = np.int64(entries[first + place])
        state = (entry >> 16) * (state >> 16) + slot - (entry & 0xFFFF)
        for _ in range(2):
            if state < LOWEST_STATE:
                state = state << 8 | np.int64(coded[min(cursor, last)])
                cursor += 1
        states[lane] = state
        lane = lane + 1 if lane + 1 < len(states) else 0
        if first + place + 1 == starts[table + 1]:
            values[index] = np.int64(coded[min(cursor, last)]) | np.int64(coded[min(cursor + 1, last)]) << 8
            cursor += 2
        else:
            values[index] = (place + 1 >> 1) if place & 1 else -(place >> 1)
    states[:] = np.roll(states, -lane)
    return cursor


@jit
def encode(
    coded: np.ndarray,
    cursor: int,
    states: np.ndarray,
    symbols: np.ndarray,
    tables: np.ndarray,
    starts: np.ndarray,
    entries: np.ndarray,
) -> int:
    """Write the symbols backwards from `cursor`, at most four bytes each, and return the cursor."""
    lane = len(symbols) % len(states)
    for index in range(len(symbols) - 1, -1, -1):
        lane = (lane or len(states)) - 1
        symbol, table, state = np.int64(symbols[index]), tables[index], states[lane]
        escape = starts[table + 1] - 1
        place = min(starts[table] + (2 * symbol - 1 if symbol > 0 else -2 * symbol), escape)
        if place == escape:
            cursor -= 2
            coded[cursor], coded[cursor + 1] = symbol & 0xFF, symbol >> 8 & 0xFF
        entry = np.int64(entries[place])
        frequency = entry >> 16
        while state >= frequency << 16:
            cursor -= 1
            coded[cursor] = state & 0xFF
            state >>= 8
        states[lane] = (state // frequency << 16) + state % frequency + (entry & 0xFFFF)
    return cursor
