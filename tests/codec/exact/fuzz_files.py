"""Fuzz the container and the exact method. Any input must be read, or refused with InputError.

python -m tests.codec.exact.fuzz_files CORPUS_FOLDER -max_total_time=600

Numba checks every index, and so compiles everything afresh, unless NUMBA_BOUNDSCHECK is set to 0.
"""

import contextlib
import os
import sys
import tempfile
import zlib
from pathlib import Path

os.environ["UNSPOOL_MAX_PIXELS"] = "100000"
if os.environ.setdefault("NUMBA_BOUNDSCHECK", "1") == "1":
    os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp()

import atheris
import numpy as np

# Numba cannot compile instrumented code.
COMPILED = [f"unspool.codec.exact.{name}" for name in ("cpu", "layout", "model", "plan", "tables", "wavefront")]
COMPILED += ["unspool.codec.format.scanning", "unspool.common.addresses"]
with atheris.instrument_imports(include=["unspool"], exclude=COMPILED):
    from tests.codec.exact.hostile import with_model
    from tests.codec.files import resealed, rewritten
    from unspool import Codec, InputError
    from unspool.codec import read_tags
    from unspool.codec.format.bitstream import Header, parse, write
    from unspool.codec.format.scanning import scan_files

CODEC = Codec(device="cpu")
FILES = [path.read_bytes() for path in sorted((Path(__file__).parent / "golden").glob("*.nic"))]
LEARNED = write(
    Header((9, 70), np.dtype(np.uint8), 3, "ab" * 8, 0, 64, 1, b"\1", (0, 255)), [bytes(5), bytes(7)], [(b"note", b"a")]
)
SMALLEST = min((file for file in FILES if parse(file, "").tile(0)), key=len)


def decode(data):
    CODEC.decode(data, page=0)
    read_tags(data)


def with_tags(inflated):
    return rewritten(SMALLEST, chunks=[(b"tags", zlib.compress(inflated, 1, -15))])


def scan(data):
    """Whatever the scan accepts, the parser must accept too, and find the same tiles in."""
    if scanned := scan_files([LEARNED, data]):
        try:
            stream = parse(data, "")
        except InputError as error:
            raise AssertionError("only the parser refuses it") from error
        assert scanned.tiles[2:, 1:].T.tolist() == [np.diff(stream.offsets).tolist(), list(stream.checksums)]


TARGETS = [
    (lambda data: scan(resealed(data)), LEARNED),
    *((lambda data: decode(resealed(data)), file) for file in FILES),
    (lambda data: decode(with_model(SMALLEST, lambda _: data)), zlib.decompress(parse(SMALLEST, "").tile(0), -15)),
    (
        lambda data: decode(rewritten(SMALLEST, lambda tiles: [tiles[0], data, *tiles[2:]])),
        bytes(parse(SMALLEST, "").tile(1)),
    ),
    (lambda data: read_tags(with_tags(data)), b"\x8e\x02\x02\x03ab\0"),
]


def check(data):
    with contextlib.suppress(InputError):
        if data:
            TARGETS[data[0] % len(TARGETS)][0](data[1:])


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (target, seed) in enumerate(TARGETS):
        target(seed)
        (corpus / f"seed-{number}").write_bytes(bytes([number]) + seed)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
