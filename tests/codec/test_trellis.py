"""Tiles on the trellis, and the search for their paths."""

import itertools

import numpy as np
import pytest

from tests.codec import specification
from tests.codec.files import rewritten, symbols, tiles_holding
from tests.pictures import largest_difference, photograph
from unspool.codec.batches import plan_together
from unspool.codec.format import bitstream
from unspool.codec.learned.checkpoint import SHIPPED
from unspool.codec.learned.entropy.trellis import ON_TRELLIS, PARTS, ROUNDING, TRELLIS, follow, marked_as_on_trellis
from unspool.codec.learned.refinement.paths import cheapest_paths


def test_any_symbols_get_the_specification_s_levels(codec, data):
    tiles, entropy = plan_together(codec.checkpoint, [data]).tiles, codec.checkpoint.entropy
    random = np.random.default_rng(0)
    values = random.integers(-32768, 32768, (tiles.latents, entropy.latent_channels), np.int16)
    values >>= random.integers(0, 16, values.shape, np.int16)
    values *= random.random(values.shape) < random.random((tiles.latents, 1)) ** 3
    first, second = tiles_holding(codec, tiles, np.zeros((tiles.cells, entropy.hyper_channels), np.int8), values)
    found = symbols(codec, rewritten(data, lambda _: [marked_as_on_trellis(first), second]))
    split = list(tiles)[1].first_latent
    assert np.array_equal(found[:split] / PARTS, specification.along_the_trellis(values[None, :split].astype(int))[0])
    assert np.array_equal(found[split:], values[split:])


@pytest.mark.parametrize("refined", [0, 1])
def test_tiles_on_and_off_it_share_a_file_and_a_batch(codec, refined):
    plain, searched = (codec.encode(photograph(40, 600), effort=effort) for effort in (1, 2))
    tile = bytes(bitstream.parse(searched, "").tile(refined))
    assert tile[2] > ON_TRELLIS
    mixed = rewritten(plain, lambda tiles: [*tiles[:refined], tile, *tiles[refined + 1 :]])
    _, whole, region = codec.decode_batch([plain, mixed, mixed], [None, None, (0, 560, 40, 40)])
    expected = specification.decode(mixed, SHIPPED)
    assert largest_difference(whole, expected) <= 2
    assert largest_difference(region, expected[:, 560:]) <= 2


@pytest.mark.parametrize("trellis", [TRELLIS, ROUNDING])
def test_no_path_is_cheaper_than_the_one_found(trellis):
    random, shape = np.random.default_rng(0), (20, 6)
    targets, stiffness = random.uniform(-3, 3, shape).astype("f4"), random.uniform(5, 20, shape).astype("f4")
    tables, bits = random.integers(0, 3, shape, np.int32), np.outer([0.5, 1, 4], np.arange(8.0))
    magnitudes = np.array(list(itertools.product(range(5), repeat=shape[1])), np.int16)

    def cost(paths, row):
        errors = follow(trellis, paths) / PARTS - targets[row]
        return (bits[tables[row], abs(paths)] + stiffness[row] * errors**2 / 2).sum(1)

    for row, path in enumerate(cheapest_paths(trellis, targets, stiffness, tables, bits)):
        every = magnitudes * np.sign(targets[row]).astype(np.int16)
        assert cost(path[None], row)[0] == pytest.approx(cost(every, row).min())
