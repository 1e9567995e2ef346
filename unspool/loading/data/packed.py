"""The stored layout of a packed dataset: `dataset.json`, and a WebDataset tar and a JSON receipt for each shard."""

import json
import tarfile
import uuid
from pathlib import Path
from typing import Any

from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool.loading.data.shards import Census, TarShard

FORMAT = "unspool-shards"
VERSION = 1
MANIFEST = "dataset.json"


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def receipt_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".json"


def write_record(path: Path, content: dict[str, Any]) -> None:
    # Jobs on different machines write the manifest at once and may have the same process id.
    unique = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with atomic_output(unique) as temporary:
        temporary.write_text(json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=1) + "\n")
    unique.replace(path)


def parse_record(data: bytes, name: str, **required: type) -> dict[str, Any] | None:
    """The content of a manifest or receipt, or None if the file belongs to some other program."""
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        record = {"format": FORMAT, "version": VERSION} if FORMAT.encode() in data else None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        return None
    if record.get("version") != VERSION:
        raise InputError(
            f"{name} has format version {record.get('version')!r}, and this release reads {VERSION}. Upgrade Unspool."
        )
    for field, kind in required.items():
        value: Any = record.get(field)
        if type(value) is not kind or (isinstance(value, int) and value < 0):
            raise InputError(f"{name} is damaged: it has no valid {field!r}. Delete it and run `unspool pack` again.")
    return record


class PackedShard(TarShard):
    def receipt(self) -> dict[str, Any] | None:
        """None if it is missing or belongs to another tar. The tar is complete without it, only slower to count."""
        path = receipt_name(self.path)
        try:
            data = self.volume.read(path)
        except InputError:
            return None
        receipt = parse_record(data, self.volume.display_name(path), samples=int, bytes=int)
        if not receipt or receipt["bytes"] != self.volume.size(self.path):
            return None
        return receipt if receipt["samples"] * tarfile.BLOCKSIZE <= receipt["bytes"] else None

    def stated_labels(self) -> object:
        """The receipt's list, unless the tar has been written since, perhaps with other labels of the same size."""
        receipt = self.receipt() or {}
        if receipt and self.volume.is_local:
            tar, written = (Path(path).stat().st_mtime_ns for path in (self.path, receipt_name(self.path)))
            return receipt.get("labels") if tar <= written else None
        return receipt.get("labels")

    def stated_census(self) -> Census | None:
        receipt = self.receipt()
        return Census(receipt["samples"], bool(receipt.get("labelled"))) if receipt else None
