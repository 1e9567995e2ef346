"""Masks: a class id for each pixel, which nothing may blend, recolour or code lossily."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unspool.common.errors import InputError
from unspool.loading.fields.images import Screen, is_nic, read_stored
from unspool.loading.fields.shared_codec import shared_codec
from unspool.loading.fields.values import is_npy, read_npy

_MODES_OF_IDS = ("1", "P", "L", "I")  # whose values are not the colours that a viewer shows, or need not be


def read_mask(value: Any, name: str, size: tuple[int, int], screen: Screen) -> np.ndarray:
    """H,W, or C,H,W for a file of several bands or an array of several masks. `size` is the image's."""
    name = f"The mask of {name}"
    mask = (
        read_npy(value, name)
        if is_npy(value)
        else _read_file(value, name, screen)
        if isinstance(value, bytes)
        else value
    )
    if not isinstance(mask, np.ndarray) or mask.ndim not in (2, 3) or mask.dtype.kind not in "biu":
        raise InputError(f"{name} is not an image or an H,W array of whole numbers. Store class ids.")
    if mask.shape[-2:] != size:
        raise InputError(f"{name} has the size {mask.shape[-2:]}, and its image {size}. They must be the same.")
    return mask.view(np.uint8) if mask.dtype == bool else mask


def _read_file(file: bytes, name: str, screen: Screen) -> np.ndarray:
    if is_nic(file):
        if screen.verify(file, name).max_error != 0:
            raise InputError(f"{name} was coded lossily, which changes class ids. Encode it with --max-error 0.")
        pixels = np.atleast_3d(shared_codec(screen.checkpoint_path, "cpu").decode_batch([file], names=[name])[0])
    elif (ids := _stored_ids(file, name)) is not None:
        return ids
    else:
        pixels = read_stored(file, name).pixels
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels.transpose(2, 0, 1)


def _stored_ids(file: bytes, name: str) -> np.ndarray | None:
    """What `np.array(Image.open(file))` gives, since that is what masks are made for."""
    image = None
    with suppress(Exception):  # the other reader will put it into words
        image = Image.open(io.BytesIO(file), formats=("PNG", "TIFF", "GIF", "BMP"))
    if image is None or image.mode not in _MODES_OF_IDS or getattr(image, "n_frames", 1) > 1:
        return None
    if image.mode != "I":
        read_stored(file, name)  # refuses damage, which Pillow can be set to fill with zeros
    try:
        ids = np.array(ImageOps.exif_transpose(image))
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InputError(f"{name} is damaged: {error}. Save it again.") from error
    return ids.astype(np.uint8) if ids.dtype == bool else ids
