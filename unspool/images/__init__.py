"""Still images of any format: reading them, what their bands mean, resizing and writing.

`read_images` is in `batch`, which is imported apart because it loads Numba.
"""

from unspool.images.colours import LossNotice, rgb8_losses, to_rgb8
from unspool.images.formats import sniff
from unspool.images.picture import ImageDescription, Picture
from unspool.images.reading import describe_image, read_image, read_picture
from unspool.images.writing import write_image, write_picture

__all__ = [
    "ImageDescription",
    "LossNotice",
    "Picture",
    "describe_image",
    "read_image",
    "read_picture",
    "rgb8_losses",
    "sniff",
    "to_rgb8",
    "write_image",
    "write_picture",
]
