"""The `tiff_to_tensor` model."""

from unspool.serving.handlers import tiff
from unspool.serving.handlers.handler import Handler
from unspool.serving.models.base import Model
from unspool.serving.models.pinning import reuse_heap


class TiffToTensor(Model):
    def load(self) -> Handler:
        if self.device == "gpu":  # On the CPU it would keep results too.
            reuse_heap()
        return tiff.TiffToTensor(self.device)
