"""Translating a torchvision transform into operations. It is read by attribute, so torchvision is not imported."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from unspool.common.errors import InputError
from unspool.loading.transforms import operations

SUPPORTED = (
    "RandomResizedCrop, Resize, CenterCrop, RandomCrop, RandomHorizontalFlip, RandomVerticalFlip, ColorJitter, "
    "ToTensor, ToImage, PILToTensor, ToDtype, ConvertImageDtype and Normalize"
)
_INTERPOLATIONS = {
    "nearest": "INTERP_NN",
    "nearest-exact": "INTERP_NN",
    "bilinear": "INTERP_LINEAR",
    "bicubic": "INTERP_CUBIC",
    "lanczos": "INTERP_LANCZOS3",
}
_PILLOW_CODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_FLOAT_TYPES = {"torch.float32": "FLOAT", "torch.float16": "FLOAT16"}


def translate(transform: Any) -> list[operations.Operation]:
    """The last operation gives C,H,W in the final type."""
    translator = _Translator()
    for part in _flatten(transform):
        translator.add(part)
    return translator.finish()


def _kind(transform: Any) -> str | None:
    """None for a user's class, which may do anything even if it has a torchvision name or parent."""
    return type(transform).__name__ if type(transform).__module__.startswith("torchvision.transforms") else None


def _flatten(transform: Any) -> Iterator[Any]:
    if _kind(transform) == "Compose" or isinstance(transform, list | tuple):
        for part in getattr(transform, "transforms", transform):
            yield from _flatten(part)
    elif transform is not None:
        yield transform


def _unsupported(transform: Any, detail: str = "") -> InputError:
    name = getattr(transform, "__name__", type(transform).__name__)
    return InputError(
        f"The transform {name}{detail} cannot run in DALI. The loader supports torchvision's {SUPPORTED}. "
        "Remove it, or apply it to the batches that the loader yields."
    )


class _Translator:
    """Scaling is put off for as long as possible, so that pixels stay uint8 and one operator does all of it."""

    def __init__(self) -> None:
        self._operations: list[operations.Operation] = []
        self._scale, self._shift = np.ones(3), np.zeros(3)
        self._dtype = "UINT8"
        self._is_tensor = self._normalized = False

    def add(self, transform: Any) -> None:
        match _kind(transform):
            case "RandomResizedCrop":
                area = operations.RandomArea((0.0,), tuple(transform.scale), tuple(transform.ratio))
                self._append(area, self._resize(transform, _pair(transform.size), None))
            case "Resize":
                sides = [] if transform.size is None else np.ravel(transform.size).tolist()
                size = _pair(sides) if len(sides) == 2 else next(iter(sides), None)
                self._append(self._resize(transform, size, transform.max_size))
            case "CenterCrop":
                self._append(operations.CenterCrop((0.0,), _pair(transform.size)))
            case "RandomCrop":
                self._append(self._random_crop(transform))
            case "RandomHorizontalFlip" | "RandomVerticalFlip" as kind:
                self._operations.append(operations.Flip(kind == "RandomHorizontalFlip", transform.p))
            case "ColorJitter":
                self._color_jitter(transform)
            case "ToTensor":
                self._to_dtype(transform, "torch.float32", scale=True)
            case "ToDtype" | "ConvertImageDtype":
                self._to_dtype(transform, str(transform.dtype), scale=getattr(transform, "scale", True))
            case "Normalize":
                self._normalize(transform)
            case "ToImage" | "PILToTensor":
                self._is_tensor = True
            case "ToPureTensor" | "RGB" | "Identity":
                pass
            case _:
                raise _unsupported(transform)

    def finish(self) -> list[operations.Operation]:
        return [*self._operations, self._rescale(self._dtype, "CHW")]

    def _rescale(self, dtype: str, layout: str) -> operations.Rescale:
        return operations.Rescale(tuple(self._scale.tolist()), tuple(self._shift.tolist()), dtype, layout)

    def _append(self, *geometry: operations.Operation) -> None:
        if self._normalized:  # padding with zeros now means padding with the mean colour
            self._operations.append(self._rescale("FLOAT", "HWC"))
            self._scale, self._shift = np.ones(3), np.zeros(3)
        self._operations += geometry

    def _resize(self, transform: Any, size: tuple[int, int] | int | None, max_size: int | None) -> operations.Resize:
        mode = getattr(transform.interpolation, "value", transform.interpolation)
        mode = _PILLOW_CODES.get(mode, mode)
        if mode not in _INTERPOLATIONS:
            raise _unsupported(transform, f" with interpolation {mode!r}")
        antialias = bool(transform.antialias) or not self._is_tensor  # Pillow always does
        return operations.Resize(size, max_size, _INTERPOLATIONS[mode], antialias)

    def _random_crop(self, transform: Any) -> operations.RandomCrop:
        if transform.padding_mode != "constant" and (transform.padding or transform.pad_if_needed):
            raise _unsupported(transform, f" with padding_mode {transform.padding_mode!r}")
        if isinstance(transform.fill, dict):
            raise _unsupported(transform, " with a fill for each type")
        if ".v2." in type(transform).__module__:  # which keeps its padding in another order
            left, right, top, bottom = transform.padding or (0, 0, 0, 0)
        else:
            left, top, right, bottom = np.resize(transform.padding or 0, 4).tolist()
        fill = np.resize(transform.fill or 0, 3) / (1 if self._normalized else self._scale)
        return operations.RandomCrop(
            tuple(fill.tolist()), _pair(transform.size), (top, left), (bottom, right), transform.pad_if_needed
        )

    def _color_jitter(self, transform: Any) -> None:
        if self._normalized:
            raise _unsupported(transform, " after Normalize")
        blends = {kind: getattr(transform, kind) for kind in ("brightness", "contrast", "saturation")}
        self._operations.append(
            operations.ColorJitter({kind: span for kind, span in blends.items() if span}, transform.hue)
        )

    def _to_dtype(self, transform: Any, dtype: str, *, scale: bool) -> None:
        if dtype == "torch.uint8" and self._dtype == "UINT8":
            return
        if dtype not in _FLOAT_TYPES:
            raise _unsupported(transform, f" to {dtype}")
        if scale and self._dtype == "UINT8":
            self._scale /= 255
        self._dtype, self._is_tensor = _FLOAT_TYPES[dtype], True

    def _normalize(self, transform: Any) -> None:
        if self._dtype == "UINT8":
            raise InputError("Normalize needs floats. Put ToTensor or ToDtype before it.")
        mean, std = (np.array(np.ravel(values), float) for values in (transform.mean, transform.std))
        if not {len(mean), len(std)} <= {1, 3} or (std <= 0).any():
            raise InputError(f"Normalize has mean {mean} and std {std}. Give 1 or 3 of each, with std above zero.")
        self._scale, self._shift = self._scale / std, (self._shift - mean) / std
        self._normalized = True


def _pair(size: Any) -> tuple[int, int]:
    height, width = np.resize(size, 2).tolist()
    return int(height), int(width)
