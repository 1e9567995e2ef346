"""The array that a clip's frames are written to, turned and resized."""

from collections import defaultdict

import numpy as np
from PIL import Image

from unspool.common.devices import Array
from unspool.video.appearance import Orientation


class FrameArray:
    """A T,H,W,3 result on the host. Several threads may fill in different frames."""

    def __init__(self, frames: list[int], size: tuple[int, int], orientation: Orientation) -> None:
        self.size, self.orientation = size, orientation
        self.slots: dict[int, list[int]] = defaultdict(list)
        for slot, frame in enumerate(frames):
            self.slots[frame].append(slot)
        self.array = self._allocate((len(frames), *size, 3))

    def _allocate(self, shape: tuple[int, ...]) -> Array:
        return np.empty(shape, np.uint8)

    def put(self, frame: int, pixels: np.ndarray) -> None:
        """Take a frame's H,W,3 pixels, as stored, from the host."""
        pixels = self.orientation.apply(pixels)
        if pixels.shape[:2] != self.size:
            pixels = np.asarray(Image.fromarray(pixels).resize(self.size[::-1], Image.Resampling.BILINEAR))
        self.array[self.slots[frame]] = pixels
