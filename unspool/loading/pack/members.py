"""Storing a sample's other fields in a tar, and keeping its masks and boxes true to the image."""

import io
import json
from typing import Any

import msgpack
import numpy as np
from PIL import Image

from unspool.common.errors import InputError
from unspool.loading.data.samples import NO_LABEL, Sample, extension, has_image_extension
from unspool.loading.fields.boxes import read_boxes
from unspool.loading.fields.images import Screen
from unspool.loading.fields.labels import Label
from unspool.loading.fields.masks import read_mask
from unspool.loading.fields.selection import is_boxes_name, is_mask_name
from unspool.loading.fields.values import read_value


class GivenMask:
    """A mask's file or array, which is stored as `<name>.png` if a PNG can hold it, and must fit its image."""

    def __init__(self, content: Any) -> None:
        self.content = content


def label_member(label: Label) -> dict[str, bytes]:
    if isinstance(label, np.ndarray):
        return {"cls": json.dumps(label.tolist()).encode()}
    return {} if label == NO_LABEL else {"cls": b"%d" % label}


def text_field(name: str, text: str) -> dict[str, bytes]:
    return {name if extension(name) == "txt" else f"{name}.txt": text.encode(errors="replace")}


def as_member(name: str, value: Any) -> tuple[str, Any]:
    name = name.replace("/", "_")
    if isinstance(value, bytes | GivenMask):
        return name, value
    if isinstance(value, np.ndarray):
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return _with_extension(name, "npy"), file.getvalue()
    try:
        return _with_extension(name, "json"), json.dumps(value, default=_as_list).encode()
    except TypeError:
        try:
            return f"{name}.msgpack", msgpack.packb(value, default=_as_list)
        except TypeError as error:
            raise InputError(f"The field {name!r} cannot be stored: {error}. Give text, numbers or arrays.") from error


def _with_extension(name: str, wanted: str) -> str:
    return name if name.endswith(f".{wanted}") else f"{name}.{wanted}"


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def with_checked_shapes(
    members: dict[str, Any], name: str, size: tuple[int, int], new_size: tuple[int, int], screen: Screen
) -> dict[str, bytes]:
    """The members as they are to be stored beside an image that goes from `size` to `new_size`."""
    stored, is_shrunk = {}, new_size != size
    for field, value in members.items():
        if isinstance(value, GivenMask):
            ids = read_mask(value.content, name, size, screen)
            is_png = isinstance(value.content, bytes) and value.content.startswith(b"\x89PNG")
            field, value = (
                (f"{field}.png", value.content) if is_png and not is_shrunk else _mask_member(field, ids, new_size)
            )
        elif is_shrunk and (has_image_extension(field) or is_mask_name(field)):
            field, value = _mask_member(field.rpartition(".")[0], read_mask(value, name, size, screen), new_size)
        elif is_shrunk and (is_boxes_name(field) or field == "json"):
            content = _shrink_boxes(
                read_value(Sample(name, "", {field: value}, False), field), field, name, size, new_size
            )
            value = as_member(
                field, content if extension(field) == "npy" else json.loads(json.dumps(content, default=_as_list))
            )[1]
        stored[field] = value
    return stored


def _mask_member(stem: str, ids: np.ndarray, size: tuple[int, int]) -> tuple[str, bytes]:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(ids.shape[-2:], size, strict=True)
    )
    ids, file = ids.take(rows, -2).take(columns, -1), io.BytesIO()
    is_colour = ids.shape[:-2] == (3,) and ids.dtype == np.uint8
    if is_colour or (ids.ndim == 2 and ids.min() >= 0 and ids.max() < 2**16):
        pixels = np.moveaxis(ids, 0, -1) if is_colour else ids.astype(np.uint8 if ids.max() < 256 else np.uint16)
        Image.fromarray(pixels).save(file, "PNG")
        return f"{stem}.png".lstrip("."), file.getvalue()
    np.save(file, ids)
    return f"{stem}.npy".lstrip("."), file.getvalue()


def _shrink_boxes(value: Any, field: str, name: str, size: tuple[int, int], new_size: tuple[int, int]) -> Any:
    if is_boxes_name(field):
        try:
            boxes = read_boxes(np.asarray(value), name)
        except ValueError as error:
            raise InputError(f"{error} Otherwise they cannot shrink with the image.") from error
        return boxes * np.tile(np.divide(new_size, size)[::-1], 2).astype(np.float32)
    if isinstance(value, dict):
        return {key: _shrink_boxes(part, key, name, size, new_size) for key, part in value.items()}
    return [_shrink_boxes(part, "", name, size, new_size) for part in value] if isinstance(value, list) else value


def safe_key(key: str) -> str:
    """WebDataset ends a key at its first dot, and skips what lies under a name like __this__."""
    key = key.replace("%", "%25").replace(".", "%2E")
    return "%5F" + key[1:] if key.startswith("__") else key
