"""Hugging Face's parquet files as a source. Each is copied to the shard cache as a stream of msgpack samples."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from unspool.common.errors import InputError, SetupError
from unspool.images import sniff
from unspool.loading.data.catalog import Catalog, split_doubts
from unspool.loading.data.indexes import Index
from unspool.loading.data.patterns import expand_braces, matching_files
from unspool.loading.data.samples import LABEL_FIELDS, has_image_extension
from unspool.loading.data.shards import SHARD_SUFFIXES, Shard, SquirrelShard
from unspool.loading.data.volumes import Volume, locate
from unspool.loading.pack.members import text_field
from unspool.loading.pack.tables import number_labels

_ROWS_AT_A_TIME = 64


@dataclass
class ParquetShard(SquirrelShard):
    label_column: str | None
    label_field: str
    labels: list[Any] | None  # of each row

    def fetch(self, target: Path) -> Index:
        with _opened(self.volume, self.path) as file, target.open("wb") as sink:
            rows = (row for batch in file.iter_batches(_ROWS_AT_A_TIME) for row in batch.to_pylist())
            for number, row in enumerate(rows):
                fields: dict[str, Any] = {}
                for column, value in row.items():
                    if column != self.label_column and value is not None:
                        fields |= _field(column, value)
                if self.labels and self.labels[number] is not None:
                    fields[self.label_field] = self.labels[number]
                sink.write(msgpack.packb(fields, default=str))
        return self.scan(target)


def _field(column: str, value: Any) -> dict[str, Any]:
    content = value["bytes"] if isinstance(value, dict) and value.keys() == {"bytes", "path"} else value
    if isinstance(content, bytes):
        kind = sniff(content)
        return {f"{column}.{kind}" if kind and column != "image" and has_image_extension(kind) else column: content}
    return text_field(column, value) if isinstance(value, str) and column != "image" else {column: value}


@contextmanager
def _opened(volume: Volume, path: str) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise SetupError(f"{path} needs pyarrow ({error}). Install Unspool with its 'parquet' extra.") from error
    try:
        with volume.filesystem.open(path, "rb") as file:
            yield pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, FileNotFoundError, PermissionError) as error:
        raise InputError(f"{volume.display_name(path)} cannot be read as parquet: {error}") from error


def find_parquet(source: str, label_field: str) -> Catalog | None:
    """None if the source is something else."""
    files = [(volume, path) for url in expand_braces(source) for volume, path in _files(url)]
    if not files:
        return None
    columns: list[str | None] = []
    classes: list[str] = []
    doubts, labels = [], []
    for volume, path in files:
        with _opened(volume, path) as file:
            column, names, doubt = _label_column(file.schema_arrow, label_field, path)
            labels.append(file.read([column]).column(0).to_pylist() if column else [])
        if columns and (column, names) != (columns[0], classes):
            raise InputError(f"{path} and {files[0][1]} have different labels or classes. Pack them apart.")
        columns, classes, doubts = [*columns, column], names, doubt
    places = [f"{path}, row {row}" for (_, path), own in zip(files, labels, strict=True) for row in range(len(own))]
    numbers, names, label_doubts = number_labels([label for own in labels for label in own], places)
    shards: list[Shard] = []
    for (volume, path), own in zip(files, labels, strict=True):
        shards.append(ParquetShard(volume, path, columns[0], label_field, numbers[: len(own)]))
        del numbers[: len(own)]
    doubts += label_doubts + split_doubts([Path(path).name for _, path in files])
    return Catalog(shards, classes or names, doubts=doubts, in_source_order=True)


def _files(url: str) -> list[tuple[Volume, str]]:
    volume, path = locate(url, None)
    if "*" in path:
        paths = matching_files(volume, path)
    elif path.lower().endswith((".parquet", *SHARD_SUFFIXES)) and not (volume.is_local and Path(path).is_dir()):
        paths = [path]
    else:
        paths = []
        with suppress(InputError):  # which the search for other sources will report
            folders, names = volume.entries(path)
            if folders == ["data"]:  # as in a repository of the Hub
                path = f"{path}/data"
                folders, names = volume.entries(path)
            if not folders and not any(map(has_image_extension, names)):
                paths = [f"{path}/{name}" for name in names]
    if any(path.lower().endswith(SHARD_SUFFIXES) for path in paths):
        return []
    return [(volume, path) for path in paths if path.lower().endswith(".parquet")]


def _label_column(schema: Any, label_field: str, path: str) -> tuple[str | None, list[str], list[str]]:
    """With its class names, and any doubt."""
    features = {}
    with suppress(KeyError, ValueError, TypeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    named = {column: kind["names"] for column, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    if label_field != "label":
        if label_field not in schema.names:
            raise InputError(f"{path} has no column {label_field!r}, only {', '.join(schema.names)}.")
        return label_field, named.get(label_field, []), []
    plain = [field.name for field in schema if not str(field.type).startswith(("struct", "binary"))]  # not a mask
    columns = [column for column in plain if column.lower() in LABEL_FIELDS][:1] or list(named)
    if len(columns) > 1:
        return None, [], [f"{path} has several columns of classes: {', '.join(columns)}. Choose with --label-field."]
    return (columns[0], named.get(columns[0], []), []) if columns else (None, [], [])
