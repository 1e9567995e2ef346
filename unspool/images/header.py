"""What the readers of PNG, JPEG and Pillow's formats find ahead of the pixels."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from unspool.common.band_meaning import BandMeaning, Tags
from unspool.tiff.metadata import photo_tags

EXIF_ORIENTATION = 274


@dataclass
class PhotoHeader:
    height: int  # as stored
    width: int
    bands: int  # gray or RGB, and then perhaps alpha
    dtype: np.dtype
    decode: Callable[[], np.ndarray]  # gives H,W or H,W,C, as stored
    exif: bytes = b""
    xmp: bytes = b""
    icc_profile: bytes = b""
    dots_an_inch: tuple[float, float] | None = None  # across and down
    dropped: list[str] = field(default_factory=list)

    @property
    def meaning(self) -> BandMeaning:
        return BandMeaning("gray" if self.bands < 3 else "rgb", None if self.bands % 2 else self.bands - 1)

    def orientation(self) -> int:
        if not (self.exif or self.xmp):
            return 1
        holder = Image.new("1", (0, 0))
        holder.info = {key: value for key, value in (("exif", self.exif), ("xmp", self.xmp)) if value}
        try:
            orientation = holder.getexif().get(EXIF_ORIENTATION, 1)
        except (SyntaxError, ValueError, OSError, struct.error):
            return 1  # viewers show a picture whose EXIF block is broken
        return int(orientation) if orientation in range(1, 9) else 1

    def metadata(self) -> tuple[Tags, tuple[str, ...]]:
        """The tags to keep, and the names of what is not kept."""
        resolution = self.dots_an_inch[::-1] if self.dots_an_inch and self.orientation() > 4 else self.dots_an_inch
        others = [name for name, block in (("EXIF", self.exif), ("XMP", self.xmp)) if block]
        return photo_tags(self.icc_profile, resolution), (*others, *dict.fromkeys(self.dropped))
