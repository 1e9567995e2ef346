"""Text, JSON and arrays: the fields that a transform leaves as they are."""

import io
import json
from typing import Any

import numpy as np

from unspool.common.errors import InputError
from unspool.loading.data.samples import Sample, extension, has_image_extension


def is_npy(value: Any) -> bool:
    return isinstance(value, bytes) and value.startswith(np.lib.format.MAGIC_PREFIX)


def read_npy(data: bytes, name: str) -> np.ndarray:
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # the header is Python source, so a damaged one can raise almost anything
        raise InputError(f"{name} has an array that cannot be read: {error}. Save it again with np.save.") from error
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_value(sample: Sample, field: str) -> Any:
    """A member, decoded by its extension, or else an entry of the sample's JSON. Lists of numbers become arrays."""
    if field == "__key__":
        return sample.key
    stored = sample.find(field)
    if stored is None:
        entries = _decode(sample, "json") if "json" in sample.fields else None
        if not isinstance(entries, dict) or field not in entries:
            raise sample.lacks(field)
        return _numbers_as_array(entries[field])
    if has_image_extension(stored):
        raise InputError(f"{sample.name}: {field!r} is an image. To read it as a mask, ask for {stored!r}.")
    return _numbers_as_array(_decode(sample, stored))


def _decode(sample: Sample, stored: str) -> Any:
    value = sample.fields[stored]
    if is_npy(value):
        return read_npy(value, sample.name)
    if not isinstance(value, bytes) or extension(stored) not in ("json", "txt", "text", "caption"):
        return value
    try:
        return json.loads(value) if extension(stored) == "json" else value.decode("utf-8-sig").rstrip("\r\n")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{sample.name}: its {stored} cannot be read: {error}. Save it again, as UTF-8.") from error


def _numbers_as_array(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    try:
        array = np.array(value) if value else np.zeros(0, np.int64)
    except ValueError:
        return value
    return array if array.dtype.kind in "biuf" else value
