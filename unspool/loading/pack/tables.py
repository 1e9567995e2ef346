"""`metadata.csv` and `metadata.jsonl`: a row for each image, with its file's name, its label and any other columns."""

import csv
import io
import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unspool.common.errors import InputError
from unspool.loading.data.samples import LABEL_FIELDS

TABLES = ("metadata.csv", "metadata.jsonl")
_FILE_COLUMNS = ("file_name", "filename", "file", "path", "image", "image_path", "image_file_name")
_WHOLE = re.compile(r"([+-]?[0-9]+)([.,]0{1,2})?")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-]?[0-9]+)?")  # "007" and long ids stay text


class Row(NamedTuple):
    place: str  # for messages
    file: str
    label: Any
    values: dict[str, Any]


@dataclass
class Table:
    name: str
    rows: list[Row]
    has_labels: bool
    folders_may_label: bool = True
    classes: list[str] = field(default_factory=list)  # if it states them
    doubts: list[str] = field(default_factory=list)

    def labels(self, rows: list[Row]) -> tuple[list[Any], list[str], list[str]]:
        """These rows' labels, the class names, and doubts. A label is a number, a vector, or None if it is missing."""
        if not self.has_labels:
            return [], self.classes, self.doubts
        labels, classes, doubts = number_labels([row.label for row in rows], [row.place for row in rows])
        return labels, classes, self.doubts + doubts


def number_labels(labels: list[Any], places: list[str]) -> tuple[list[Any], list[str], list[str]]:
    """Names are numbered in sorted order, as folders are. Lists of names become a 0 or 1 for each class."""
    names: dict[str, str] = {}  # with a place that has each
    for label, place in zip(labels, places, strict=True):
        for part in label if isinstance(label, list) else [label]:
            if isinstance(part, str) and not re.fullmatch(r"[+-]?[0-9]*[.,]?[0-9]+", part):
                names.setdefault(part, place)
            elif part is not None and not isinstance(label, list) and _whole(part) is None:
                raise InputError(f"{place} has the label {part!r:.60}. A label is a class's name or a whole number.")
    if not names:
        return [label if label is None or isinstance(label, list) else _whole(label) for label in labels], [], []
    spellings: dict[str, str] = {}
    for name, place in names.items():
        if (
            other := spellings.setdefault(
                " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()), name
            )
        ) != name and len(name) > 1:
            raise InputError(f"{names[other]} has the label {other!r}, and {place} {name!r}. Spell a class one way.")
    given = [label for label in labels if label is not None]
    classes = sorted({str(part) for label in given for part in (label if isinstance(label, list) else [label])})
    name, place = next(iter(names.items()))
    doubts = [f"Some labels are numbers, but {place} has {name!r}, so all are taken for names."] * (
        len(classes) > len(names)
    )
    if any(isinstance(label, list) for label in given):
        sets = [
            None if label is None else set(map(str, label if isinstance(label, list) else [label])) for label in labels
        ]
        return [None if own is None else [int(name in own) for name in classes] for own in sets], classes, doubts
    numbers = {name: number for number, name in enumerate(classes)}
    return [None if label is None else numbers[str(label)] for label in labels], classes, doubts


def _whole(value: Any) -> int | None:
    match = _WHOLE.fullmatch(str(int(value) if isinstance(value, bool) else value))
    return int(match[1]) if match else None


def read_table(data: bytes, name: str, label_field: str) -> Table:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    records = _csv_records(text, name) if name.lower().endswith(".csv") else _json_records(text, name)
    columns = {column for _, record in records for column in record}
    file_column = next((column for column in _FILE_COLUMNS if column in columns), None)
    if file_column is None:
        raise _no_file_column(name)
    wanted = (*LABEL_FIELDS, "labels") if label_field == "label" else (_column(label_field),)
    label_column = next((column for column in wanted if column in columns), None)
    if label_column is None and label_field != "label":
        raise InputError(f"{name} has no column {label_field!r}, only {', '.join(sorted(columns))}.")
    if label_column == "labels" and label_field == "label" and columns & {"boxes", "bbox"}:
        label_column = None  # one for each box
    rows = []
    for line, record in records:
        label, file = record.pop(label_column or "", None), str(record.pop(file_column, ""))
        label = label.strip() or None if isinstance(label, str) else label
        values = {column: value for column, value in record.items() if value is not None}
        rows.append(Row(f"{name}, line {line}", file, label, values))
    doubts = _numbers_kept_as_text(rows) if name.lower().endswith(".csv") else []
    return Table(name, rows, label_column is not None, doubts=doubts)


def _numbers_kept_as_text(rows: list[Row]) -> list[str]:
    doubts = []
    for column in dict.fromkeys(column for row in rows for column in row.values):
        cells = [(row.values[column], row.place) for row in rows if isinstance(row.values.get(column), str)]
        odd = [(cell, place) for cell, place in cells if cell and not _NUMBER.fullmatch(cell)]
        numeric = sum(bool(re.fullmatch(r"-?\d[\d\s.,]*", cell)) for cell, _ in cells)
        if odd and 2 * numeric > len(cells) and not odd[0][0].isdecimal():
            doubts.append(
                f"{odd[0][1]} has {odd[0][0]!r} under {column}, so that column is packed as text. "
                "For numbers, write every cell like 1234.5."
            )
    return doubts


def _column(heading: str) -> str:
    return re.sub(r"[\s./-]+", "_", heading.strip().casefold())


def _no_file_column(name: str) -> InputError:
    return InputError(f"{name} has no rows under a column named file_name. Name the column of the images' files so.")


def _json_records(text: str, name: str) -> list[tuple[int, dict[str, Any]]]:
    records = []
    for line, content in enumerate(io.StringIO(text, newline=None), 1):
        if content.strip():
            try:
                records.append((line, {_column(key): value for key, value in json.loads(content).items()}))
            except (ValueError, AttributeError, RecursionError) as error:
                raise InputError(
                    f"{name}, line {line}, is not one JSON object ({error}). Write one on each line."
                ) from error
    return records


def _csv_records(text: str, name: str) -> list[tuple[int, dict[str, Any]]]:
    """The separator is the one that gives a heading for the files' names. Lines above that heading are a title."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error, StopIteration):
            headings = next(row for row in (list(map(_column, row)) for row in reader) if set(row) & set(_FILE_COLUMNS))
            break
    else:
        raise _no_file_column(name)
    if repeated := [heading for heading in headings if heading and headings.count(heading) > 1]:
        raise InputError(f"{name} has two columns named {repeated[0]}. Rename one.")
    records = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(headings) :]):
                raise csv.Error(f"it has {len(cells)} cells under {len(headings)} headings")
            if any(cells):
                cells += [""] * (len(headings) - len(cells))
                records.append((reader.line_num, {h: cell for h, cell in zip(headings, cells, strict=False) if h}))
    except csv.Error as error:
        raise InputError(f"{name}, line {reader.line_num}: {error}. Check its quotes and separators.") from error
    for heading in set(headings) - {"", *_FILE_COLUMNS}:
        _parse_column([record for _, record in records], heading)
    return records


def _parse_column(records: list[dict[str, Any]], heading: str) -> None:
    """A column whose every cell is a number or a JSON list holds those. Any other holds text."""
    cells = [record[heading] for record in records]
    if any(cells) and all(not cell or cell.startswith("[") or _NUMBER.fullmatch(cell) for cell in cells):
        with suppress(ValueError, RecursionError):
            values = [
                json.loads(cell.replace("'", '"') if '"' not in cell else cell) if cell else None for cell in cells
            ]
            for record, value in zip(records, values, strict=True):
                record[heading] = value
