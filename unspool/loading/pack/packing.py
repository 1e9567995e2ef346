"""Packing files: dividing a dataset into shards, sharing them out among jobs, and resuming.

The division depends only on the source, so jobs need not talk to each other: each takes every N-th shard. A shard's
receipt is written after its tar, and names the source files' sizes and dates. A later run keeps the shards whose
receipts still hold, and redoes the rest.
"""

import os
import posixpath
import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from unspool.common.devices import resolve_device
from unspool.common.errors import InputError
from unspool.loading.data.catalog import Catalog, Location, find_shards
from unspool.loading.data.dataset import Dataset, digest
from unspool.loading.data.samples import Sample
from unspool.loading.data.shards import FolderShard, Shard, TarShard
from unspool.loading.fields.shared_codec import shared_codec
from unspool.loading.order.seeding import permutation
from unspool.loading.pack.annotations import AnnotatedShard, Annotations, annotate
from unspool.loading.pack.converting import Converter, Read
from unspool.loading.pack.destination import Destination, Record, settings
from unspool.loading.pack.members import safe_key
from unspool.loading.pack.options import PackOptions
from unspool.loading.pack.parquet import find_parquet
from unspool.loading.pack.report import Report


def pack_files(source: Location, location: Location, options: PackOptions, *, keep_bands_is: str) -> Report:
    destination = Destination(location)
    # A pack from before there were tunes and annotations is finished as it was begun.
    is_first_format = "tune" not in (destination.manifest() or {"tune": None})
    catalog, unused = _catalog(os.fspath(source), options, annotated=not is_first_format)
    _check_apart(destination, catalog)
    for doubt in catalog.doubts:
        warnings.warn(doubt, stacklevel=2)
    codec = shared_codec(options.checkpoint, resolve_device(options.device))
    encoding = options.encoding(codec.checkpoint, default_tune="psnr" if is_first_format else "vision")
    manifest = {"shards": len(catalog.shards), "classes": catalog.classes} | settings(
        options, encoding, codec.checkpoint.identity
    )
    manifest |= {"source": digest(shard.contents() for shard in catalog.shards)}
    manifest |= {"in_source_order": True} if catalog.in_source_order and not is_first_format else {}
    destination.claim(manifest, with_shipped_weights=options.checkpoint is None)

    numbers, dataset = range(options.job, len(catalog.shards), options.jobs), Dataset(catalog)
    total = sum(map(dataset.count, numbers)) if dataset.is_folder else None
    receipts, reused, source_bytes, keys = [], 0, 0, _keys(catalog)
    with closing(dataset.cache), ThreadPoolExecutor(options.threads) as threads, progress_bar(total) as bar:
        converter = Converter(codec, options, encoding, threads, keep_bands_is=keep_bands_is)
        for done, number in enumerate(numbers):
            shard, reads = catalog.shards[number], partial(_reads, dataset, number, keys)
            with destination.lock(
                str(number), partial(bar.set_description, f"waiting for another job's shard {number}")
            ):
                bar.set_description(f"shard {done + 1} of {len(numbers)}", refresh=not done)
                fingerprint = _fingerprint(shard)
                receipt = destination.receipt(number, fingerprint)
                if receipt and receipt["left_out"]:
                    # Files are mended in ways that leave no trace, such as a change of permissions.
                    faults = converter.faults(reads(receipt.get("left_out_numbers")))
                    receipt = receipt | {"left_out": faults} if len(faults) == len(receipt["left_out"]) else None
                if receipt:
                    reused += 1
                    bar.update(receipt["samples"] + len(receipt["left_out"]))
                else:
                    receipt = destination.write_shard(
                        number, fingerprint, partial(converter.write, reads(), bar.update)
                    )
            receipts.append(receipt)
            is_one_file = not isinstance(shard, FolderShard)
            source_bytes += (shard.volume.size(shard.path) if is_one_file else None) or receipt["source_bytes"]
    return Report(receipts, reused, catalog.classes, [] if options.job else unused, source_bytes, encoding.max_error)


def progress_bar(total: int | None) -> tqdm:
    return tqdm(total=total, unit=" images", mininterval=0.1 if sys.stderr.isatty() else 10)


def _catalog(source: str, options: PackOptions, *, annotated: bool) -> tuple[Catalog, list[str]]:
    """With the reasons for leaving out files that are in none of its shards."""
    if source.lower().endswith(".json") and not options.coco:
        source, options = posixpath.dirname(source) or ".", replace(options, coco=source)
    catalog = find_parquet(source, options.label_field) or find_shards(source, any_extension=True)
    files, first = _files(catalog), catalog.shards[0]
    if not files:
        if options.masks or options.coco:
            raise InputError(f"--masks and --coco describe a folder of images, and {source} holds shards.")
        return catalog, []
    if any(shard.path != first.path for shard in catalog.shards):
        raise InputError(f"{first.name} is one of several folders. Pack one folder at a time.")
    found = Annotations.plain(catalog, files)
    found = annotate(found, first, options) if annotated else found
    # Dealt out at random, because loaders shuffle only a few shards at a time.
    files, size = [found.files[index] for index in permutation(len(found.files), "pack")], options.samples_per_shard
    if not files:
        raise InputError(f"{source} has no image to pack. {' '.join(found.unused[:3])}")
    parts = [files[start : start + size] for start in range(0, len(files), size)]
    shards: list[Shard] = [AnnotatedShard(first.volume, first.path, part, found.fields) for part in parts]
    return Catalog(shards, found.classes, doubts=found.doubts), found.unused


def _files(catalog: Catalog) -> list[tuple[str, int]]:
    return [file for shard in catalog.shards if isinstance(shard, FolderShard) for file in shard.files]


def _keys(catalog: Catalog) -> dict[str, str]:
    """A file's key is its path, without the extension unless that is all that tells it from another file."""
    stems = {file: posixpath.splitext(file)[0] for file, _ in _files(catalog)}
    uses = Counter(stems.values()) + Counter(file for file, stem in stems.items() if file != stem)
    return {file: stem if uses[stem] == 1 else file for file, stem in stems.items()}


def _reads(dataset: Dataset, shard: int, keys: dict[str, str], numbers: Iterable[int] | None = None) -> list[Read]:
    dataset.close_files()
    from_tar = isinstance(dataset.shards[shard], TarShard)

    def read(number: int) -> Sample:
        sample = dataset.sample(shard, number)
        if not from_tar:
            sample.key = safe_key(keys.get(sample.key, sample.key))
        return sample

    return [partial(read, number) for number in (range(dataset.count(shard)) if numbers is None else numbers)]


def _check_apart(destination: Destination, catalog: Catalog) -> None:
    for path in {Path(shard.path).resolve() for shard in catalog.shards if shard.volume.is_local}:
        if destination.folder.is_relative_to(path) or (path.is_file() and path.parent == destination.folder):
            raise InputError(f"{destination.folder} is, or is inside, the source. Choose a folder outside it.")


def _fingerprint(shard: Shard) -> Record:
    """Changes when a file is repaired or replaced, so that running again redoes its shard."""
    paths = [f"{shard.path}/{file}" for file, _ in shard.files] if isinstance(shard, FolderShard) else [shard.path]
    versions: list[tuple[int | None, object]] = [(None, None)] * len(paths)
    for number, path in enumerate(paths):
        with suppress(InputError):
            versions[number] = shard.volume.version(path)
    annotations = shard.annotation_versions() if isinstance(shard, AnnotatedShard) else []
    return {"source": digest(size for size, _ in versions), "modified": digest([*versions, *annotations])}
