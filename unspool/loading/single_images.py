"""One image at a time, on the CPU, for `ImageFolder`, a stock `DataLoader` and whatever else indexes a dataset."""

import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from unspool.common.sources import source_bytes
from unspool.images import LossNotice
from unspool.loading.data.catalog import Location, Locations, find_shards
from unspool.loading.data.dataset import Dataset
from unspool.loading.data.packed import PackedShard
from unspool.loading.data.samples import has_image_extension
from unspool.loading.data.shards import FolderShard
from unspool.loading.fields.images import Screen, Screened
from unspool.loading.fields.labels import LabelReader
from unspool.loading.fields.selection import Fields, Selection
from unspool.loading.fields.shared_codec import shared_codec
from unspool.loading.order.epochs import Numbering
from unspool.loading.transforms.callables import as_torchvision_takes_it

_LOAD_IMAGE_NOTICE = LossNotice("Use Loader or PackedDataset with keep_bands=True to keep them.")


def load_image(path: Location, *, checkpoint: Location | None = None) -> Image.Image:
    """Read a `.nic`, JPEG, PNG or TIFF file as an RGB image, on the CPU.

    For `ImageFolder(root, loader=load_image, is_valid_file=is_image_file)`.
    """
    name = os.fspath(path)
    image = _decoded(source_bytes(path, name).tobytes(), name, Screen(checkpoint))
    return Image.fromarray(_LOAD_IMAGE_NOTICE.to_rgb8(image.content, image.meaning, name))


def is_image_file(path: Location) -> bool:
    """Whether the name ends in `.nic` or another image extension. `ImageFolder` on its own ignores `.nic` files."""
    return has_image_extension(os.fspath(path))


def _decoded(stored: Any, name: str, screen: Screen) -> Screened:
    image = screen(stored, name, decode_jpeg=True)
    if image.kind == "nic":
        codec = shared_codec(screen.checkpoint_path, "cpu")
        image.kind, image.content = "pixels", np.atleast_3d(codec.decode_batch([stored], names=[name])[0])
    return image


class PackedDataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset whose items are `(PIL image, label)`, like `ImageFolder`'s.

    Its indices are those that `Loader`'s `sampler` takes. They follow the stored order, which for a packed folder is
    not the order of its files.

    Args:
        data: A folder made by `unspool pack`, or anything else that `Loader` reads.
        fields: As for `Loader`. With a dictionary, items are dictionaries, whose masks and boxes are torchvision's
            `tv_tensors`. `transform` is given the whole item if it has those, and otherwise the image.
        keep_bands: Give each image as a C,H,W tensor of its own type and bands.

    Attributes:
        classes, class_to_idx: Class names and their labels, where the dataset has them.
    """

    def __init__(
        self,
        data: Locations,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        fields: Fields = ("image", "label"),
        keep_bands: bool = False,
        checkpoint: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.transform, self.target_transform = transform, target_transform
        self._dataset = Dataset(find_shards(data, storage_options).warn())
        self._selection = Selection(fields, self._dataset, Screen(checkpoint), keep_bands=keep_bands)
        self._dataset.count_all()
        self._numbering = Numbering(self._dataset)
        self._notice = LossNotice("Pass keep_bands=True to keep them.")
        self._targets: list[Any] = []
        self.classes = self._dataset.classes
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._dataset.cache.claim()  # a copy may outlive the original

    def __len__(self) -> int:
        return len(self._numbering)

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"The index is {index}, and the dataset has {len(self)} samples.")
        selection = self._selection
        sample = self._dataset.sample(*self._numbering.locate([operator.index(index) % len(self)])[0])
        image = _decoded(selection.read_image(sample), sample.name, selection.screen)
        pixels = (
            image.content if selection.keep_bands else self._notice.to_rgb8(image.content, image.meaning, sample.name)
        )
        item = {selection.image: pixels.transpose(2, 0, 1)} | selection.read_others(sample, pixels.shape[:2])
        item = as_torchvision_takes_it(item, selection)
        if self.transform:
            item = (
                self.transform(item)
                if selection.has_shapes
                else item | {selection.image: self.transform(item[selection.image])}
            )
        if self.target_transform and "label" in selection.stored:
            item["label"] = self.target_transform(item["label"])
        return item if selection.as_dict else (item["image"], item["label"])

    @property
    def targets(self) -> list[Any]:
        """Every sample's label, without decoding an image."""
        self._targets = self._targets or self._read_targets()
        return self._targets

    def _read_targets(self) -> list[Any]:
        field, targets = self._selection.stored.get("label", "label"), []
        read = LabelReader(self._dataset, field)
        for number, shard in enumerate(self._dataset.shards):
            count = self._dataset.count(number)
            known: Any = None
            if field == "label" and isinstance(shard, FolderShard):
                known = [label for _, label in shard.files]
            elif field in ("label", "cls") and isinstance(shard, PackedShard):
                known = shard.stated_labels()
            if not isinstance(known, list) or len(known) != count:
                known = [read(self._dataset.sample(number, place)) for place in range(count)]
            targets += known
        return targets
