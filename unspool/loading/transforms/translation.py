"""Translating torchvision's and timm's transforms into operations. They are read by attribute, not imported."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch

from unspool.common.errors import InputError
from unspool.loading.fields.images import RGB8, PixelType
from unspool.loading.transforms import augmentation, colour, geometry, policies
from unspool.loading.transforms.callables import check_callables, library_name
from unspool.loading.transforms.operations import Operation, TensorOperation
from unspool.loading.transforms.views import Chance, View

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVERSIONS = (
    *("ToTensor", "ToImage", "PILToTensor", "ToDtype", "ConvertImageDtype", "Normalize"),
    *("timm.MaybeToTensor", "timm.MaybePILToTensor", "ImageClassification", "SemanticSegmentation", "ObjectDetection"),
)
_SINGLE_EFFECTS = {  # the effect, and the attribute that holds its value
    "RandomGrayscale": ("Color", ""),
    "RandomInvert": ("Invert", ""),
    "RandomAutocontrast": ("AutoContrast", ""),
    "RandomEqualize": ("Equalize", ""),
    "RandomPosterize": ("Posterize", "bits"),
    "RandomSolarize": ("Solarize", "threshold"),
    "RandomAdjustSharpness": ("Sharpness", "sharpness_factor"),
}


class _NotBatchedError(Exception):
    """Its argument is what to add to the transform's name, if it is only some of its settings that cannot be."""


def translate(transforms: Sequence[Any], stored: PixelType | None, *, has_shapes: bool) -> list[View]:
    """A view for each. `stored` is None if images become 8-bit RGB, and `has_shapes` tells of masks or boxes."""
    views, slow = [], []
    for transform in transforms:
        parts = list(_flatten(transform))
        translator, unbatched = _Translator(stored, has_shapes), []
        for number, part in enumerate(parts):
            try:
                translator.add(part)
            except _NotBatchedError as error:
                unbatched.append(number)
                slow.append(getattr(part, "__name__", type(part).__name__) + str(error))
            except InputError:
                if not unbatched:  # after which nothing is known of the images
                    raise
        if unbatched:
            # Callables are given what they would get from a Dataset, so any conversion to a tensor is left to them.
            cut = min([unbatched[0], *(n for n, part in enumerate(parts) if library_name(part) in _CONVERSIONS)])
            translator = _Translator(stored, has_shapes)
            for part in parts[:cut]:
                translator.add(part)
            translator.view.callables = check_callables(parts[cut:], has_shapes=has_shapes)
        views.append(translator.finish())
    if slow:
        warnings.warn(
            f"The transform {', '.join(dict.fromkeys(slow))} cannot run on whole batches. It runs sample by sample on "
            "the CPU, with all that follows it, which is slower.",
            stacklevel=3,
        )
    return views


def _flatten(transform: Any) -> Iterator[Any]:
    if library_name(transform) == "Compose" or type(transform) in (
        list,
        tuple,
        torch.nn.Sequential,
        torch.nn.ModuleList,
    ):
        for part in getattr(transform, "transforms", transform):
            yield from _flatten(part)
    elif isinstance(transform, type) or not (callable(transform) or transform is None):
        raise InputError(f"The transform {transform!r:.80} is not something to call on an image. Pass an instance.")
    elif transform is not None:
        yield transform


