"""The Python steps of the `reconstruct` ensemble: validate, (DALI), encode, (TensorRT), assemble."""

import math

import numpy as np

from unspool.serving.handlers import request as requests
from unspool.serving.models.base import Model, Outputs, Request, host_input


class Validate(Model):
    """Does what a serialized pipeline cannot: checks the file, fills in defaults, rewrites what DALI would misread."""

    def load(self) -> None:
        from unspool.images import describe_image
        from unspool.images.dali_input import for_dali

        self.describe_image, self.for_dali = describe_image, for_dali

    def answer(self, request: Request) -> Outputs:
        (data,), (name,) = requests.files(request)
        quality = requests.quality(request)
        requests.check_result_size(self, request, 4 * math.prod(self.describe_image(data, name).shape))
        file, dtype = self.for_dali(data, name)
        return {
            "file": np.frombuffer(file, np.uint8)[None],
            "white_level": np.array([[np.iinfo(dtype).max]], np.int64),
            "checked_quality": np.array([[quality]], np.float32),
        }


class Encode(Model):
    def load(self) -> None:
        from unspool.serving.models.codec import load_codec, load_encoder

        self.codec, self.encode = load_codec(self), load_encoder(self)

    def answer(self, request: Request) -> Outputs:
        (pixels,) = self.device_input(request, "pixels")
        white_level = host_input(request, "white_level").item()
        image = self.arrays.empty(pixels.shape, np.min_scalar_type(white_level))
        # In bands, so that no second FP32 copy of a huge image is made. FP32 holds every 16-bit level exactly.
        rows = max(1, 2**24 // pixels[0].size)
        for top in range(0, len(image), rows):
            image[top : top + rows] = self.arrays.rint(pixels[top : top + rows] * np.float32(white_level))
        height, width, bands = image.shape
        data = self.encode(image[..., 0] if bands == 1 else image, requests.quality(request))
        latents, inside = self.codec.expand([data])
        return {
            "bitstream": np.frombuffer(data, np.uint8)[None],
            "bits_per_pixel": np.array([[8 * len(data) / (height * width)]], np.float32),
            "latents": latents,
            "inside": inside,
        }


class Assemble(Model):
    def load(self) -> None:
        from unspool.serving.models.codec import load_codec

        self.codec = load_codec(self)

    def answer(self, request: Request) -> Outputs:
        (data,) = host_input(request, "bitstream")
        (image,) = self.codec.assemble([data], self.device_input(request, "blocks"))
        planes = image.reshape(*image.shape[:2], -1).transpose(2, 0, 1).astype(np.float32, order="C")
        planes /= np.float32(np.iinfo(image.dtype).max)
        return {"image": planes[None]}
