"""Loading for PyTorch training loops."""

from unspool.loading.loader import Loader
from unspool.loading.single_images import PackedDataset, is_image_file, load_image

__all__ = ["Loader", "PackedDataset", "is_image_file", "load_image"]
