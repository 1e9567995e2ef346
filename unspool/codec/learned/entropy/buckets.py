"""The tables in the form that lets the GPU find a symbol with one load.

A table's entries get rarer towards its last slot, so its slots are divided into buckets that get narrower in the same
way: a slot's bucket is the exponent and first few mantissa bits of `2^16 - slot` as a float. With enough of those bits,
nearly every bucket overlaps at most two entries, and holds both. The kernel searches for the rest, and for escapes.
"""

import numpy as np

from unspool.codec.learned.entropy.model import PROBABILITY_BITS, Tables

SLOTS = 2**PROBABILITY_BITS
MOST_MANTISSA_BITS = 7
TOLERATED_SLOTS = 32  # of a table that may need the search
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def bucket_arrays(tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    """`scales` and `buckets` of rans_decode.cu, with the idle table after the others."""
    scales, buckets, count = [], [], 0
    for entries in np.split(tables.entries.astype(np.int64), tables.starts[1:-1]):
        for bits in range(MOST_MANTISSA_BITS + 1):
            rows, missed = _buckets(entries & 0xFFFF, entries >> 16, bits)
            if missed <= TOLERATED_SLOTS:
                break
        scales.append((count - (_EXPONENT_BIAS << bits), _MANTISSA_BITS - bits))
        buckets.append(rows)
        count += len(rows)
    idle = [[0, SLOTS, 0, len(scales)]]
    return np.array([*scales, (count, 31)], np.int32), np.concatenate([*buckets, idle]).astype(np.uint32)


def _buckets(starts: np.ndarray, frequencies: np.ndarray, bits: int) -> tuple[np.ndarray, int]:
    """One table's buckets, and how many of its slots lie past their bucket's second entry."""
    numbers = np.arange((PROBABILITY_BITS << bits) + 2, dtype=np.int32) + (_EXPONENT_BIAS << bits)
    edges = np.ceil((numbers << _MANTISSA_BITS - bits).view(np.float32)).astype(np.int64)
    first_slots, last_slots = (SLOTS + 1 - edges[1:]).clip(0, SLOTS - 1), SLOTS - edges[:-1]
    first = np.searchsorted(starts, first_slots, "right") - 1
    missed = (last_slots + 1 - np.append(starts, [SLOTS, SLOTS])[first + 2]).clip(0).sum()
    found = np.append(frequencies[:-1], [0, 0])  # No slot matches the escape.
    places = np.arange(len(found))
    symbols = np.where(places % 2, (places + 1) // 2, -(places // 2)) & 0xFFFF
    pairs = symbols[first] | symbols[first + 1] << 16
    return np.stack([starts[first], found[first], found[first + 1], pairs], 1), int(missed)
