"""What a folder of images says about them besides their classes: in a table, in COCO's JSON or in other files."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unspool.common.errors import InputError
from unspool.loading.data.catalog import Catalog
from unspool.loading.data.samples import NO_LABEL, Sample, extension, has_image_extension
from unspool.loading.data.shards import FolderShard, Shard
from unspool.loading.data.volumes import Volume, locate
from unspool.loading.fields.selection import is_mask_name
from unspool.loading.pack.coco import read_coco
from unspool.loading.pack.members import GivenMask, text_field
from unspool.loading.pack.options import PackOptions
from unspool.loading.pack.tables import TABLES, Row, Table, read_table


class SideFile(NamedTuple):
    volume: Volume
    path: str
    is_mask: bool = False


class Missing(NamedTuple):
    reason: str


@dataclass
class AnnotatedShard(FolderShard):
    annotations: dict[str, dict[str, Any]]  # by file: values, SideFile or Missing

    def loose_sample(self, number: int, image: bytes | None = None) -> Sample:
        sample = super().loose_sample(number, image)
        for name, value in self.annotations.get(sample.key, {}).items():
            if isinstance(value, Missing):
                raise InputError(f"{sample.name} {value.reason}")
            if isinstance(value, SideFile):
                content = value.volume.read(value.path)
                value = GivenMask(content) if value.is_mask else content
            sample.fields[f"source.{name}" if name in sample.fields else name] = value
        return sample

    def annotation_versions(self) -> list[object]:
        def version(value: Any) -> object:
            with suppress(InputError):
                return value.volume.version(value.path) if isinstance(value, SideFile) else repr(value)
            return None

        return [
            {name: version(value) for name, value in self.annotations.get(file, {}).items()} for file, _ in self.files
        ]


@dataclass
class Annotations:
    files: list[tuple[str, int]]  # relative path, label
    classes: list[str]
    doubts: list[str]
    unused: list[str]  # why files were left out
    fields: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))

    @classmethod
    def plain(cls, catalog: Catalog, files: list[tuple[str, int]]) -> "Annotations":
        unused = [f"{path} is outside the class folders. Move it into one." for path in catalog.outside_classes]
        doubts = [*catalog.doubts, *catalog.outside_doubts()]
        return cls(files, catalog.classes, doubts, unused)


def annotate(found: Annotations, root: Shard, options: PackOptions) -> Annotations:
    volume, folder = root.volume, root.path
    top = volume.entries(folder)[1]
    tables = [name for name in top if name.lower() in TABLES]
    cocos = [f"{folder}/{name}" for name in top if name.lower().endswith(".coco.json")]  # as Roboflow exports it
    if len(tables) > 1 and not options.coco:
        raise InputError(f"{root.name} has both {tables[0]} and {tables[1]}. Remove the one that is out of date.")
    if options.coco:
        coco_volume, path = locate(os.fspath(options.coco), None)
        found = _from_table(found, root, read_coco(coco_volume.read(path), coco_volume.display_name(path)))
    elif tables:
        path = f"{folder}/{tables[0]}"
        found = _from_table(found, root, read_table(volume.read(path), volume.display_name(path), options.label_field))
    elif len(cocos) == 1:
        found = _from_table(found, root, read_coco(volume.read(cocos[0]), volume.display_name(cocos[0])))
    else:
        taken = _add_sidecars(found, root, [file for file, _ in found.files])
        if unread := [name for name in top if extension(name) in ("json", "jsonl", "csv") and name not in taken]:
            found.doubts.append(
                f"{root.name}/{unread[0]} is not read. If it describes the images, name it metadata.csv or "
                "metadata.jsonl, or pass it with --coco."
            )
    if options.masks:
        _add_masks(found, root, *locate(os.fspath(options.masks), None))
    return found


class _Names:
    """Finds a file by a name as people type it, where only one file can be meant."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = set(files)
        self._alike: dict[str, list[str]] = defaultdict(list)
        self._by_base_name: dict[str, list[str]] = defaultdict(list)
        for file in self._files:
            self._alike[_folded(file)].append(file)
            self._by_base_name[posixpath.basename(_folded(file))].append(file)

    def find(self, name: str) -> str | None:
        if name in self._files:
            return name
        matches = self._alike.get(_folded(name)) or self._by_base_name.get(_folded(name), [])
        return matches[0] if len(matches) == 1 else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(name.strip().replace("\\", "/"))).casefold()


