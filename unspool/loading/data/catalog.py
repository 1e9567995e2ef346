"""Finding the shards that a path, URL or pattern stands for."""

import os
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from unspool.common.errors import InputError
from unspool.loading.data import packed
from unspool.loading.data.patterns import expand_braces, matching_files
from unspool.loading.data.samples import NO_LABEL, has_image_extension
from unspool.loading.data.shards import SHARD_SUFFIXES, TAR_SUFFIXES, FolderShard, Shard, SquirrelShard, TarShard
from unspool.loading.data.volumes import Volume, locate

Location: TypeAlias = str | os.PathLike[str]
Locations: TypeAlias = Location | Iterable[Location]
FILES_PER_FOLDER_SHARD = 512
_SPLIT = re.compile(r"(?<![a-z])(train(ing|val)?|val(id|idation)?|test(ing)?|dev|eval)(?![a-z])", re.IGNORECASE)
_MASKS = re.compile(r"(?<![a-z])(masks?|labels?|annotations?|gt(fine)?|ground.?truth)(?![a-z])|^seg", re.IGNORECASE)
_IMAGES = re.compile(r"images?|imgs?|photos?|rgb|input|frames", re.IGNORECASE)


@dataclass
class Catalog:
    shards: list[Shard]
    classes: list[str] = field(default_factory=list)
    outside_classes: list[str] = field(default_factory=list)  # files that lie beside the class folders
    doubts: list[str] = field(default_factory=list)  # signs that these are not the samples or labels that were meant
    in_source_order: bool = False  # which may be by class, so that shuffling a few shards at a time is not enough

    def outside_doubts(self) -> list[str]:
        if not self.outside_classes:
            return []
        return [
            f"{_some(self.outside_classes)} left out for lying beside class folders ({some_names(self.classes)}). "
            "Move each into a class, or move the folders away."
        ]

    def warn(self) -> "Catalog":
        for doubt in (*self.doubts, *self.outside_doubts()):
            warnings.warn(doubt, stacklevel=4)
        return self


def find_shards(
    data: Locations, storage_options: Mapping[str, Any] | None = None, *, any_extension: bool = False
) -> Catalog:
    locations = list(data) if isinstance(data, list | tuple) or hasattr(data, "__next__") else [data]  # type: ignore[arg-type]
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        raise InputError(f"data is {data!r:.80}; give a path, a URL or a pattern, or a list of them.")
    urls = [url for location in locations for url in expand_braces(os.fspath(location))]  # type: ignore[arg-type]
    parts = [_find(url, storage_options, any_extension) for url in urls]
    for url, part in zip(urls, parts, strict=True):
        if part.classes != parts[0].classes:
            raise InputError(f"{url} and {urls[0]} have different classes, so their labels disagree. Load them apart.")
    return Catalog(
        [shard for part in parts for shard in part.shards],
        parts[0].classes,
        [file for part in parts for file in part.outside_classes],
        [doubt for part in parts for doubt in part.doubts],
        any(part.in_source_order for part in parts),
    )


def _find(url: str, storage_options: Mapping[str, Any] | None, any_extension: bool) -> Catalog:
    volume, path = locate(url, storage_options)
    if "*" in path and not (volume.is_local and Path(path).exists()):
        matches = list(filter(_is_archive, matching_files(volume, path)))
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
    if volume.is_local and not Path(path).exists():
        raise InputError(f"{path} is a link to nothing. Mend or remove it.")
    return (TarShard if _without_query(path).lower().endswith(TAR_SUFFIXES) else SquirrelShard)(volume, path)


def _find_in_folder(volume: Volume, folder: str, any_extension: bool) -> Catalog:
    name = volume.display_name(folder)
    tree = dict(volume.walk(folder))
    top = tree.pop("")
    if packed.MANIFEST in top:
        data = volume.read(f"{folder}/{packed.MANIFEST}")
        if manifest := packed.parse_record(data, f"{name}/{packed.MANIFEST}", shards=int, classes=list):
            return _packed_catalog(volume, folder, manifest, set(top))
    archives, loose = list(filter(_is_archive, top)), list(filter(has_image_extension, top))
    deeper = [f"{name}/{parent}/{file}" for parent, files in tree.items() for file in files if _is_archive(file)]
    has_classes = any(has_image_extension(file) for files in tree.values() for file in files)
    if archives and (has_classes or len(loose) > len(archives)):
        raise InputError(
            f"{name} holds both {'class folders' if has_classes else 'images'} and shards such as {archives[0]}. "
            "Move the shards out, or select them with a pattern such as *.tar."
        )
    if archives:
        unread = [*(f"{name}/{file}" for file in loose), *deeper]
        doubts = [f"{_some(unread)} left out, because only the shards directly in {name} are read."] if unread else []
        return Catalog(
            [_archive(volume, f"{folder}/{file}") for file in archives], doubts=doubts + split_doubts(archives)
        )
    if deeper and not (has_classes or loose):
        raise InputError(f"{name} has shards only in its folders, such as {deeper[0]}. Give the folder that is meant.")

    def wanted(files: list[str]) -> list[str]:
        return files if any_extension else list(filter(has_image_extension, files))

    if has_classes or (any(map(wanted, tree.values())) and not loose):
        _refuse_lost_classes(volume, folder, top)
        classes = sorted({parent.partition("/")[0] for parent in tree})
        labels = {name: label for label, name in enumerate(classes)}
        files = [
            (f"{parent}/{file}", labels[parent.partition("/")[0]])
            for parent in sorted(tree, key=lambda parent: parent.partition("/"))  # ImageFolder's order
            for file in wanted(tree[parent])
        ]
        outside, doubts = [f"{name}/{file}" for file in loose], _class_doubts(name, classes, tree)
    else:
        classes, files, outside, doubts = [], [(file, NO_LABEL) for file in wanted(top)], [], []
    if not files:
        raise InputError(f"{name} holds no images or shards. Give a folder of class folders, of images or of shards.")
    if deeper and not any_extension:
        doubts.append(f"{_some(deeper)} left out, because {name} is read as a folder of images.")
    return Catalog(split_files(volume, folder, files, FILES_PER_FOLDER_SHARD), classes, outside, doubts)


