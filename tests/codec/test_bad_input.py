import json
import shutil

import numpy as np
import pytest

from tests.codec.files import hostile, resealed, rewritten, tiles_holding
from tests.pictures import largest_difference, photograph
from unspool import Codec, InputError, SetupError
from unspool.codec import load_checkpoint
from unspool.codec.batches import plan_together
from unspool.codec.learned.checkpoint import FILES, SHIPPED
from unspool.common.devices import gpu_count


@pytest.mark.parametrize("version", [1, 2])
def test_every_truncation_is_named(codec, data, version):
    data = rewritten(data, version=version)
    for length in [*range(1, 100), len(data) // 2, len(data) - 1]:
        with pytest.raises(InputError, match="truncated"):
            codec.decode(data[:length])


@pytest.mark.parametrize("version", [1, 2])
def test_every_altered_byte_is_caught(codec, data, version):
    data = rewritten(data, version=version)
    for place in [*range(100), *range(100, len(data), 97)]:
        with pytest.raises(InputError, match=r"damaged|not a \.nic|truncated"):
            codec.decode(data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"\x89PNG\r\n" + data, r"not a \.nic file"),
        (lambda data: data + b"\0", "trailing bytes"),
        (lambda data: data[:4] + b"\3" + data[5:], "version 3"),
        (lambda data: rewritten(data, identity="ab" * 8), "other weights: abababababababab"),
        (lambda data: rewritten(data, lanes=3), "3 lanes"),
        (lambda data: rewritten(data, tile=100), "tile size 100"),
        (lambda data: rewritten(data, groups=b"\2"), "band groups"),
        (lambda data: rewritten(data, ranges=(9, 3) * 3), "value range"),
        (lambda data: rewritten(data, shape=(2**31, 2**31, 3)), "index too short"),
        (lambda data: rewritten(data, lambda tiles: [b"", tiles[1]]), "too short for its lanes"),
        (lambda data: rewritten(data, lambda tiles: [tiles[0][:-1], tiles[1]]), "valid stream"),
        (lambda data: rewritten(data, lambda tiles: tiles[::-1]), "valid stream"),
        (lambda data: resealed(data[:11] + b"\x20" + data[12:]), "sample type 32.*newer Unspool"),
        (lambda data: resealed(rewritten(data, version=1).replace(b"NIC\1\x08", b"NIC\1\x20")), "32-bit"),
        (lambda data: 7, "is a int"),
    ],
)
def test_a_bad_file_is_named_and_the_next_call_works(codec, data, spoil, message):
    expected = codec.decode(data)
    with pytest.raises(InputError, match=f"input 1.*{message}"):
        codec.decode_batch([data, spoil(data)])
    assert largest_difference(codec.decode(data), expected) == 0


@pytest.mark.parametrize("seed", range(12))
def test_hostile_tiles_with_valid_checksums(codec, data, seed):
    with pytest.raises(InputError, match="valid stream"):
        codec.decode_batch([data, hostile(data, seed)])


def test_an_extreme_file_does_not_touch_its_neighbours(codec, data):
    plan = plan_together(codec.checkpoint, [data])
    entropy = codec.checkpoint.entropy
    hyper = np.zeros((plan.tiles.cells, entropy.hyper_channels), np.int8)
    coded = tiles_holding(codec, plan.tiles, hyper, np.full((plan.tiles.latents, entropy.latent_channels), 32767, "i2"))
    extreme = rewritten(data, lambda _: coded)
    assert largest_difference(codec.decode_batch([extreme, data, extreme])[1], codec.decode(data)) <= 1


@pytest.mark.parametrize("version", [1, 2])
def test_unknown_chunks_are_skipped(codec, data, version):
    extended = rewritten(data, chunks=[(b"exif", b"later"), (b"note", b"")], version=version)
    assert largest_difference(codec.decode(extended), codec.decode(data)) == 0
    overrun = resealed(extended.replace(b"exif\x05", b"exif\x7f"))
    with pytest.raises(InputError, match="chunk"):
        codec.decode(overrun)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((4, 4), np.int16), "signed"),
        (np.zeros((4, 4), np.float32), "floating-point"),
        (np.zeros((4, 4), np.uint32), "uint32"),
        (np.zeros((4, 4), bool), "bool"),
        (np.zeros((0, 4), np.uint8), "shape"),
        (np.zeros((1, 4, 4, 3), np.uint8), "shape"),
        (np.zeros((1, 1, 600), np.uint8), "UNSPOOL_MAX_BANDS"),
        ([[1, 2]], "list"),
    ],
)
def test_encode_refuses(codec, image, message):
    with pytest.raises(InputError, match=message):
        codec.encode(image)


@pytest.mark.parametrize("quality", [0.99, 6.01, float("nan"), "3", None])
def test_bad_quality(codec, quality):
    with pytest.raises(InputError, match="quality"):
        codec.encode(photograph(8, 8), quality)


@pytest.mark.parametrize(
    "region", [(0, 0, 71, 1), (-1, 0, 5, 5), (0, 0, 0, 5), (0, 530, 1, 1), (1, 2, 3), (0, 0, 1.5, 2)]
)
def test_bad_region(codec, data, region):
    with pytest.raises(InputError, match="region"):
        codec.decode(data, region)


def test_limits_count_the_pixels_asked_for(codec, data, monkeypatch):
    monkeypatch.setenv("UNSPOOL_MAX_PIXELS", "1000")
    with pytest.raises(InputError, match="37,100 pixels, over the limit of 1,000"):
        codec.decode(data)
    assert codec.decode(data, (0, 0, 10, 100)).shape == (10, 100, 3)


def test_a_missing_file_and_a_lone_file_as_a_batch(codec, data, tmp_path):
    with pytest.raises(InputError, match=r"absent\.nic cannot be read"):
        codec.decode(tmp_path / "absent.nic")
    with pytest.raises(InputError, match="list of files"):
        codec.decode_batch(data)


def test_devices_are_never_swapped_silently():
    with pytest.raises(InputError, match="cuda"):
        Codec(device="cuda")
    if not gpu_count():
        with pytest.raises(SetupError, match="No NVIDIA GPU"):
            Codec(device="gpu")


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(SHIPPED, tmp_path / "checkpoint")


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_or_incomplete_checkpoint(copied, name):
    (copied / name).write_bytes((copied / name).read_bytes()[:90])
    with pytest.raises(InputError, match="cannot be used"):
        Codec(copied, "cpu").encode(photograph(8, 8))
    (copied / name).unlink()
    with pytest.raises(InputError, match=f"has no {name}"):
        load_checkpoint(copied)


def test_a_checkpoint_from_a_later_release(copied):
    settings = json.loads((copied / "codec.json").read_text())
    (copied / "codec.json").write_text(json.dumps(settings | {"version": 3}))
    with pytest.raises(InputError, match="version 3"):
        load_checkpoint(copied)


def test_identity_follows_the_decoder_only(copied):
    np.save(copied / "rounding.npy", np.load(copied / "rounding.npy") * 0 + 0.5)
    assert load_checkpoint(copied).identity == load_checkpoint().identity
    arrays = dict(np.load(copied / "entropy.npz"))
    arrays["weight1"][0, 0, 0, 0] ^= 1
    np.savez(copied / "entropy.npz", **arrays)
    assert load_checkpoint(copied).identity != load_checkpoint().identity
