"""`unspool.pack`: packing what a Python program gives, one sample after another."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, count, islice
from typing import Any

import numpy as np
from PIL import Image

from unspool.common.cores import core_count
from unspool.common.devices import resolve_device
from unspool.common.errors import InputError
from unspool.common.sources import source_bytes
from unspool.loading.data.catalog import Location
from unspool.loading.data.samples import DatasetError, Sample, has_image_extension
from unspool.loading.fields.selection import is_mask_name
from unspool.loading.fields.shared_codec import shared_codec
from unspool.loading.pack.converting import Converter, Read
from unspool.loading.pack.destination import Destination, Record, settings
from unspool.loading.pack.members import GivenMask, safe_key, text_field
from unspool.loading.pack.options import PackOptions
from unspool.loading.pack.packing import pack_files, progress_bar
from unspool.loading.pack.report import Report


def pack(
    samples: Iterable[Any] | Location,
    destination: Location,
    *,
    classes: Sequence[str] | None = None,
    quality: float | None = None,
    tune: str | None = None,
    effort: int = 1,
    max_error: int | None = None,
    keep_bands: bool = False,
    max_side: int | None = None,
    samples_per_shard: int = 1000,
    image_field: str = "image",
    label_field: str = "label",
    masks: Location | None = None,
    coco: Location | None = None,
    checkpoint: Location | None = None,
    device: str = "auto",
    threads: int | None = None,
) -> Report:
    """Write a packed dataset, in the samples' order. The options are those of `unspool pack`.

    Args:
        samples: An iterable or PyTorch dataset of images, `(image, label)` pairs or dictionaries, or a path as for the
            command. An image is a PIL image, an H,W,C array, a C,H,W tensor, a file's bytes or its path. In a
            label's place there may be a mask, or a dictionary of fields.
        destination: A new folder, or one that a call left unfinished, which is then begun again.
        classes: Names in label order. By default, the dataset's own.

    Returns:
        A report to print, with `samples`, `classes` and `left_out`. Bad samples are left out, with a warning.
    """
    options = PackOptions(
        quality, tune, effort, max_error, keep_bands, max_side, samples_per_shard, image_field, label_field,
        masks, coco, checkpoint=checkpoint, device=device, threads=core_count(8) if threads is None else threads,
    )  # fmt: skip
    if isinstance(samples, str | os.PathLike):
        report = pack_files(samples, destination, options, keep_bands_is="keep_bands=True")
    elif masks or coco:
        raise InputError("masks and coco describe a folder of images. Give its path, or put them in the samples.")
    else:
        names = [str(name) for name in (_own_classes(samples, label_field) if classes is None else classes)]
        report = _pack_samples(samples, Destination(destination), names, options)
    if not report.samples:
        raise InputError(f"No sample could be packed. {next(iter(report.left_out), 'There were none.')}")
    if report.left_out:
        warnings.warn(f"Left out {len(report.left_out):,} sample(s). For example: {report.left_out[0]}", stacklevel=2)
    for doubt in report.doubts():
        warnings.warn(doubt, stacklevel=2)
    return report


def _pack_samples(samples: Any, destination: Destination, classes: list[str], options: PackOptions) -> Report:
    if isinstance(samples, Mapping) or not (isinstance(samples, Iterable) or hasattr(samples, "__getitem__")):
        raise InputError(f"samples is a {type(samples).__name__}; give an iterable or a dataset of samples.")
    codec = shared_codec(options.checkpoint, resolve_device(options.device))
    encoding = options.encoding(codec.checkpoint)
    manifest = {"shards": 0, "classes": classes, "in_source_order": True} | settings(
        options, encoding, codec.checkpoint.identity
    )
    total = len(samples) if hasattr(samples, "__len__") else None
    items = samples if isinstance(samples, Iterable) or total is None else map(samples.__getitem__, range(total))
    reads, receipts = _reads(items, {name: label for label, name in enumerate(classes)}, options), list[Record]()
    with destination.lock("manifest"), ThreadPoolExecutor(options.threads) as threads:
        if (destination.existing_manifest() or manifest)["shards"]:
            raise InputError(f"{destination.folder} holds a packed dataset already. Choose a new folder.")
        destination.write_manifest(manifest)
        converter = Converter(codec, options, encoding, threads, keep_bands_is="keep_bands=True")
        with progress_bar(total) as bar:
            for number, first in enumerate(reads):
                shard = chain([first], islice(reads, options.samples_per_shard - 1))
                receipts.append(
                    destination.write_shard(number, {"source": ""}, partial(converter.write, shard, bar.update))
                )
        for number in count(len(receipts)):  # what a longer, unfinished attempt left
            if not destination.remove_shard(number):
                break
        report = Report(
            receipts, 0, classes, [], sum(receipt["source_bytes"] for receipt in receipts), encoding.max_error
        )
        if report.samples:
            destination.write_manifest(manifest | {"shards": len(receipts)})
    return report


def _own_classes(samples: Any, label_field: str) -> Sequence[str]:
    if isinstance(samples, list | tuple):
        targets = (item[1] if isinstance(item, tuple | list) and len(item) == 2 else item for item in samples)
        paths = {item for item in samples if isinstance(item, str)}  # images with no label
        labels = (target.get(label_field) if isinstance(target, Mapping) else target for target in targets)
        names = {label for label in labels if isinstance(label, str)} - paths
        return [] if all(map(str.isdecimal, names)) else sorted(names)
    while not hasattr(samples, "classes") and hasattr(samples, "dataset"):  # a Subset
        samples = samples.dataset
    features = getattr(samples, "features", None)  # Hugging Face's
    own = getattr(features.get(label_field) if isinstance(features, Mapping) else None, "names", ())
    return own if getattr(samples, "classes", None) is None else list(samples.classes)


def _reads(items: Iterable[Any], labels: dict[str, int], options: PackOptions) -> Iterator[Read]:
    """Each is copied now, since a generator may reuse its arrays."""

    def give(result: Sample | InputError) -> Sample:
        if isinstance(result, InputError):
            raise result
        return result

    for number, item in enumerate(items):
        try:
            yield partial(give, _as_sample(item, number, labels, options))
        except InputError as error:
            yield partial(give, error)


def _as_sample(item: Any, number: int, labels: dict[str, int], options: PackOptions) -> Sample:
    name, given = f"Sample {number}", _named(item, number, options)
    key = safe_key(str(given.pop("__key__", f"{number:09d}")))
    images = [field for field in given if field == options.image_field] or [
        field for field in given if options.image_field == "image" and has_image_extension(field) and "." not in field
    ]
    fields: dict[str, Any] = {}
    for field, value in given.items():
        if [field] == images:
            fields[options.image_field] = _as_image(value, name, options)
        elif value is None or field.startswith("__"):
            continue
        elif isinstance(value, Image.Image) or is_mask_name(field):
            ids = (
                source_bytes(value, name).tobytes()
                if isinstance(value, str | os.PathLike | bytes)
                else _as_array(value)
            )
            is_colour = isinstance(value, Image.Image) and len(value.getbands()) > 1
            stem = field.rpartition(".")[0] or field
            fields["mask" if stem == "label" else stem] = GivenMask(np.moveaxis(ids, 2, 0) if is_colour else ids)  # type: ignore[arg-type]
        elif isinstance(value, str) and field == options.label_field:
            if value not in labels and not value.isdecimal():
                raise DatasetError(
                    f"{name} has the label {value!r:.60}. Pass classes, a list of every name in label order."
                )
            fields[field] = labels.get(value, value)
        elif isinstance(value, str):
            fields |= text_field(field, value)
        else:
            fields[field] = _as_array(value) if hasattr(value, "dtype") else value
    return Sample(name, key, fields, False)


def _named(item: Any, number: int, options: PackOptions) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return {str(field): value for field, value in item.items()}
    image, *targets = item if isinstance(item, tuple | list) and item else [item]
    if len(targets) > 1:
        raise DatasetError(f"Sample {number} has {len(item)} parts. Give an image and a label, or a dictionary.")
    target = targets[0] if targets else {}
    if isinstance(target, Image.Image) or getattr(target, "ndim", 0) > 1:
        target = {"mask": target}
    elif isinstance(target, list | tuple) and any(isinstance(part, str | Mapping) for part in target):
        target = {"target": target}
    elif not isinstance(target, Mapping):
        target = {options.label_field: target}
    return {str(field): value for field, value in target.items()} | {options.image_field: image}


def _as_array(value: Any) -> np.ndarray:
    if getattr(getattr(value, "format", None), "name", "XYXY") != "XYXY":  # torchvision's BoundingBoxes
        raise DatasetError(f"There are boxes in the format {value.format.name}. Convert them to XYXY.")
    return np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)


def _as_image(image: Any, name: str, options: PackOptions) -> Any:
    if isinstance(image, Mapping) and "bytes" in image:  # Hugging Face's, undecoded
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike | bytes | bytearray | memoryview):
        return source_bytes(image, f"{name} ({image})" if isinstance(image, str | os.PathLike) else name).tobytes()
    if isinstance(image, Image.Image):
        try:
            as_it_is = image.mode in ("L", "LA", "RGB", "RGBA", "I", "F") or image.mode.startswith("I;16")
            pixels = np.array(image if as_it_is else image.convert("RGBA" if image.has_transparency_data else "RGB"))
        except (OSError, SyntaxError) as error:
            raise InputError(f"{name} cannot be decoded: {error}. Mend its file.") from error
        fits = pixels.dtype.kind in "iu" and pixels.itemsize > 1 and pixels.min() >= 0 and pixels.max() < 2**16
        return pixels.astype(np.uint16) if fits else pixels
    if not hasattr(image, "dtype"):
        return image
    pixels = _as_array(image)
    if pixels.ndim == 3 and hasattr(image, "detach"):
        pixels = np.ascontiguousarray(np.moveaxis(pixels, 0, 2))
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2] and (pixels.shape[2] > 16 or not options.keep_bands):
        raise InputError(f"{name} has an image of shape {tuple(image.shape)}. Give an H,W,C array or a C,H,W tensor.")
    if pixels.dtype.kind == "f" and pixels.size and not options.keep_bands:  # as ToTensor gives
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise InputError(f"{name} has values outside 0 to 1. Pack the dataset without its Normalize.")
        return np.rint(pixels * 255).astype(np.uint8)
    return pixels
