"""The `tiff_to_tensor` model."""

from unspool.common.heap import reuse_heap
from unspool.serving.handlers import tiff
from unspool.serving.handlers.handler import Handler
from unspool.serving.models.base import Model


class TiffToTensor(Model):
    waits_for_request = True

    def load(self) -> Handler:
        if self.device == "gpu":  # The stub copies each input to the heap. On the CPU, results would stay too.
            reuse_heap()
        return tiff.TiffToTensor(self.device)
