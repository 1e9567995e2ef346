"""Loading for PyTorch training loops."""

from unspool.loading.image_files import is_image_file, load_image
from unspool.loading.loader import Loader

__all__ = ["Loader", "is_image_file", "load_image"]
