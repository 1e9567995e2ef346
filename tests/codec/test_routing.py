"""One batch may mix versions, weights and methods."""

import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

from tests.codec.files import rewritten
from tests.pictures import largest_difference, photograph, psnr
from unspool import Codec, InputError
from unspool.codec import BandMeaning, WeightsError, read_header, read_tags
from unspool.codec.batches import plan_batch
from unspool.codec.format.bitstream import parse
from unspool.codec.learned.checkpoint import SHIPPED
from unspool.codec.staged import StagedCodec
from unspool.common.devices import to_host


@pytest.fixture(scope="module")
def other_codec(device, tmp_path_factory):
    """Weights that are not shipped."""
    folder = shutil.copytree(SHIPPED, tmp_path_factory.mktemp("other") / "checkpoint")
    with np.load(folder / "entropy.npz") as archive:
        arrays = dict(archive)
    arrays["weight0"].flat[0] ^= 1
    np.savez(folder / "entropy.npz", **arrays)
    return StagedCodec(folder, device)


def test_a_mixed_batch_comes_back_in_order(codec, other_codec, monkeypatch):
    monkeypatch.setattr("unspool.codec.batches.PLAN_PLANES", 2)
    pictures = [photograph(30 + seed, 40, seed) for seed in range(8)]
    encoders = [codec.encode, other_codec.encode, lambda picture: codec.encode(picture, max_error=0)]
    files = [encoders[kind](picture) for kind, picture in zip([0, 1, 2, 0, 2, 0, 0, 1], pictures, strict=True)]
    regions = [(1, 2, 20 + number, 30) for number in range(8)]
    plans = pickle.loads(pickle.dumps(list(plan_batch(other_codec.checkpoint, files, regions, device=codec.device))))
    for images in (other_codec.decode_batch(files, regions), other_codec.decode_planned(plans)):
        for image, file, region in zip(images, files, regions, strict=True):
            assert largest_difference(image, other_codec.decode(file, region)) <= 1
    assert largest_difference(images[2], pictures[2][1:23, 2:32]) == 0
    with pytest.raises(WeightsError, match="input 1 was made with other weights"):
        codec.decode_batch(files)
    with pytest.raises(WeightsError, match="input 1"):
        other_codec.expand([files[1], files[0]])


def test_planning_reads_only_one_file_ahead(codec, data):
    plans = plan_batch(codec.checkpoint, [data, data, b"not yet read"])
    assert not next(plans).plan.ends_batch
    with pytest.raises(InputError, match="input 2"):
        next(plans)


def test_a_small_file_has_a_small_header(codec):
    data = codec.encode(photograph(224, 224))
    assert len(data) - len(parse(data, "").tile(0)) == 42


def test_what_the_bands_mean_and_the_tags_are_kept(codec):
    image, tags = photograph(20, 30), {270: (2, b"words\0"), 34675: (7, bytes(range(256)) * 9)}
    for max_error in (None, 0):
        data = codec.encode(image, max_error=max_error, meaning=BandMeaning("lab"), tags=tags)
        assert (codec.verify(data).meaning, read_tags(data)) == (BandMeaning("lab"), tags)
    assert read_header(codec.encode(image)).meaning == BandMeaning("rgb")
    with pytest.raises(InputError, match="unreadable metadata"):
        read_tags(rewritten(codec.encode(image), chunks=[(b"tags", b"\xff")]))


@pytest.mark.parametrize("nodata", [0, 1500, 65535])
def test_the_learned_method_keeps_nodata(codec, nodata):
    image = photograph(50, 70).astype(np.uint16) * 4 + 1000
    image[10:30, 5:41] = image[45, 60, 1] = nodata
    data = codec.encode(image, 5, nodata=nodata)
    decoded = to_host(codec.decode(data))
    assert np.array_equal(decoded == nodata, image == nodata) and psnr(image, decoded, 1020) > 28
    assert np.array_equal(to_host(codec.decode(data, (25, 33, 25, 30))) == nodata, image[25:, 33:63] == nodata)
    canvas = codec.expand([data])
    with codec._backend.active():
        blocks = codec._backend.synthesize(*canvas)
    assert np.array_equal(to_host(codec.assemble([data], blocks)[0]) == nodata, image == nodata)


@pytest.mark.parametrize(
    "option",
    [
        {"tune": "ssim"},
        {"effort": 0},
        {"effort": 1.5},
        {"max_error": -1},
        {"max_error": 0.5},
        {"max_error": True},
        {"nodata": 256},
        {"nodata": float("nan")},
        {"meaning": "rgb"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(codec, option):
    with pytest.raises(InputError, match=f"{next(iter(option))} is"):
        codec.encode(photograph(8, 8), **option)


def test_a_cpu_codec_works_in_a_forked_child():
    codec, image = Codec(device="cpu"), photograph(40, 300)

    def round_trips():
        return [codec.decode(codec.encode(image, max_error=bound)) for bound in (None, 0)]

    expected, context = round_trips(), multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(round_trips()), daemon=True)
    child.start()
    assert np.array_equal(results.get(timeout=120), expected)
    child.join()
