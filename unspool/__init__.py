"""Encoded bytes in, model-ready tensors out."""

import importlib
from typing import TYPE_CHECKING, Any

from unspool.common import driver  # noqa: F401  It has to see forks that come before its first use.
from unspool.common.errors import InputError, SetupError

if TYPE_CHECKING:
    from unspool.codec import Codec
    from unspool.images.batch import read_images
    from unspool.loading.pack.iterables import pack
    from unspool.tiff import read_tiffs
    from unspool.video import read_frames

__all__ = ["Codec", "InputError", "SetupError", "pack", "read_frames", "read_images", "read_tiffs"]

# Each of these pulls in a large library, so it is imported on first use.
_HOMES = {
    "Codec": "unspool.codec",
    "pack": "unspool.loading.pack.iterables",
    "read_images": "unspool.images.batch",
    "read_tiffs": "unspool.tiff",
    "read_frames": "unspool.video",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unspool' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
