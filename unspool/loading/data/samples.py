"""One sample's fields, whichever kind of shard it came from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.common.errors import InputError

IMAGE_EXTENSIONS = frozenset(
    {"nic", "jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "webp", "avif", "bmp", "gif", "ppm", "pgm", "pbm"}
)
LABEL_FIELDS = ("label", "cls", "cls2", "class")
NO_LABEL = -1


def has_image_extension(name: str) -> bool:
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


@dataclass(slots=True)
class Sample:
    name: str  # for messages: the shard and the key
    key: str
    fields: dict[str, Any]
    labelled: bool  # whether its neighbours have labels, which makes a missing one a fault

    def find(self, field: str) -> str | None:
        """The stored name of a field. "image" and "label" also stand for their usual WebDataset extensions."""
        if field in self.fields:
            return field
        if field == "label":
            return next((name for name in LABEL_FIELDS if name in self.fields), None)
        if field == "image":
            images = [name for name in self.fields if has_image_extension(name)]
            plain = [name for name in images if "." not in name] or images  # "jpg" rather than "mask.png"
            if len(plain) > 1:
                raise InputError(f"{self.name} has several images: {', '.join(plain)}. Name the field to read.")
            return plain[0] if plain else None
        return None

    def value(self, field: str) -> Any:
        if field == "__key__":
            return self.key
        stored = self.find(field)
        if stored is None:
            raise InputError(
                f"{self.name} has no {field!r} field, only {', '.join(map(repr, self.fields))}. "
                "Name one of those, or remove the sample."
            )
        return self.fields[stored]

    def label(self, field: str) -> int:
        if field == "label" and not self.labelled and self.find(field) is None:
            return NO_LABEL
        value = self.value(field)
        try:
            if isinstance(value, bytes):
                value = value.decode("utf-8-sig")
            number = int(value) if isinstance(value, str) else np.asarray(value).item()
            if number == int(number) and abs(number) < 2**63:
                return int(number)
        except (TypeError, ValueError, OverflowError):
            pass
        raise InputError(f"{self.name} has the label {value!r:.60}. Store each label as one whole number.")
