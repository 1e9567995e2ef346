"""Finding the shards that a path, URL or pattern stands for."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from unspool.common.errors import InputError
from unspool.loading.data import packed
from unspool.loading.data.samples import NO_LABEL, has_image_extension
from unspool.loading.data.shards import SHARD_SUFFIXES, TAR_SUFFIXES, FolderShard, Shard, SquirrelShard, TarShard
from unspool.loading.data.volumes import Volume, locate

Location: TypeAlias = str | os.PathLike[str]
Locations: TypeAlias = Location | Iterable[Location]
FILES_PER_FOLDER_SHARD = 512


@dataclass
class Catalog:
    shards: list[Shard]
    classes: list[str] = field(default_factory=list)
    outside_classes: list[str] = field(default_factory=list)  # files that lie beside the class folders


def find_shards(
    data: Locations, storage_options: Mapping[str, Any] | None = None, *, any_extension: bool = False
) -> Catalog:
    locations = list(data) if isinstance(data, list | tuple) or hasattr(data, "__next__") else [data]  # type: ignore[arg-type]
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        raise InputError(f"data is {data!r:.80}; give a path, a URL or a pattern, or a list of them.")
    urls = [url for location in locations for url in _expand_range(os.fspath(location))]  # type: ignore[arg-type]
    parts = [_find(url, storage_options, any_extension) for url in urls]
    for url, part in zip(urls, parts, strict=True):
        if part.classes != parts[0].classes:
            raise InputError(f"{url} and {urls[0]} have different classes, so their labels disagree. Load them apart.")
    return Catalog(
        [shard for part in parts for shard in part.shards],
        parts[0].classes,
        [file for part in parts for file in part.outside_classes],
    )


def _expand_range(url: str) -> list[str]:
    """WebDataset's `train-{000..127}.tar`."""
    match = re.search(r"\{([0-9]+)\.\.([0-9]+)\}", url)
    if not match or os.path.lexists(url):
        return [url]
    first, last = int(match[1]), int(match[2])
    if first > last:
        raise InputError(f"{url}: the range {match[0]} is empty. Put the smaller number first.")
    tails = _expand_range(url[match.end() :])
    return [f"{url[: match.start()]}{n:0{len(match[1])}d}{tail}" for n in range(first, last + 1) for tail in tails]


def _find(url: str, storage_options: Mapping[str, Any] | None, any_extension: bool) -> Catalog:
    volume, path = locate(url, storage_options)
    if "*" in path and not (volume.is_local and Path(path).exists()):
        matches = [match for match in sorted(volume.filesystem.glob(path)) if _is_archive(match)]
        if not matches:
            raise InputError(f"{url} matches no .tar, .tar.gz, .tgz or .gz shard. Check the pattern.")
        return Catalog([_archive(volume, match) for match in matches])
    if volume.is_local and not Path(path).exists():
        raise InputError(f"{url} does not exist. Check the path.")
    if _is_archive(path) and not (volume.is_local and Path(path).is_dir()):
        return Catalog([_archive(volume, path)])
    return _find_in_folder(volume, path.rstrip("/") or "/", any_extension)


def _is_archive(path: str) -> bool:
    return _without_query(path).lower().endswith(SHARD_SUFFIXES)


def _without_query(path: str) -> str:
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def _archive(volume: Volume, path: str) -> Shard:
    return (TarShard if _without_query(path).lower().endswith(TAR_SUFFIXES) else SquirrelShard)(volume, path)


def _find_in_folder(volume: Volume, folder: str, any_extension: bool) -> Catalog:
    name = volume.display_name(folder)
    tree = dict(volume.walk(folder))
    top = tree.pop("", [])
    if packed.MANIFEST in top:
        data = volume.read(f"{folder}/{packed.MANIFEST}")
        if manifest := packed.parse_record(data, f"{name}/{packed.MANIFEST}", shards=int, classes=list):
            return _packed_catalog(volume, folder, manifest, set(top))
    archives = list(filter(_is_archive, top))
    has_classes = any(has_image_extension(file) for files in tree.values() for file in files)
    if archives and has_classes:
        raise InputError(
            f"{name} holds both class folders and shards such as {archives[0]}. "
            "Move the shards out, or select them with a pattern such as *.tar."
        )
    if archives:
        return Catalog([_archive(volume, f"{folder}/{archive}") for archive in archives])

    def wanted(files: list[str]) -> list[str]:
        return files if any_extension else list(filter(has_image_extension, files))

    if has_classes or (any(map(wanted, tree.values())) and not any(map(has_image_extension, top))):
        classes = sorted({parent.partition("/")[0] for parent in tree})
        labels = {name: label for label, name in enumerate(classes)}
        files = [
            (f"{parent}/{file}", labels[parent.partition("/")[0]])
            for parent in sorted(tree, key=lambda parent: parent.partition("/"))  # ImageFolder's order
            for file in wanted(tree[parent])
        ]
        outside = [f"{name}/{file}" for file in filter(has_image_extension, top)]
    else:
        classes, files, outside = [], [(file, NO_LABEL) for file in wanted(top)], []
    if not files:
        raise InputError(f"{name} holds no images or shards. Give a folder of class folders, of images or of shards.")
    return Catalog(split_files(volume, folder, files, FILES_PER_FOLDER_SHARD), classes, outside)


def split_files(volume: Volume, folder: str, files: list[tuple[str, int]], size: int) -> list[Shard]:
    return [FolderShard(volume, folder, files[start : start + size]) for start in range(0, len(files), size)]


def _packed_catalog(volume: Volume, folder: str, manifest: dict[str, Any], present: set[str]) -> Catalog:
    shards: list[Shard] = []
    for name in map(packed.shard_name, range(manifest["shards"])):
        if name not in present:
            raise InputError(
                f"{volume.display_name(folder)} is incomplete: {name} is missing. Run `unspool pack` again to "
                "finish it, or load the shards that are there with the pattern *.tar."
            )
        shards.append(packed.PackedShard(volume, f"{folder}/{name}"))
    return Catalog(shards, manifest["classes"])