def _refuse_lost_classes(volume: Volume, folder: str, files: list[str]) -> None:
    for file in files:
        if volume.is_local and not has_image_extension(file) and not Path(folder, file).exists():
            raise InputError(
                f"{folder}/{file} is a link to nothing. If it is a class, the labels after it would shift. "
                "Mend or remove it."
            )


def _class_doubts(name: str, classes: list[str], tree: dict[str, list[str]]) -> list[str]:
    doubts = []
    filled = {parent.partition("/")[0] for parent, files in tree.items() if any(map(has_image_extension, files))}
    if empty := [folder for folder in classes if folder not in filled]:
        doubts.append(f"{name} has folders with no images, which still take a label each: {some_names(empty)}.")
    splits = list(filter(_SPLIT.search, classes))
    if 2 * len(splits) >= len(classes):
        doubts.append(
            f"The classes of {name} look like splits: {some_names(splits)}. "
            f"Every image is labelled by its split. Give one split instead, such as {name}/{splits[0]}."
        )
    elif len(classes) <= 6 and (masks := _mask_folder(classes, tree)):
        doubts.append(
            f"The classes of {name} look like images and their masks: {some_names(classes)}. The masks are taken for "
            f"images of a class of their own. To pair them, pack the images' folder with --masks {name}/{masks}."
        )
    return doubts


def _mask_folder(classes: list[str], tree: dict[str, list[str]]) -> str | None:
    """One named like masks, beside one that is named like images or has the same file names."""
    stems: dict[str, set[str]] = {name: set() for name in classes}
    for parent, files in tree.items():
        stems[parent.partition("/")[0]].update(file.partition(".")[0] for file in files)
    for masks in filter(_MASKS.search, classes):
        others = [other for other in classes if other != masks]
        if any(_IMAGES.search(other) or stems[other] == stems[masks] for other in others):
            return masks
    return None


def split_doubts(files: list[str]) -> list[str]:
    splits = sorted({match[0].lower() for match in map(_SPLIT.search, files) if match})
    if len(splits) < 2:
        return []
    return [
        f"The shards look like several splits, read as one: {some_names(splits)}. Select one, as in '*{splits[0]}*'."
    ]


def _some(files: Collection[str]) -> str:
    first = next(iter(files))
    return f"{first} is" if len(files) == 1 else f"{len(files):,} files such as {first} are"


def some_names(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def split_files(volume: Volume, folder: str, files: list[tuple[str, int]], size: int) -> list[Shard]:
    return [FolderShard(volume, folder, files[start : start + size]) for start in range(0, len(files), size)]


def _packed_catalog(volume: Volume, folder: str, manifest: dict[str, Any], present: set[str]) -> Catalog:
    shards: list[Shard] = []
    where = volume.display_name(folder)
    if not manifest["shards"]:
        raise InputError(f"{where} is incomplete: unspool.pack has not finished writing it. Let it, or call it again.")
    for name in map(packed.shard_name, range(manifest["shards"])):
        if name not in present:
            raise InputError(
                f"{where} is incomplete: {name} is missing. Run `unspool pack` again to "
                "finish it, or load the shards that are there with the pattern *.tar."
            )
        present.remove(name)
        shards.append(packed.PackedShard(volume, f"{folder}/{name}"))
    added = [f"{where}/{file}" for file in sorted(present) if _is_archive(file) or has_image_extension(file)]
    doubts = [f"{_some(added)} left out, because {packed.MANIFEST} lists only what was packed."] if added else []
    return Catalog(shards, manifest["classes"], doubts=doubts, in_source_order=manifest.get("in_source_order") is True)
