"""`unspool pack`: dividing a dataset into shards, sharing them out among jobs, and resuming."""

import os
import posixpath
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from unspool.codec import load_checkpoint
from unspool.common.devices import resolve_device
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool.loading.data import packed
from unspool.loading.data.catalog import Catalog, find_shards, split_files
from unspool.loading.data.dataset import Dataset, digest
from unspool.loading.data.samples import Sample
from unspool.loading.data.shards import FolderShard, Shard, TarShard
from unspool.loading.order.seeding import permutation
from unspool.loading.pack.converting import Converter, Tally
from unspool.loading.runtime.shared_codec import shared_codec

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


@dataclass(frozen=True)
class PackOptions:
    quality: float
    samples_per_shard: int
    keep_bands: bool
    image_field: str
    label_field: str
    checkpoint: str | None
    device: str
    threads: int
    job: int
    jobs: int


@dataclass
class Outcome:
    receipts: list[dict[str, Any]]  # of this job's shards
    reused: int
    outside_classes: list[str]


def pack(source: str, destination: str, options: PackOptions) -> Outcome:
    catalog = _mixed(find_shards(source, any_extension=True), options.samples_per_shard)
    folder = _check_destination(destination, catalog)
    codec = shared_codec(options.checkpoint, resolve_device(options.device))
    _claim(folder, _manifest(catalog, options))

    numbers = range(options.job, len(catalog.shards), options.jobs)
    sources = {number: _fingerprint(catalog.shards[number]) for number in numbers}
    receipts = {number: _valid_receipt(folder / packed.shard_name(number), sources[number]) for number in numbers}
    pending = [number for number in numbers if receipts[number] is None]
    dataset, keys = Dataset(catalog), _keys(catalog)
    total = sum(map(dataset.count, pending)) if dataset.is_folder else None
    with (
        closing(dataset.cache),
        ThreadPoolExecutor(options.threads) as threads,
        tqdm(total=total, unit=" images", mininterval=0.1 if sys.stderr.isatty() else 10, disable=not pending) as bar,
    ):
        fields = options.image_field, options.label_field
        converter = Converter(codec, options.quality, options.keep_bands, *fields, threads, 2 * options.threads)
        for done, number in enumerate(pending):
            bar.set_description(f"shard {done + 1} of {len(pending)}", refresh=not done)
            path = folder / packed.shard_name(number)
            _remove_remains(path)
            with atomic_output(path) as temporary:
                tally = converter.write(temporary, dataset.count(number), _reader(dataset, number, keys), bar.update)
                with temporary.open("rb") as written:
                    os.fsync(written.fileno())  # or a power cut could leave a receipt for an empty tar
            receipts[number] = receipt = _receipt(sources[number], path, tally)
            packed.write_record(Path(packed.receipt_name(str(path))), receipt)
    finished = [receipt for receipt in receipts.values() if receipt]
    return Outcome(finished, len(numbers) - len(pending), catalog.outside_classes if options.job == 0 else [])


def _files(catalog: Catalog) -> list[tuple[str, int]]:
    return [file for shard in catalog.shards if isinstance(shard, FolderShard) for file in shard.files]


def _mixed(catalog: Catalog, samples_per_shard: int) -> Catalog:
    """Deal a folder's files out at random, because loaders shuffle only a few shards at a time."""
    files, first = _files(catalog), catalog.shards[0]
    if not files:
        return catalog
    if any(shard.path != first.path for shard in catalog.shards):
        raise InputError(f"{first.name} is one of several folders. Pack one folder at a time.")
    files = [files[index] for index in permutation(len(files), "pack")]
    return replace(catalog, shards=split_files(first.volume, first.path, files, samples_per_shard))


def _keys(catalog: Catalog) -> dict[str, str]:
    """A file's key is its path, without the extension unless that is all that tells it from another file."""
    stems = {file: posixpath.splitext(file)[0] for file, _ in _files(catalog)}
    uses = Counter(stems.values()) + Counter(file for file, stem in stems.items() if file != stem)
    return {file: stem if uses[stem] == 1 else file for file, stem in stems.items()}


