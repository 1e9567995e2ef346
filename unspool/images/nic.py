"""Pictures to `.nic` files and back, with everything that their sources said about them."""

from collections.abc import Sequence

import numpy as np

from unspool.codec import Codec, EncodeOptions, read_header, read_tags
from unspool.common.devices import to_host
from unspool.common.sources import Source, source_name
from unspool.images.picture import Picture


def encode_picture(codec: Codec, picture: Picture, options: EncodeOptions, name: str) -> bytes:
    """Read the picture with `metadata=True` to keep its tags. One band decodes as H,W."""
    pixels = picture.pixels[..., 0] if picture.pixels.shape[2:] == (1,) else picture.pixels
    return codec.encode_batch(
        [pixels],
        options.quality,
        [name],
        tune=options.tune,
        effort=options.effort,
        max_error=options.max_error,
        nodata=[picture.nodata],
        meanings=[picture.meaning],
        tags=[picture.tags],
    )[0]


def decode_picture(
    codec: Codec, source: Source, region: Sequence[int] | None = None, page: int | None = None
) -> Picture:
    name = source_name(source)
    header, pixels = read_header(source, name), to_host(codec.decode(source, region, page=page))
    return Picture(np.atleast_3d(pixels), header.meaning, header.nodata, read_tags(source, name))


def usual_suffix(source: Source) -> str:
    """The extension to decode a file to when the user names none. No tile is read."""
    header = read_header(source)
    if header.method == "exact":
        return ".tif"
    return Picture(
        np.empty((0, 0, header.bands), header.dtype), header.meaning, header.nodata, read_tags(source)
    ).suffix
