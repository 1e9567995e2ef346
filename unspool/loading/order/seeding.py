"""Random numbers that depend only on their coordinates.

Saved loader state holds a position and nothing else, so these values are part of that format. NumPy's generators do
not promise the same stream in every version; SplitMix64 is fixed.
"""

import hashlib

import numpy as np


def _random_bits(counters: np.ndarray, key: tuple[int | str, ...]) -> np.ndarray:
    digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
    bits = np.frombuffer(digest, "<u8", 1) + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def permutation(length: int, *key: int | str) -> np.ndarray:
    return np.argsort(_random_bits(np.arange(length), key))


def uniform(positions: np.ndarray, draws: int, *key: int | str) -> np.ndarray:
    """A row of `draws` numbers in [0, 1) for each position."""
    counters = positions[:, None] * draws + np.arange(draws)
    return (_random_bits(counters, key) >> np.uint64(11)) / 2.0**53


def integers(positions: np.ndarray, *key: int | str) -> np.ndarray:
    """A seed for another generator, for each position."""
    return (_random_bits(positions, key) >> np.uint64(1)).astype(np.int64)
