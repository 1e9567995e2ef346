"""The `image_to_tensor` model."""

from unspool.common.heap import reuse_heap
from unspool.serving.handlers import images
from unspool.serving.handlers.handler import Handler
from unspool.serving.models.base import Model
from unspool.serving.models.codec import load_codec


class ImageToTensor(Model):
    waits_for_request = True

    def load(self) -> Handler:
        if self.device == "gpu":  # as in `tiff_to_tensor`
            reuse_heap()
        return images.ImageToTensor(load_codec(self))
