"""Checking an LZW stream without decoding it."""

import numpy as np

from unspool.common.jit import jit

CLEAR, END, FIRST_ENTRY, TABLE_SIZE = 256, 257, 258, 4096


@jit
def decoded_size(data: np.ndarray) -> int:
    """The number of bytes that the stream stands for, or -1 if it is irregular in any way."""
    if data.size < 2 or (data[0], data[1] >> 7) != (CLEAR >> 1, 0):
        return -1
    lengths = np.ones(TABLE_SIZE, np.int64)
    total = previous = window = held = 0
    width, entries = 9, FIRST_ENTRY
    for byte in data:
        window, held = (window & 0xFFFF) << 8 | byte, held + 8
        if held < width:
            continue
        held -= width
        code = window >> held & (1 << width) - 1
        if code == END:
            return total
        if code == CLEAR:
            width, entries, previous = 9, FIRST_ENTRY, 0
            continue
        if previous:
            if entries == TABLE_SIZE:
                return -1
            lengths[entries] = previous + 1
            entries += 1
        if code >= entries:
            return -1
        previous = lengths[code]
        total += previous
        if entries + 1 == 1 << width and width < 12:
            width += 1
    return -1
