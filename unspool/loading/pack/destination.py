"""The folder that a pack is written to, which several jobs may share, and which any of them may find half done."""

import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unspool.codec import EncodeOptions
from unspool.codec.learned.checkpoint import shipped_checkpoint
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool.loading.data import packed
from unspool.loading.data.catalog import Location
from unspool.loading.data.locks import lock_file
from unspool.loading.pack.converting import Tally
from unspool.loading.pack.options import PackOptions

Record = dict[str, Any]
_FIRST_MANIFESTS_IMPLY = {"tune": "psnr", "effort": 1, "max_error": None, "max_side": None}
_RECEIPT_FIELDS = {
    "source": str,
    "bytes": int,
    "samples": int,
    "source_bytes": int,
    "nic_bytes": int,
    "psnr_images": int,
    "psnr_sum_db": float,
    "psnr_min_db": float,
    "left_out": list,
}


def settings(options: PackOptions, encoding: EncodeOptions, weights: str) -> Record:
    """The part of the manifest that says how images are converted."""
    is_learned = encoding.max_error is None
    return {
        "max_error": None if encoding.max_error is None else int(encoding.max_error),
        "tune": encoding.tune if is_learned else None,
        "quality": float(encoding.quality) if is_learned else None,
        "effort": int(encoding.effort),
        "keep_bands": options.keep_bands,
        "max_side": options.max_side,
        "fields": [options.image_field, options.label_field],
        "weights": weights if is_learned else None,
    }


class Destination:
    def __init__(self, location: Location) -> None:
        if "://" in os.fspath(location):
            raise InputError(f"{location} is a URL, where writes cannot be atomic. Pack to a folder and upload that.")
        self.folder = Path(location).expanduser().resolve()
        self._manifest_path = self.folder / packed.MANIFEST

    def manifest(self) -> Record | None:
        path = self._manifest_path
        return packed.parse_record(path.read_bytes(), str(path), shards=int) if path.is_file() else None

    def write_manifest(self, manifest: Record) -> None:
        packed.write_record(self._manifest_path, manifest)

    @contextmanager
    def lock(self, name: str, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with lock_file(self.folder / f".lock-{name}", on_wait):
            yield

    def existing_manifest(self) -> Record | None:
        """None for an empty folder. Call it with the manifest's lock held."""
        existing = self.manifest()
        if existing is None and any(not path.name.startswith((".", "lost+found")) for path in self.folder.iterdir()):
            raise InputError(
                f"{self.folder} holds files that `unspool pack` did not write. Choose a new or empty folder."
            )
        return existing

    def claim(self, manifest: Record, *, with_shipped_weights: bool) -> None:
        """Write the manifest, or check that the one there describes the same job."""
        with self.lock("manifest"):
            if (existing := self.existing_manifest()) is None:
                self.write_manifest(manifest)
                return
        existing = _FIRST_MANIFESTS_IMPLY | existing
        # Files of any shipped weights decode together, so the current ones may finish what earlier ones began.
        if with_shipped_weights and manifest["weights"] and shipped_checkpoint(str(existing.get("weights"))):
            existing["weights"] = manifest["weights"]
        for name, value in manifest.items():
            if existing.get(name) != value:
                raise InputError(
                    f"{self.folder} was packed with {name} {existing.get(name)!r:.70}, and this run has {value!r:.70}. "
                    "Resume with the same files and options, or choose a new folder."
                )

    def _paths(self, number: int) -> tuple[Path, Path]:
        name = packed.shard_name(number)
        return self.folder / name, self.folder / packed.receipt_name(name)

    def receipt(self, number: int, source: Record) -> Record | None:
        """That of a whole shard made from these files, or else None. The first receipts hold only sizes."""
        tar, path = self._paths(number)
        if not (path.exists() and tar.exists()):
            return None
        receipt = packed.parse_record(path.read_bytes(), str(path), **_RECEIPT_FIELDS)
        if not receipt or receipt["bytes"] != tar.stat().st_size:
            return None
        return receipt if all(receipt.get(name, value) == value for name, value in source.items()) else None

    def remove_shard(self, number: int) -> bool:
        """Whether there was one."""
        found = [path for path in self._paths(number) if path.exists()]
        for path in found:
            path.unlink()
        return bool(found)

    def write_shard(self, number: int, source: Record, fill: Callable[[tarfile.TarFile], Tally]) -> Record:
        """Call it with a lock held that covers this shard. Gives the receipt."""
        tar, receipt_path = self._paths(number)
        for remains in (receipt_path, *self.folder.glob(f".*{tar.stem}.*")):
            remains.unlink(missing_ok=True)
        with atomic_output(tar) as temporary:
            # DALI's reader understands GNU long names, but not the PAX records that tarfile writes by default.
            with tarfile.open(temporary, "w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
                tally = fill(archive)
            with temporary.open("rb") as written:
                os.fsync(written.fileno())  # or a power cut could leave a receipt for an empty tar
        receipt = source | {"bytes": tar.stat().st_size} | tally.record()
        packed.write_record(receipt_path, receipt)
        return receipt