def _from_table(found: Annotations, root: Shard, table: Table) -> Annotations:
    """The table, not the folders, says which images are samples."""
    everything = [f"{parent}/{file}".lstrip("/") for parent, files in root.volume.walk(root.path) for file in files]
    names, folder_labels = _Names(everything), dict(found.files)
    rows: dict[str, Row] = {}
    result = Annotations([], [], [], [])
    for row in table.rows:
        if (file := names.find(row.file)) is None:
            result.unused.append(f"{row.place} names {row.file!r}, which is not in {root.name}.")
        elif rows.setdefault(file, row)[1:] != row[1:]:
            raise InputError(f"{rows[file].place} and {row.place} both describe {file}. Keep one of them.")
    labels, result.classes, result.doubts = table.labels(list(rows.values()))
    # With no labels in the table, its images' folders are classes only if it uses more than one.
    by_folder = table.folders_may_label and not labels and len({folder_labels.get(file) for file in rows}) > 1
    if by_folder and rows.keys() <= folder_labels.keys():
        result.classes, result.doubts = found.classes, result.doubts + found.doubts
    used = set(rows)
    for number, (file, row) in enumerate(rows.items()):
        label, fields = (
            labels[number] if labels else folder_labels[file] if by_folder and result.classes else NO_LABEL,
            result.fields[file],
        )
        result.files.append((file, label if isinstance(label, int) else NO_LABEL))
        if not isinstance(label, int):
            fields["label"] = Missing(f"has no label in {row.place}. Give it one.") if label is None else label
        for name, value in row.values.items():
            if name.endswith("_file_name") and isinstance(value, str):  # Hugging Face's way to name further files
                name, other = name.removesuffix("_file_name"), names.find(value)
                used.add(other or "")
                fields |= (
                    _side_file(root, other, name)
                    if other
                    else {name: Missing(f"has no {name}: {value!r} is not there.")}
                )
            else:
                fields |= text_field(name, value) if isinstance(value, str) else {name: value}
    result.files.sort()
    sidecars = _add_sidecars(result, root, [file for file in everything if file not in used])
    unnamed = [file for file in everything if file not in used and file not in sidecars and has_image_extension(file)]
    result.unused += [f"{root.name}/{file} is not in {table.name}." for file in unnamed]
    return result


def _side_file(root: Shard, file: str, name: str) -> dict[str, SideFile]:
    is_mask = has_image_extension(file) and is_mask_name(name)
    return {
        name if is_mask else f"{name}.{extension(file)}".lstrip("."): SideFile(
            root.volume, f"{root.path}/{file}", is_mask
        )
    }


def _add_sidecars(found: Annotations, root: Shard, candidates: list[str]) -> set[str]:
    """`a.txt`, `a.jpg.txt`, `a.boxes.json` and `a.mask.png` belong to `a.jpg`. Gives the files that were taken."""
    images = defaultdict(list)
    for file, _ in found.files:
        if has_image_extension(file):
            images[posixpath.splitext(file)[0]].append(file)
            images[file].append(file)
    taken = set()
    for file in candidates:
        stem = posixpath.splitext(file)[0]
        owner, name = posixpath.splitext(stem)
        if has_image_extension(file):
            owners = images.get(owner, []) if is_mask_name(name[1:]) else []
        else:
            owners, name = (images[stem], "") if stem in images else (images.get(owner, []), name)
        for image in owners:
            found.fields[image] |= _side_file(root, file, name[1:].lower())
            taken.add(file)
    found.files = [(file, label) for file, label in found.files if file not in taken]
    return taken


def _add_masks(found: Annotations, root: Shard, volume: Volume, folder: str) -> None:
    folder = folder.rstrip("/")
    if f"{root.path}/".startswith(f"{folder}/") or folder.startswith(f"{root.path}/"):
        raise InputError(f"The masks in {folder} are among the images. Give the images' own folder as the source.")
    masks: dict[str, list[str]] = defaultdict(list)
    for parent, files in volume.walk(folder):
        for file in files:
            if has_image_extension(file) or extension(file) == "npy":
                masks[posixpath.splitext(f"{parent}/{file}".lstrip("/"))[0].removesuffix("_mask")].append(
                    f"{parent}/{file}".lstrip("/")
                )
    names = _Names(masks)
    for file, _ in found.files:
        stem = posixpath.splitext(file)[0]
        matches = masks[match] if (match := names.find(stem) or names.find(file)) else []
        if len(matches) == 1:
            found.fields[file]["mask"] = SideFile(volume, f"{folder}/{matches[0]}", True)
        else:
            problem = f"several masks: {', '.join(matches)}" if matches else f"no mask named {stem} in {folder}"
            found.fields[file]["mask"] = Missing(f"has {problem}. Give it one.")
