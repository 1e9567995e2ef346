"""Which fields a user asked for, and what kind each is."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from unspool.common.errors import InputError
from unspool.loading.data.dataset import Dataset
from unspool.loading.data.samples import Sample, has_image_extension, is_label_name
from unspool.loading.fields.boxes import read_boxes
from unspool.loading.fields.images import Screen
from unspool.loading.fields.labels import LabelReader
from unspool.loading.fields.masks import read_mask
from unspool.loading.fields.values import read_value

Fields: TypeAlias = Sequence[str] | Mapping[str, str]
_MASK = re.compile(r"(masks?|seg|segmentation)(\.\w+)?", re.IGNORECASE)
_BOXES = re.compile(r"(\w+_)?b?box(es)?(\.\w+)?", re.IGNORECASE)


def is_mask_name(name: str) -> bool:
    return bool(_MASK.fullmatch(name))


def is_boxes_name(name: str) -> bool:
    return bool(_BOXES.fullmatch(name))


class Selection:
    """A pair of fields is an image and its label. In a mapping, the names on either side tell each field's kind."""

    def __init__(self, fields: Fields, dataset: Dataset, screen: Screen, *, keep_bands: bool) -> None:
        self.as_dict, self.keep_bands, self.screen = isinstance(fields, Mapping), keep_bands, screen
        if isinstance(fields, Mapping) and all(isinstance(name, str) for pair in fields.items() for name in pair):
            self.stored = dict(fields)
        elif isinstance(fields, Sequence) and not isinstance(fields, str) and len(fields) == 2:
            self.stored = {"image": fields[0], "label": fields[1]}
        else:
            raise InputError(
                f'fields is {fields!r}; name the image and the label, such as ("jpg", "cls"), or give a dictionary, '
                'such as {"image": "jpg", "mask": "mask.png"}.'
            )
        masks = [name for name, field in self.stored.items() if is_mask_name(name) or is_mask_name(field)]
        images = [name for name, field in self.stored.items() if field == "image" or has_image_extension(field)]
        image = "image" if "image" in self.stored else next((name for name in images if name not in masks), None)
        if image is None:
            raise InputError(f'fields is {fields!r}, which has no image. Add one, such as "image": "jpg".')
        self.image = image
        others = {name: field for name, field in self.stored.items() if name != image}
        self.masks = [name for name in others if self.as_dict and name in (*masks, *images)]
        self.boxes = [name for name in others if self.as_dict and (is_boxes_name(name) or is_boxes_name(others[name]))]
        self.has_shapes = bool(self.masks or self.boxes)
        self._labels = {
            name: LabelReader(dataset, field)
            for name, field in others.items()
            if is_label_name(field) or not self.as_dict
        }

    def read_image(self, sample: Sample) -> Any:
        field = self.stored[self.image]
        # A mask that is named like an image, such as "png", must not make "image" ambiguous.
        if field == "image" and field not in sample.fields and self.masks:
            masks = {sample.find(self.stored[name]) for name in self.masks}
            others = {name: value for name, value in sample.fields.items() if name not in masks}
            return Sample(sample.name, sample.key, others, sample.labelled).value(field)
        # Packing renames the image, and what was written for the source should go on working.
        return sample.value(
            "nic" if has_image_extension(field) and "nic" in sample.fields and field not in sample.fields else field
        )

    def read_others(self, sample: Sample, size: tuple[int, int]) -> dict[str, Any]:
        """Every field but the image, whose height and width are `size`."""
        values: dict[str, Any] = {}
        for name, field in self.stored.items():
            if name in self._labels:
                values[name] = self._labels[name](sample)
            elif name in self.masks:
                values[name] = read_mask(sample.value(field), sample.name, size, self.screen)
            elif name in self.boxes:
                values[name] = read_boxes(read_value(sample, field), sample.name)
            elif name != self.image:
                values[name] = read_value(sample, field)
        return values
