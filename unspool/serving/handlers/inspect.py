"""`inspect`: each file's shape and sample type, from its headers."""

from typing import NamedTuple

import numpy as np

from unspool.codec import MAGIC, read_header
from unspool.common.errors import InputError
from unspool.images import describe_image, sniff
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request
from unspool.tiff import describe_tiff

DTYPE_NAME_BYTES = 16


class Description(NamedTuple):
    shape: tuple[int, ...]  # H,W or H,W,C or T,H,W,C
    dtype: np.dtype


class Inspect(Handler):
    def answer(self, request: Request) -> Outputs:
        found = [describe(*each) for each in zip(request.files, request.names, request.numbers("page"), strict=True)]
        shapes = [each.shape for each in found]
        dtypes = np.array([np.dtype(each.dtype).name for each in found], f"S{DTYPE_NAME_BYTES}")
        return {
            "shape": np.array([(*shape, 1) if len(shape) == 2 else shape[-3:] for shape in shapes], np.int64),
            "frames": np.array([shape[:1] if len(shape) == 4 else [1] for shape in shapes], np.int64),
            "rank": np.array([[len(shape)] for shape in shapes], np.int64),
            "dtype": dtypes.view(np.uint8).reshape(len(found), DTYPE_NAME_BYTES),
        }


def describe(data: np.ndarray, name: str, page: int | None) -> Description:
    if data[: len(MAGIC)].tobytes() == MAGIC:
        header = read_header(data, name)
        return Description(header.shape, header.dtype)
    kind = sniff(data)
    if kind == "tiff":
        tiff = describe_tiff(data, name=name, page=page)
        return Description(tiff.shape, tiff.stored_dtype)
    if kind is not None:
        image = describe_image(data, name)
        return Description(image.shape, image.dtype)
    from unspool.video import describe_clip

    try:
        clip = describe_clip(data, name)
    except InputError as error:
        raise InputError(f"{name} is not a .nic file or an image, and it cannot be read as a clip: {error}") from error
    return Description((clip.frames, clip.height, clip.width, 3), np.dtype(np.uint8))
