"""What may be encoded, and how. None of this needs a device, so a command can check it before any work."""

from dataclasses import dataclass

import numpy as np

from unspool.codec.format.header import TUNES
from unspool.codec.format.version2 import SAMPLE_TYPES
from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.common.limits import check_limit

EFFORTS = (1, 2, 3)
LARGEST_ERROR = 2**16 - 1


def is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


@dataclass(frozen=True)
class EncodeOptions:
    """With `max_error` the method is exact, and the other three do not apply."""

    quality: float = 3
    tune: str = "psnr"
    effort: int = 1
    max_error: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.quality, int | float | np.integer | np.floating) and 1 <= self.quality <= 6):
            raise InputError(f"quality is {self.quality!r}; give a number from 1 to 6.")
        if not isinstance(self.tune, str) or self.tune not in TUNES:
            raise InputError(f'tune is {self.tune!r}; use "psnr" for people or "vision" for models.')
        if not is_whole(self.effort) or self.effort not in EFFORTS:
            raise InputError(f"effort is {self.effort!r}; give 1, 2 or 3.")
        if self.max_error is not None and not (is_whole(self.max_error) and 0 <= self.max_error <= LARGEST_ERROR):
            raise InputError(
                f"max_error is {self.max_error!r}; give a whole number from 0 (lossless) to {LARGEST_ERROR}."
            )

    def check_image(self, image: Array, name: str) -> None:
        if not hasattr(image, "dtype") or not isinstance(image.dtype, np.dtype):
            raise InputError(f"{name} is a {type(image).__name__}; give a NumPy or CuPy array.")
        dtype, is_exact = image.dtype.newbyteorder("="), self.max_error is not None
        if dtype not in SAMPLE_TYPES:
            kind = {"i": "signed ", "f": "floating-point "}.get(dtype.kind, "")
            raise InputError(
                f"{name} has {kind}{dtype.name} samples, which .nic cannot hold. "
                "Use uint8 or uint16, or int16 with max_error."
            )
        if dtype.kind == "i" and not is_exact:
            raise InputError(f"{name} has signed int16 samples, which need max_error (--max-error). 0 is lossless.")
        if image.ndim not in (2, 3, 3 + is_exact) or not image.size:
            raise InputError(
                f"{name} has shape {image.shape}; give height x width or height x width x bands. "
                "With max_error, a stack of pages x height x width x bands works too."
            )
        *pages, height, width, bands = image.shape if image.ndim > 2 else (*image.shape, 1)
        check_size(height * (pages[0] if pages else 1), width, bands, name)


def check_size(height: int, width: int, bands: int, name: str) -> None:
    check_limit("bands", bands, name)
    # Memory follows the samples, so each further three bands count as another image.
    check_limit("pixels", height * width * -(-bands // 3), name)
