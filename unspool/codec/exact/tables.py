"""Probability tables: choosing them from counted tokens, and the alias buckets that find a token in one look-up."""

import numpy as np

from unspool.codec.exact.layout import AT_BUCKETS, AT_LEVELS, BUCKET_BITS, CONTEXTS, SLOT_BITS, TOKENS
from unspool.common.jit import jit

SLOTS = 1 << SLOT_BITS
BUCKET = 1 << BUCKET_BITS
LARGEST_ROOT = 255
_BITS_A_TABLE, _BITS_A_TOKEN = 16, 5  # what storing them costs
_CANDIDATES = 8  # A context may share one of this many latest tables.


@jit
def _cost(first: np.ndarray, second: np.ndarray) -> float:
    """Bits for the tokens of two contexts, and one table for both."""
    bits, total = float(_BITS_A_TABLE), 0
    for token in range(TOKENS):
        count = first[token] + second[token]
        if count:
            bits += _BITS_A_TOKEN - count * np.log2(count)
            total += count
    return bits + total * np.log2(total) if total else 0.0


@jit
def _merge(counts: np.ndarray, merged: np.ndarray, chosen: np.ndarray) -> int:
    """Add each context's counts to the table where they cost least, and return how many tables that makes."""
    costs, made = np.zeros(CONTEXTS), 0
    for context in range(CONTEXTS):
        best, least = made, _cost(merged[made], counts[context])
        chosen[context] = max(made - 1, 0)
        if least:
            for table in range(max(made - _CANDIDATES, 0), made):
                added = _cost(merged[table], counts[context]) - costs[table]
                if added < least:
                    best, least = table, added
            chosen[context], made = best, max(made, best + 1)
            costs[best] += least
            for token in range(TOKENS):
                merged[best, token] += counts[context, token]
    return made


def choose_tables(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From [contexts, tokens] counts: each context's table, and the tables as the square roots that a file stores.

    The uncertainty of a count's square root does not depend on the count, so equal steps in it waste the least.
    """
    merged, chosen = np.zeros((CONTEXTS, TOKENS), np.int64), np.zeros(CONTEXTS, np.int64)
    made = _merge(counts, merged, chosen)
    roots = np.sqrt(merged[:made])
    steps = np.maximum(1.5, roots.max(1, keepdims=True) / 127)
    return chosen, np.maximum(np.rint(roots / steps), roots > 0).astype(np.int64)


@jit
def fill_buckets(roots: np.ndarray, buckets: np.ndarray, room: np.ndarray) -> None:
    """Write two words for each bucket. `room` is [4, TOKENS] of working space.

    Bucket t starts with `cutoff` slots of token t, and its first word is cutoff | frequency << 7. The rest belong to
    another token, and the second word is that token | its frequency << 6 | its slots before these << 19.
    """
    frequencies, left, under, over = room[0], room[1], room[2], room[3]
    total, spare, largest = 0, SLOTS, 0
    for token in range(TOKENS):
        total += roots[token] * roots[token]
    for token in range(TOKENS):
        root = roots[token]
        frequencies[token] = max(1, (root * root * SLOTS + total // 2) // total) if root else 0
        spare -= frequencies[token]
        if root > roots[largest]:
            largest = token
    frequencies[largest] += spare
    unders = overs = 0
    for token in range(TOKENS):
        left[token] = frequencies[token]
        buckets[2 * token], buckets[2 * token + 1] = BUCKET | frequencies[token] << 7, 0
        if left[token] < BUCKET:
            under[unders] = token
            unders += 1
        elif left[token] > BUCKET:
            over[overs] = token
            overs += 1
    while overs:
        unders -= 1
        taker, giver = under[unders], over[overs - 1]
        left[giver] -= BUCKET - left[taker]
        buckets[2 * taker] = left[taker] | frequencies[taker] << 7
        buckets[2 * taker + 1] = giver | frequencies[giver] << 6 | left[giver] << 19
        if left[giver] <= BUCKET:
            overs -= 1
        if left[giver] < BUCKET:
            under[unders] = giver
            unders += 1


@jit
def encoder_tables(model: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each table: each token's start | frequency << 16, and from `start` on, the slots that it owns."""
    buckets = model[model[AT_BUCKETS] : model[AT_LEVELS]]
    tables = len(buckets) // (2 * TOKENS)
    spans, slots = np.zeros((tables, TOKENS), np.int32), np.zeros((tables, SLOTS), np.uint16)
    for table in range(tables):
        own, other = buckets[2 * TOKENS * table :: 2], buckets[2 * TOKENS * table + 1 :: 2]
        start = 0
        for token in range(TOKENS):
            spans[table, token] = start | own[token] >> 7 << 16
            start += own[token] >> 7
        for slot in range(SLOTS):
            token, place = slot >> BUCKET_BITS, slot & BUCKET - 1
            cutoff = own[token] & 127
            if place >= cutoff:
                token, place = other[token] & 63, (other[token] >> 19) + place - cutoff
            slots[table, (spans[table, token] & 0xFFFF) + place] = slot
    return spans, slots
