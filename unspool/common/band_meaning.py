"""What an image's bands mean, and the form in which a source's metadata travels with them.

The meaning is decided once, from the file's own tags, by `unspool.images`. A `.nic` file stores it, and whatever turns
the bands into RGB follows it. Nothing else guesses from the number of bands.
"""

import struct
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

Colour: TypeAlias = Literal["data", "gray", "rgb", "cmyk", "lab"]
Tags: TypeAlias = dict[int, tuple[int, bytes]]  # TIFF tag code: TIFF type, and the values as little-endian bytes

# A colour's place here is its code in stored files, so new ones go last.
COLOUR_BANDS: dict[Colour, int] = {"data": 0, "gray": 1, "rgb": 3, "cmyk": 4, "lab": 3}
_NAMES = {"data": "data", "gray": "gray", "rgb": "RGB", "cmyk": "CMYK", "lab": "Lab"}
_STORED = struct.Struct("<BBH")  # colour, flags, alpha's band
_HAS_ALPHA, _PREMULTIPLIED = 1, 2


@dataclass(frozen=True)
class BandMeaning:
    """The leading bands hold `colour`, band `alpha` is opacity, and any other band is plain data.

    In CMYK, 0 is no ink. In Lab, a and b are 0 at the middle of the samples' range.
    """

    colour: Colour
    alpha: int | None = None
    premultiplied: bool = False

    @classmethod
    def assumed(cls, bands: int, dtype: DTypeLike) -> Self:
        """For an array with no tags. In 8 bits a second or fourth band is usually alpha, and in 16 a measurement."""
        if bands in (2, 4) and np.dtype(dtype) == np.uint8:
            return cls("gray" if bands == 2 else "rgb", bands - 1)
        return cls("gray" if bands == 1 else "rgb" if bands in (3, 4) else "data")

    @classmethod
    def from_bytes(cls, stored: bytes, bands: int) -> Self:
        """The opposite of `to_bytes`. Raises ValueError unless it is a meaning that an image of `bands` can have."""
        if len(stored) == _STORED.size and stored[0] < len(COLOUR_BANDS):
            code, flags, alpha = _STORED.unpack(stored)
            meaning = cls(list(COLOUR_BANDS)[code], alpha if flags & _HAS_ALPHA else None, bool(flags & _PREMULTIPLIED))
            if meaning.to_bytes() == stored:
                meaning.check(bands)
                return meaning
        raise ValueError(f"the bands' meaning, {bytes(stored).hex()}, is unknown")

    def to_bytes(self) -> bytes:
        flags = _HAS_ALPHA * (self.alpha is not None) + _PREMULTIPLIED * self.premultiplied
        return _STORED.pack(list(COLOUR_BANDS).index(self.colour), flags, self.alpha or 0)

    @property
    def colour_bands(self) -> int:
        return COLOUR_BANDS[self.colour]

    def check(self, bands: int) -> None:
        """Raise ValueError unless an image of so many bands can have this meaning."""
        if self.colour not in COLOUR_BANDS:
            raise ValueError(f"the colour is {self.colour!r}, and must be one of {', '.join(COLOUR_BANDS)}")
        if self.alpha is None:
            fits = self.colour_bands <= bands and not self.premultiplied
        else:
            fits = max(1, self.colour_bands) <= self.alpha < bands
        if not fits:
            raise ValueError(f"{bands} bands cannot be {self}")

    def __str__(self) -> str:
        alpha = f" with {'premultiplied ' * self.premultiplied}alpha in band {self.alpha}"
        return _NAMES[self.colour] + ("" if self.alpha is None else alpha)
