"""An image together with what its file says about it."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from unspool.common.band_meaning import BandMeaning, Tags
from unspool.tiff.metadata import is_scientific

PageChoice: TypeAlias = int | Literal["all"] | None


@dataclass(frozen=True)
class ImageDescription:
    shape: tuple[int, int, int]  # height, width and bands of one page
    dtype: np.dtype
    meaning: BandMeaning
    pages: int = 1  # that were asked for
    nodata: int | None = None
    tags: Tags = field(default_factory=dict)
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True)
class Picture:
    """Pixels as a viewer shows them: upright, in their own colours, and with white at the top of their type.

    Where a TIFF stores them otherwise, `tags` says how, and `write_picture` stores them that way again.
    """

    pixels: np.ndarray  # H,W,C, or P,H,W,C for a stack of pages; uint8, uint16 or int16
    meaning: BandMeaning
    nodata: int | None = None  # the sample that stands for no measurement
    tags: Tags = field(default_factory=dict)
    dropped: tuple[str, ...] = ()  # what the source holds besides

    @property
    def suffix(self) -> str:
        """The extension to write it with when the user names none."""
        is_plain = self.pixels.shape[2:] == (self.meaning.colour_bands,) and self.meaning.colour in ("gray", "rgb")
        is_measured = self.nodata is not None or self.pixels.dtype.kind != "u" or is_scientific(self.tags)
        return ".png" if is_plain and not is_measured else ".tif"
