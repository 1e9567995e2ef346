"""Exact files that are wrong inside valid checksums."""

import zlib

import numpy as np

from tests.codec.files import rewritten


def with_model(data, change):
    """`change` takes and returns the first page's inflated model."""

    def tiles(originals):
        return [zlib.compress(change(zlib.decompress(originals[0], -15)), 1, -15), *originals[1:]]

    return rewritten(data, tiles)


def hostile(data, seed):
    """Even seeds alter the model, and odd ones the first tile."""
    random = np.random.default_rng(seed)

    def altered(contents):
        contents = bytearray(contents)
        for place in random.integers(len(contents), size=3):
            contents[place] ^= 1 << random.integers(7)
        return bytes(contents)

    def replaced(tile):
        size = int(random.choice([0, 1, 128, 130, 501, 20_000]))
        choices = [altered(tile), tile[:-2], tile + bytes(2), random.bytes(size), bytes(size), b"\xff" * size]
        return choices[seed // 2 % len(choices)]

    if seed % 2:
        return rewritten(data, lambda tiles: [tiles[0], replaced(tiles[1]), *tiles[2:]])
    return with_model(data, altered)
