"""Single image files, for `ImageFolder`."""

import os

from PIL import Image

from unspool.codec import MAGIC
from unspool.common.sources import source_bytes
from unspool.images import read_photo, to_rgb8
from unspool.loading.data.catalog import Location
from unspool.loading.data.samples import has_image_extension
from unspool.loading.runtime.shared_codec import shared_codec


def load_image(path: Location, *, checkpoint: Location | None = None) -> Image.Image:
    """Read a `.nic`, JPEG, PNG or TIFF file as an RGB image, on the CPU.

    For `ImageFolder(root, loader=load_image, is_valid_file=is_image_file)`.
    """
    name = os.fspath(path)
    data = source_bytes(path, name)
    if data[: len(MAGIC)].tobytes() == MAGIC:
        codec = shared_codec(checkpoint, "cpu")
        return Image.fromarray(to_rgb8(codec.decode_batch([data], names=[name])[0]))
    return Image.fromarray(to_rgb8(read_photo(data, name)))


def is_image_file(path: Location) -> bool:
    """Whether the name ends in `.nic` or another image extension. `ImageFolder` on its own ignores `.nic` files."""
    return has_image_extension(os.fspath(path))
