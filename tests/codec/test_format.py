"""Files in golden/ were written by a release. They must decode to the same pictures for ever: never regenerate one."""

import hashlib
import json
from pathlib import Path

import pytest
import tifffile

from tests.codec import specification
from tests.codec.files import rewritten, symbols
from tests.pictures import largest_difference
from unspool.codec import read_header
from unspool.codec.learned.checkpoint import shipped_checkpoint

GOLDEN = Path(__file__).parent / "golden"
SYMBOL_HASHES = json.loads((GOLDEN / "symbols.json").read_text())


def golden(name):
    """The file, its picture, and two 8-bit levels in its own units."""
    data = (GOLDEN / f"{name}.nic").read_bytes()
    ranges = read_header(data).ranges
    return data, tifffile.imread(GOLDEN / f"{name}.tif"), 2 * (max(ranges) - min(ranges)) / 255


@pytest.mark.parametrize("name", SYMBOL_HASHES)
def test_golden_files_decode(codec, name):
    data, picture, tolerance = golden(name)
    assert hashlib.sha256(symbols(codec, data).astype("<i2").tobytes()).hexdigest() == SYMBOL_HASHES[name]
    assert largest_difference(codec.decode(data), picture) <= tolerance


@pytest.mark.parametrize("name", SYMBOL_HASHES)
def test_the_writer_lays_files_out_as_before(name):
    data = golden(name)[0]
    assert rewritten(data) == data


@pytest.mark.parametrize("name", SYMBOL_HASHES)
def test_the_specification_is_enough_to_decode(name):
    data, picture, tolerance = golden(name)
    folder = shipped_checkpoint(read_header(data).identity).folder
    assert largest_difference(specification.decode(data, folder), picture) <= tolerance
