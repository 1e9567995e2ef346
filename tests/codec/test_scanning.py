"""A batch that is scanned at once gets the plans, and the errors, that it gets when parsed file by file."""

import pickle

import numpy as np
import pytest

from tests.codec.files import resealed, rewritten
from tests.pictures import largest_difference, photograph
from unspool import InputError
from unspool.codec.batches import plan_batch
from unspool.codec.format.scanning import ScannedTiles


@pytest.fixture(scope="module")
def files(codec, data):
    deep = photograph(30, 41).astype(np.uint16) * 9
    pictures = [photograph(20 + seed, 150 - seed, seed) for seed in range(5)] + [deep[..., 0], np.dstack([deep, deep])]
    small = codec.encode_batch(pictures)
    return [*small, data, rewritten(data, chunks=[(b"note", bytes(200))]), *small[::-1]]


def outcome(codec, monkeypatch, sources, scanned, **options):
    monkeypatch.setattr("unspool.codec.batches.FEWEST_SCANNED", 1 if scanned else 10**6)
    try:
        return [
            (
                list(places),
                route,
                plan.ends_batch,
                plan.images,
                plan.output_size,
                plan.owner(len(plan.tiles) - 1),
                *tuple(array.tobytes() for array in (plan.tiles.table, plan.pieces, plan.joined())),
            )
            for plan, route, places, _ in plan_batch(codec.checkpoint, sources, device="gpu", **options)
        ]
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("kind", [bytes, bytearray, lambda file: np.frombuffer(file, np.uint8)])
def test_the_plans_are_the_same(codec, files, monkeypatch, kind):
    monkeypatch.setattr("unspool.codec.batches.FIRST_PLAN_PIXELS", 5000)
    long = rewritten(files[7], lambda tiles: [tiles[0] + bytes(70_000), tiles[1]])
    sources, regions = [*map(kind, [*files, long])], [None, (1, 2, 10, 30)] * 8 + [(9, 9, 9, 9)]
    assert all(
        isinstance(each.plan.coded, ScannedTiles) for each in plan_batch(codec.checkpoint, sources, device="gpu")
    )
    for options in ({}, {"regions": regions, "names": list(map(str, range(17)))}, {"ahead": True}):
        expected = outcome(codec, monkeypatch, sources, False, **options)
        assert len(expected) == 1 if "ahead" in options else 1 < len(expected) < 9
        assert outcome(codec, monkeypatch, sources, True, **options) == expected


def test_damage_gets_the_same_answer(codec, files, monkeypatch):
    good, spoiled = files[8], [b"", files[8] + b"\0", rewritten(files[7], lambda tiles: [b"", tiles[1]])]
    for place in [*range(60), 250, 257, 258, 300, len(good) - 1]:
        altered = [
            good[:place] + bytes([good[place] ^ bits]) + good[place + 1 :] for bits in (1, 0x10, 0x80, good[place])
        ]
        spoiled += [good[:place], *altered, *map(resealed, altered)]
    refused = 0
    for file in spoiled:
        expected = outcome(codec, monkeypatch, [good, file], False)
        assert outcome(codec, monkeypatch, [good, file], True) == expected
        refused += isinstance(expected, str)
    assert len(spoiled) / 2 < refused < len(spoiled)


def test_scanned_plans_decode(codec, files):
    plans = list(plan_batch(codec.checkpoint, files, device="gpu"))
    for images in (codec.decode_planned(pickle.loads(pickle.dumps(plans))), codec.decode_planned(plans)):
        for image, file in zip(images, files, strict=True):
            assert largest_difference(image, codec.decode(file)) <= (1 if image.dtype == np.uint8 else 9)
    with pytest.raises(InputError, match="input 16 is damaged: tile 0 fails its checksum"):
        codec.decode_batch([*files, files[0][:-1] + bytes([files[0][-1] ^ 1])])