def _reader(dataset: Dataset, number: int, keys: dict[str, str]) -> Callable[[int], Sample]:
    dataset.close_all_but(())
    shard = dataset.open(number)
    from_tar = isinstance(dataset.shards[number], TarShard)

    def read(index: int) -> Sample:
        sample = shard.sample(index)
        if not from_tar:
            # WebDataset ends a key at its first dot, and skips what lies under a name like __this__.
            key = keys.get(sample.key, sample.key).replace("%", "%25").replace(".", "%2E")
            sample.key = "%5F" + key[1:] if key.startswith("__") else key
        return sample

    return read


def _check_destination(destination: str, catalog: Catalog) -> Path:
    if "://" in destination:
        raise InputError(f"{destination} is a URL, where writes cannot be atomic. Pack to a folder and upload that.")
    folder = Path(destination).expanduser().resolve()
    for path in {Path(shard.path).resolve() for shard in catalog.shards if shard.volume.is_local}:
        if folder.is_relative_to(path) or (path.is_file() and path.parent == folder):
            raise InputError(f"{destination} is, or is inside, the source. Choose a folder outside it.")
    return folder


def _manifest(catalog: Catalog, options: PackOptions) -> dict[str, Any]:
    return {
        "shards": len(catalog.shards),
        "classes": catalog.classes,
        "quality": options.quality,
        "keep_bands": options.keep_bands,
        "fields": [options.image_field, options.label_field],
        "weights": load_checkpoint(options.checkpoint).identity,
        "source": digest(shard.contents() for shard in catalog.shards),
    }


def _claim(folder: Path, manifest: dict[str, Any]) -> None:
    """Write the manifest, or check that the one there describes the same job."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / packed.MANIFEST
    # Listed first: a job running beside this one writes the manifest before anything else.
    names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")} - {"lost+found"}
    if not names:
        packed.write_record(path, manifest)
    existing = packed.parse_record(path.read_bytes(), str(path), shards=int) if path.exists() else None
    if existing is None:
        raise InputError(f"{folder} holds files that `unspool pack` did not write. Choose a new or empty folder.")
    for name, value in manifest.items():
        if existing.get(name) != value:
            raise InputError(
                f"{folder} was packed with {name} {existing.get(name)!r:.70}, and this run has {value!r:.70}. "
                "Resume with the same files and options, or choose a new folder."
            )


def _fingerprint(shard: Shard) -> str:
    """Changes when a file is repaired or replaced, so that running again redoes its shard."""
    paths = [f"{shard.path}/{file}" for file, _ in shard.files] if isinstance(shard, FolderShard) else [shard.path]
    sizes: list[int | None] = []
    for path in paths:
        try:
            sizes.append(shard.volume.size(path))
        except InputError:
            sizes.append(None)
    return digest(sizes)


def _valid_receipt(tar: Path, source: str) -> dict[str, Any] | None:
    path = Path(packed.receipt_name(str(tar)))
    if not (path.exists() and tar.exists()):
        return None
    receipt = packed.parse_record(path.read_bytes(), str(path), **_RECEIPT_FIELDS)
    return receipt if receipt and (receipt["source"], receipt["bytes"]) == (source, tar.stat().st_size) else None


def _remove_remains(tar: Path) -> None:
    Path(packed.receipt_name(str(tar))).unlink(missing_ok=True)
    for partial in tar.parent.glob(f".*{tar.stem}.*"):
        partial.unlink(missing_ok=True)


def _receipt(source: str, tar: Path, tally: Tally) -> dict[str, Any]:
    return {
        "source": source,
        "bytes": tar.stat().st_size,
        "samples": tally.samples,
        "source_bytes": tally.source_bytes,
        "nic_bytes": tally.nic_bytes,
        "psnr_images": len(tally.psnr_db),
        "psnr_sum_db": round(sum(tally.psnr_db, 0.0), 3),
        "psnr_min_db": round(min(tally.psnr_db, default=0.0), 3),
        "left_out": tally.left_out,
    }
