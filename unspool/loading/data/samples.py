"""One sample's fields, whichever kind of shard it came from."""

from dataclasses import dataclass
from typing import Any

from unspool.common.errors import InputError

IMAGE_EXTENSIONS = frozenset(
    {"nic", "jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "webp", "avif", "bmp", "gif", "ppm", "pgm", "pbm"}
)
LABEL_FIELDS = ("label", "cls", "cls2", "class")
NO_LABEL = -1


class DatasetError(InputError):
    """A fault of the dataset, which leaving one sample out would only hide. It is never skipped."""


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def has_image_extension(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS


def is_label_name(name: str) -> bool:
    return extension(name) in LABEL_FIELDS


@dataclass(slots=True)
class Sample:
    name: str  # for messages: the shard and the key
    key: str
    fields: dict[str, Any]
    labelled: bool  # whether its neighbours have labels, which makes a missing one a fault

    def find(self, field: str) -> str | None:
        """The stored name of a field.

        "image" and "label" also stand for their usual WebDataset extensions, and "mask" for "mask.png" or the like.
        """
        if field in self.fields:
            return field
        if field == "label":
            plain = next((name for name in LABEL_FIELDS if name in self.fields), None)
            # WebDataset ends a key at the first dot, so leaf.v2.cls is the field "v2.cls" of the sample "leaf".
            found = [plain] if plain else list(filter(is_label_name, self.fields))
            found = found or [name for name in ("label.json", "label.npy") if name in self.fields]
        elif field == "image":
            found = self._images()
        else:
            found = [name for name in self.fields if field.lower() in (name.lower(), name.lower().rpartition(".")[0])]
        if len(found) > 1:
            raise InputError(
                f"{self.name} has several {field}s: {', '.join(found)}. Name the field to read. If these are separate "
                "samples, rename them without dots, because a sample's key ends at the first."
            )
        return found[0] if found else None

    def _images(self) -> list[str]:
        images = [name for name in self.fields if has_image_extension(name)]
        if len(images) < 2:
            return images
        if named := [name for name in images if name.partition(".")[0] == "image"]:
            return named
        # "jpg" rather than "mask.png", but "2.jpg" with a "2.cls" of its own is a second sample.
        labelled = {name.rpartition(".")[0] for name in self.fields if is_label_name(name)}
        return [name for name in images if "." not in name or name.rpartition(".")[0] in labelled] or images

    def value(self, field: str) -> Any:
        if field == "__key__":
            return self.key
        stored = self.find(field)
        if stored is None:
            raise self.lacks(field)
        return self.fields[stored]

    def lacks(self, field: str) -> InputError:
        return InputError(
            f"{self.name} has no {field!r} field, only {', '.join(map(repr, self.fields))}. "
            "Name one of those, or remove the sample."
        )
