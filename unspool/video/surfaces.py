"""How NVDEC lays out a decoded frame, and what its samples mean."""

from dataclasses import dataclass

import av
import numpy as np

# The shares of red and blue in luma, by ITU-T H.273 code. Like FFmpeg, take an unspecified matrix (2) for BT.601.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)} | dict.fromkeys(
    (2, 5, 6), (0.299, 0.114)
)


@dataclass(frozen=True)
class SurfaceFormat:
    """Samples above 8 bits fill the high bits of 16. Subsampled chroma is interleaved."""

    bits: int
    subsampled: bool

    @property
    def sample_bytes(self) -> int:
        return 1 if self.bits == 8 else 2

    def pack(self, frame: av.VideoFrame) -> np.ndarray:
        """The samples of the surface that holds the same picture as a frame from FFmpeg."""
        luma, *chroma = (
            np.frombuffer(memoryview(plane), f"<u{self.sample_bytes}").reshape(plane.height, -1)[:, : plane.width]
            for plane in frame.planes
        )
        samples = np.concatenate([luma, np.stack(chroma, axis=-1 if self.subsampled else 0)], axis=None)
        return samples << (8 * self.sample_bytes - self.bits)

    def rgb_matrix(self, matrix: int, full_range: bool) -> np.ndarray:
        """The 3x4 matrix from a surface's (Y, U, V, 1) to RGB in 0..255."""
        red, blue = LUMA_WEIGHTS[matrix]
        luma = np.array([red, 1 - red - blue, blue])
        from_rgb = np.stack([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
        level = 256 ** (self.sample_bytes - 1)  # one 8-bit step
        whole = 256 - 2.0 ** (8 - self.bits)
        spans = np.array([whole] * 3 if full_range else [219, 224, 224]) * level
        zeros = np.array([0 if full_range else 16, 128, 128]) * level
        weights = 255 * np.linalg.inv(from_rgb) / spans
        return np.column_stack([weights, -weights @ zeros]).astype(np.float32)


SURFACE_FORMATS = {
    name.format(chroma): SurfaceFormat(bits, subsampled=chroma == 420)
    for chroma in (420, 444)
    for name, bits in (("yuv{}p", 8), ("yuvj{}p", 8), ("yuv{}p10le", 10), ("yuv{}p12le", 12))
}