class _Translator:
    """Scaling is put off for as long as possible, so that pixels stay uint8 and one operator does all of it."""

    def __init__(self, stored: PixelType | None, has_shapes: bool) -> None:
        self.view = View()
        self._stored, self._has_shapes = stored or RGB8, has_shapes
        self._scale, self._shift = np.ones(self._stored.bands), np.zeros(self._stored.bands)  # still to be applied
        self._is_tensor = stored is not None  # as the transform would see it, rather than a PIL image
        self._normalized = self._holds_floats = False
        self._chances: tuple[Chance, ...] = ()
        self._chance_numbers = count()

    def add(self, transform: Any) -> None:
        name = library_name(transform) or ""
        if name in _CONVERSIONS:
            if self._chances:
                raise _NotBatchedError(f" around {name}")
            self._add_conversion(name, transform)
        elif name in ("RandomApply", "RandomChoice"):
            self._add_container(name, transform)
        elif name not in ("ToPureTensor", "RGB", "Identity") and not self._add_geometry(name, transform):
            self._add_appearance(name, transform)

    def finish(self) -> View:
        if self.view.dtype is not None and (self._is_pending() or not self._holds_floats):
            self._apply_scale(is_last=True)
        return self.view

    def _append(self, operation: Operation) -> None:
        self.view.operations.append(operation)
        self.view.chances.append(self._chances)

    @contextmanager
    def _sometimes(self, chance: Chance) -> Iterator[None]:
        self._chances += (chance,)
        try:
            yield
        finally:
            self._chances = self._chances[:-1]

    def _chance(self, probability: float) -> Chance:
        return Chance(next(self._chance_numbers), 0, probability)

    def _add_container(self, name: str, transform: Any) -> None:
        if name == "RandomApply":
            branches = [(self._chance(transform.p), transform.transforms)]
        else:
            weights = np.cumsum([0, *(transform.p or [1] * len(transform.transforms))])
            number, ranges = next(self._chance_numbers), pairwise((weights / weights[-1]).tolist())
            branches = [(Chance(number, *span), part) for span, part in zip(ranges, transform.transforms, strict=True)]
        for chance, parts in branches:
            with self._sometimes(chance):
                for part in _flatten(parts):
                    try:
                        self.add(part)
                    except _NotBatchedError as error:
                        raise _NotBatchedError(f" around {getattr(part, '__name__', type(part).__name__)}") from error

    # Types and scaling

    def _add_conversion(self, name: str, transform: Any) -> None:
        match name:
            case "ToTensor" | "timm.MaybeToTensor" | "ObjectDetection":
                self._to_dtype(torch.float32, scale=True)
            case "ToDtype" | "ConvertImageDtype":
                self._to_dtype(_for_type(transform.dtype, "Image"), scale=getattr(transform, "scale", True))
            case "Normalize":
                self._normalize(transform)
            case "ImageClassification" | "SemanticSegmentation":  # what weights.transforms() gives
                if transform.resize_size is not None:
                    self._move(geometry.ResizeTo(*self._filtering(transform), _size(transform.resize_size)))
                if name == "ImageClassification":
                    self._move(geometry.CenterCrop(geometry.Padding(), _pair(transform.crop_size)))
                self._to_dtype(torch.float32, scale=True)
                self._normalize(transform)
        self._is_tensor = True

    def _to_dtype(self, dtype: torch.dtype | None, *, scale: bool) -> None:
        if dtype is None or (self.view.dtype is None and dtype == getattr(torch, self._stored.dtype.name)):
            return
        if not dtype.is_floating_point:
            raise _NotBatchedError(f" to {dtype}")
        if scale and self.view.dtype is None:
            self._scale /= np.iinfo(self._stored.dtype).max
        self.view.dtype = dtype

    def _normalize(self, transform: Any) -> None:
        if self.view.dtype is None:
            raise InputError("Normalize needs floats. Put ToTensor or ToDtype before it.")
        mean, std = (np.array(np.ravel(values), float) for values in (transform.mean, transform.std))
        if not {len(mean), len(std)} <= {1, self._stored.bands} or (std <= 0).any():
            hint = " Pass keep_bands=True for images of other than 3 bands." if self._stored is RGB8 else ""
            raise InputError(
                f"Normalize has mean {mean} and std {std}. Give 1 or {self._stored.bands} of each, with std above zero."
                + hint
            )
        self._scale, self._shift = self._scale / std, (self._shift - mean) / std
        self._normalized = True

    def _is_pending(self) -> bool:
        return bool((self._scale != 1).any() or self._shift.any())

    def _apply_scale(self, *, is_last: bool = False) -> None:
        operation: Operation = colour.Rescale(
            self._scale, self._shift, is_last and self.view.dtype == torch.float16, is_last
        )
        if self.view.operations and isinstance(self.view.operations[-1], TensorOperation):
            operation = colour.TensorRescale(self._scale, self._shift)
        self.view.operations.append(operation)
        self.view.chances.append(())
        self._scale, self._shift, self._holds_floats = np.ones_like(self._scale), np.zeros_like(self._shift), True

    def _needs_floats(self) -> bool:
        """After Normalize, zero is the mean colour. Measurements must not be rounded after the transform says so."""
        return self._normalized or (self.view.dtype is not None and self._stored is not RGB8)

    def _fill(self, value: Any) -> tuple[float, ...]:
        """In the units that the pixels will have."""
        fill = np.resize(_for_type(value, "Image") or 0, self._stored.bands)
        return tuple((fill / (1 if self._needs_floats() else self._scale)).tolist())

    # Geometry

    def _add_geometry(self, name: str, transform: Any) -> bool:
        plain = geometry.Padding()
        match name:
            case "RandomResizedCrop" | "timm.RandomResizedCropAndInterpolation":
                resize = geometry.ResizeTo(*self._filtering(transform), _pair(transform.size))
                self._move(geometry.RandomArea(plain, tuple(transform.scale), tuple(transform.ratio)), resize)
            case "Resize":
                self._move(geometry.ResizeTo(*self._filtering(transform), _size(transform.size), transform.max_size))
            case "timm.ResizeKeepRatio":
                zoom = transform.random_scale_prob, tuple(transform.random_scale_range)
                aspect = transform.random_aspect_prob, tuple(transform.random_aspect_range)
                size, longest, by_area = _pair(transform.size), transform.longest, transform.random_scale_area
                self._move(
                    geometry.ResizeKeepingRatio(*self._filtering(transform), size, longest, zoom, by_area, aspect)
                )
            case "CenterCrop":
                self._move(geometry.CenterCrop(plain, _pair(transform.size)))
            case "timm.CenterCropOrPad":
                self._move(geometry.CenterCrop(self._padding(transform), _pair(transform.size)))
            case "RandomCrop":
                widths, is_v2 = transform.padding or 0, ".v2." in type(transform).__module__
                left, top, right, bottom = np.resize(widths, 4)[[0, 2, 1, 3] if is_v2 else slice(None)].tolist()
                settings = _pair(transform.size), (top, left), (bottom, right), transform.pad_if_needed
                padding = self._padding(transform) if widths or transform.pad_if_needed else plain
                self._move(geometry.RandomCrop(padding, *settings))
            case "timm.RandomCropOrPad":
                self._move(geometry.RandomCrop(self._padding(transform), _pair(transform.size), (0, 0), (0, 0), True))
            case "Pad":
                left, top, right, bottom = np.resize(transform.padding, 4).tolist()
                self._move(geometry.Border(self._padding(transform), (top, left), (bottom, right)))
            case "timm.TrimBorder":
                self._move(geometry.Border(plain, _pair(-transform.border_size), _pair(-transform.border_size)))
            case "RandomHorizontalFlip" | "RandomVerticalFlip":
                self._append(geometry.Flip(name == "RandomHorizontalFlip", transform.p))
            case _:
                return False
        return True

    def _move(self, *operations: geometry.Crop | geometry.Resize) -> None:
        if self._needs_floats():
            self._apply_scale()
        for operation in operations:
            if isinstance(operation, geometry.Crop):
                in_dali = operation.padding.mode == "constant"
            else:
                in_dali = operation.filters[0] in geometry.DALI_FILTERS
            self._append(operation if in_dali else geometry.Gather(operation))

    def _filtering(self, transform: Any) -> tuple[tuple[str, ...], bool]:
        filters = _filters(transform.interpolation)
        if not (set(filters) <= set(geometry.DALI_FILTERS) or filters in (("nearest",), ("nearest-exact",))):
            raise _NotBatchedError(f" with interpolation {filters[0]!r}")
        if filters[0].startswith("nearest") and not self._is_tensor:
            filters = (f"pillow-{filters[0]}",)
        return filters, bool(getattr(transform, "antialias", True)) or not self._is_tensor  # Pillow always does

    def _padding(self, transform: Any) -> geometry.Padding:
        mask_fill = np.ravel(_for_type(transform.fill, "Mask") or 0)
        return geometry.Padding(transform.padding_mode, self._fill(transform.fill), int(mask_fill[0]))

    # Appearance

    def _add_appearance(self, name: str, transform: Any) -> None:
        if name in _SINGLE_EFFECTS:
            effect, attribute = _SINGLE_EFFECTS[name]
            self._check_rgb8()
            value = getattr(transform, attribute, 0.0) / (self._scale[0] if effect == "Solarize" else 1)
            with self._sometimes(self._chance(transform.p)):
                self._append(augmentation.always(effect, value))
        elif name == "Grayscale" and transform.num_output_channels == 3:
            self._check_rgb8()
            self._append(augmentation.always("Color"))
        elif name == "ColorJitter":
            self._check_rgb8()
            blends = {kind: getattr(transform, kind) for kind in ("brightness", "contrast", "saturation")}
            self._append(colour.ColorJitter({kind: span for kind, span in blends.items() if span}, transform.hue))
        elif name in ("RandAugment", "TrivialAugmentWide", "AutoAugment"):
            self._check_policy(name)
            (mode,) = self._warp_filters(transform.interpolation)
            self._append(policies.from_torchvision(transform, mode, tuple(map(round, self._fill(transform.fill)))))
        elif name in ("timm.RandAugment", "timm.AutoAugment", "timm.AugMixAugment"):
            self._check_policy(name)
            operations = policies.timm_operations(transform)
            if not all(map(policies.timm_effect, operations)) or getattr(transform, "alpha", 1) != 1:
                raise _NotBatchedError(" with these settings")
            settings = operations[0].kwargs
            self._append(policies.from_timm(transform, self._warp_filters(settings["resample"]), settings["fillcolor"]))
        elif name == "GaussianBlur":
            self._prepare_values(exact=self._needs_floats())
            self._append(augmentation.Blur(_pair(transform.kernel_size), (transform.sigma[0], transform.sigma[-1])))
        elif name in ("RandomErasing", "timm.RandomErasing"):
            self._add_erasing(name, transform)
        else:
            raise _NotBatchedError("")

    def _add_erasing(self, name: str, transform: Any) -> None:
        self._prepare_values(exact=self.view.dtype is not None)
        if name == "RandomErasing":
            is_noise = transform.value is None or isinstance(transform.value, str)
            value = "pixel" if is_noise else tuple(np.ravel(transform.value).tolist())
            erase, probability = augmentation.Erase(transform.scale, transform.ratio, (1, 1), value), transform.p
        else:
            value = "pixel" if transform.per_pixel else "band" if transform.rand_color else (0.0,)
            area, counts = (transform.min_area, transform.max_area), (transform.min_count, transform.max_count)
            ratio = tuple(np.exp(transform.log_aspect_ratio))
            erase, probability = augmentation.Erase(area, ratio, counts, value), transform.probability
        with self._sometimes(self._chance(probability)):
            self._append(erase)

    def _prepare_values(self, *, exact: bool) -> None:
        if exact and (self._is_pending() or not self._holds_floats):
            self._apply_scale()
        if not self._holds_floats and self._stored.dtype == np.uint16:
            raise _NotBatchedError(" before ToDtype")

    def _check_rgb8(self) -> None:
        if self._normalized or self._holds_floats:
            raise _NotBatchedError(" after Normalize" if self._normalized else " on floats")
        if self._stored != RGB8:
            raise _NotBatchedError(f" on {self._stored}")

    def _check_policy(self, name: str) -> None:
        if self._has_shapes:
            raise InputError(
                f"{name} shears and rotates the image, which masks and boxes do not follow. Remove it, or those fields."
            )
        self._check_rgb8()

    def _warp_filters(self, interpolation: Any) -> tuple[str, ...]:
        filters = _filters(interpolation)
        if not set(filters) <= {"nearest", "bilinear", "bicubic"}:
            raise _NotBatchedError(f" with interpolation {filters[0]!r}")
        return filters


def _filters(interpolation: Any) -> tuple[str, ...]:
    modes = interpolation if isinstance(interpolation, list | tuple) else [interpolation]
    values: list[Any] = [getattr(mode, "value", mode) for mode in modes]
    return tuple(_PILLOW_FILTERS.get(value, value) for value in values)


def _for_type(setting: Any, name: str) -> Any:
    """v2 also takes a setting as a dictionary by type."""
    if not isinstance(setting, dict):
        return setting
    by_name = {getattr(kind, "__name__", kind): value for kind, value in setting.items()}
    return by_name.get(name, by_name.get("Tensor", by_name.get("others")) if name == "Image" else by_name.get("others"))


def _size(size: Any) -> tuple[int, int] | int | None:
    sides = [] if size is None else np.ravel(size).tolist()
    return _pair(sides) if len(sides) == 2 else next(iter(sides), None)


def _pair(size: Any) -> tuple[int, int]:
    height, width = np.resize(size, 2).tolist()
    return int(height), int(width)
