"""Files in golden/ must decode to the same samples for ever: never regenerate one."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from tests.codec.exact import specification
from tests.codec.exact.hostile import hostile, with_model
from tests.codec.exact.images import largest_error, measured
from tests.codec.files import rewritten
from unspool import InputError
from unspool.codec import BandMeaning, read_header, read_tags
from unspool.common.devices import to_host

GOLDEN = Path(__file__).parent / "golden"
SAMPLES = json.loads((GOLDEN / "samples.json").read_text())


def summary(image):
    return [list(image.shape), image.dtype.name, hashlib.sha256(image.tobytes()).hexdigest()]


@pytest.fixture(scope="module")
def data(cpu):
    return cpu.encode(measured((35, 50, 3), np.int16), max_error=0)


@pytest.mark.parametrize("name", SAMPLES)
def test_golden_files_decode(codec, name):
    assert summary(to_host(codec.decode(GOLDEN / name))) == SAMPLES[name]


@pytest.mark.parametrize("name", SAMPLES)
def test_the_specification_is_enough_and_the_writer_lays_files_out_as_before(name):
    data = (GOLDEN / name).read_bytes()
    assert summary(specification.decode(data)) == SAMPLES[name]
    assert rewritten(data) == data


def test_a_golden_header():
    header = read_header(GOLDEN / "stack-with-nodata.nic")
    assert (header.max_error, header.nodata, header.meaning) == (2, -993, BandMeaning("gray", 1, premultiplied=True))
    assert read_tags(GOLDEN / "stack-with-nodata.nic") == {270: (2, b"two pages\0"), 42113: (2, b"-993\0")}


def test_every_truncation_and_altered_byte_is_caught(codec, data):
    for place in [*range(40), *range(40, len(data), 331), len(data) - 1]:
        with pytest.raises(InputError, match=r"truncated|empty"):
            codec.decode(data[:place])
        with pytest.raises(InputError, match=r"damaged|not a \.nic"):
            codec.decode(data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :])


def test_hostile_files_are_refused_on_every_device_or_none(codec, cpu, data):
    def outcome(decoder, file):
        try:
            return summary(to_host(decoder.decode_batch([data, file])[1]))
        except InputError as error:
            assert "input 1 is damaged" in str(error)
            return None

    outcomes = [[outcome(decoder, hostile(data, seed)) for seed in range(36)] for decoder in (codec, cpu)]
    assert outcomes[0] == outcomes[1] and outcomes[0].count(None) >= 30 and not any(outcomes[0][1::2])
    assert largest_error(codec.decode(data), measured((35, 50, 3), np.int16)) == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: rewritten(data, lambda tiles: [b"", tiles[1]]), "tile 1 does not hold a valid stream"),
        (lambda data: rewritten(data, lambda tiles: [b"\xff", tiles[1]]), "does not inflate"),
        (lambda data: with_model(data, lambda model: model[:-1]), "ends early"),
        (lambda data: with_model(data, lambda model: model + b"\0"), "left over"),
        (lambda data: with_model(data, lambda model: bytes(2**20)), "does not end where it should"),
        (lambda data: with_model(data, lambda model: b"\xff" * 9), "too large"),
        (lambda data: rewritten(data, dtype=np.dtype(np.uint8)), "do not fit the sample type"),
        (lambda data: rewritten(data, tile=513), "tile size 513"),
        (lambda data: rewritten(data, nodata=40_000), "nodata 40000"),
        (lambda data: rewritten(data, shape=(2**31, 35, 50, 3)), "index too short"),
        (lambda data: rewritten(data, shape=(34, 50, 3)), "valid stream"),
    ],
)
def test_a_bad_file_is_named(codec, data, spoil, message):
    with pytest.raises(InputError, match=f"the input.*{message}"):
        codec.decode(spoil(data))


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint32, bool])
def test_other_types_are_refused(cpu, dtype):
    with pytest.raises(InputError, match=f"{np.dtype(dtype).name} samples, which .nic cannot hold"):
        cpu.encode(np.zeros((4, 4), dtype), max_error=0)


def test_pages_are_checked_and_count_towards_the_limit(cpu, monkeypatch):
    data = cpu.encode(measured((4, 10, 10, 1)), max_error=0)
    for page in (4, -1, 0.5):
        with pytest.raises(InputError, match="give a page from 0 to 3"):
            cpu.decode(data, page=page)
    monkeypatch.setenv("UNSPOOL_MAX_PIXELS", "399")
    with pytest.raises(InputError, match="400 pixels"):
        cpu.decode(data)
    assert cpu.decode(data, page=3).shape == (10, 10, 1)
