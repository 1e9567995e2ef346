"""Keeping nodata through the learned method, which would blur it into data: a chunk marks the samples that have it."""

import zlib
from typing import NamedTuple

import numpy as np

from unspool.codec.format.header import Bitstream, invalid
from unspool.common.devices import Array, array_module, to_host
from unspool.common.sources import Region

MASK_CHUNK = b"mask"
_INFLATED_AT_ONCE = 2**22


def hide_nodata(image: Array, nodata: int) -> tuple[Array, bytes | None]:
    """The image with nodata moved into each band's range of data, which it would stretch, and the chunk's contents."""
    missing = image.reshape(*image.shape[:2], -1) == nodata
    if not missing.any():
        return image, None
    hidden = image.reshape(missing.shape).copy()
    for band in range(missing.shape[2]):
        data = hidden[..., band][~missing[..., band]]
        if data.size:
            hidden[..., band][missing[..., band]] = min(max(nodata, int(data.min())), int(data.max()))
    rows = np.packbits(to_host(missing).reshape(len(missing), -1), axis=1)
    return hidden.reshape(image.shape), zlib.compress(rows.tobytes(), 9, -15)


class Mask(NamedTuple):
    """What puts nodata back into a decoded region."""

    name: str
    nodata: int
    stored: bytes
    row_samples: int
    region: Region

    def restore(self, image: Array) -> None:
        image[image == self.nodata] = self.nodata + (1 if self.nodata < np.iinfo(image.dtype).max else -1)
        if self.stored:
            _, left, height, width = self.region
            bands = image.size // (height * width)
            bits = np.unpackbits(self._rows(), axis=1)[:, left * bands : (left + width) * bands]
            xp = array_module("cpu" if isinstance(image, np.ndarray) else "gpu")
            image[xp.asarray(bits.astype(bool).reshape(image.shape))] = self.nodata

    def _rows(self) -> np.ndarray:
        top, _, height, _ = self.region
        inflater, stored, row_bytes = zlib.decompressobj(-15), self.stored, -(-self.row_samples // 8)
        try:
            for done in range(0, top * row_bytes, _INFLATED_AT_ONCE):
                if not inflater.decompress(stored, min(top * row_bytes - done, _INFLATED_AT_ONCE)):
                    break
                stored = inflater.unconsumed_tail
            return np.frombuffer(inflater.decompress(stored, height * row_bytes), np.uint8).reshape(height, row_bytes)
        except (zlib.error, ValueError):
            raise invalid(self.name, "an unreadable mask of nodata") from None


def mask_of(stream: Bitstream, nodata: int, region: Region) -> Mask:
    row_samples = stream.header.width * stream.header.bands
    return Mask(stream.name, nodata, bytes(stream.chunks.get(MASK_CHUNK, b"")), row_samples, region)
