"""Fuzz the shard parsers. Any input must be read, or refused with InputError.

python -m tests.loading.fuzz_shards CORPUS_FOLDER -max_total_time=600
"""

import contextlib
import gzip
import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import atheris
import msgpack
import numpy as np
from nvidia.dali.types import BatchInfo

with atheris.instrument_imports(include=["unspool.loading"]):
    from unspool import InputError
    from unspool.loading.shard_source import ShardSource

MOST_STEPS = 4


def tar(form, name="a"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for path, content in ((f"{name}.jpg", b"image"), (f"{name}.cls", b"7"), ("b.jpg", b""), ("b.cls", b"8")):
            member = tarfile.TarInfo(path)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        return file.getvalue() + bytes(1024)


def with_checksums(data):
    """Or else nearly every change to a tar header would be turned away before it was parsed."""
    blocks = [bytearray(data[start : start + 512]) for start in range(0, len(data), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b" " * 8
            block[148:156] = b"%06o\0 " % sum(block)
    return b"".join(blocks)


def record(**content):
    return json.dumps({"format": "unspool-shards", "version": 1, **content}).encode()


ARRAY = {b"nd": True, b"type": "<u2", b"kind": b"", b"shape": [1, 2], b"data": np.arange(2, dtype="<u2").tobytes()}
SCALAR = {b"nd": False, b"type": "<i8", b"data": bytes(8)}
SQUIRREL = b"".join(map(msgpack.packb, [{"image": ARRAY, "label": SCALAR}, {"image": "é", "label": [1, 2.5], 3: {}}]))
TAR = tar(tarfile.USTAR_FORMAT)
PACKED = {
    "dataset.json": record(shards=1, classes=["a"]),
    "shard-000000.json": record(samples=2, bytes=len(TAR)),
    "shard-000000.tar": TAR,
}
# An input's first byte picks the file that the rest becomes, its neighbours, and what is done to it first.
TARGETS = [
    ("a.tar", {}, with_checksums, [TAR, tar(tarfile.GNU_FORMAT, "n" * 120), tar(tarfile.PAX_FORMAT, "é")]),
    ("a.tar.gz", {}, bytes, [gzip.compress(TAR, mtime=0)]),
    ("a.gz", {}, gzip.compress, [SQUIRREL]),
    *((name, PACKED, with_checksums, [content]) for name, content in PACKED.items()),
]
SEEDS = [bytes([number]) + seed for number, (*_, seeds) in enumerate(TARGETS) for seed in seeds]


def read(data):
    """Return how many samples were read."""
    name, neighbours, prepare, _ = TARGETS[data[0] % len(TARGETS)]
    count = 0
    with tempfile.TemporaryDirectory() as folder:
        for file, content in (neighbours | {name: prepare(data[1:])}).items():
            Path(folder, file).write_bytes(content)
        with contextlib.suppress(InputError, StopIteration):
            source = ShardSource(folder, 2, fields=("image", "label", "__key__"), check=False, on_error="skip")
            for step in range(MOST_STEPS):
                count += len(source(BatchInfo(step, 0))[0])
    return count


def check(data):
    if data:
        read(data)


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS):
        assert read(seed) == 2, f"seed {number} is not a valid shard"
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
