"""The Python steps of the `reconstruct` ensemble: validate, (DALI), encode, (TensorRT), assemble.

An ensemble cannot loop, so the whole image normally goes through the synthesis engine as one canvas. If that is taller
than the engine takes, `Encode` passes on a canvas of one latent instead, and `Assemble` calls it sheet by sheet.
"""

import contextlib
import math
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from unspool.common.band_meaning import BandMeaning
from unspool.common.devices import Array, array_module, to_host
from unspool.common.errors import InputError
from unspool.images import describe_image
from unspool.images.dali_input import for_dali
from unspool.serving.handlers.compress import chosen_quality
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request

if TYPE_CHECKING:
    from unspool.codec.staged import StagedCodec


class Validate(Handler):
    """Does what a serialized pipeline cannot: checks the file, fills in defaults, rewrites what DALI would misread."""

    def answer(self, request: Request) -> Outputs:
        (data,), (name,), quality = request.files, request.names, chosen_quality(request)
        (page,) = request.numbers("page")
        source = describe_image(data, name, page, metadata=True)
        request.check_result_size(4 * math.prod(source.shape))
        request.decoded_pixels = math.prod(source.shape[:2])
        file, dtype = for_dali(data, name, page=page)
        return {
            "file": file[None],
            "encoded": file[None],
            "white_level": np.array([[np.iinfo(dtype).max]], np.int64),
            "checked_quality": np.array([[quality]], np.float32),
            "details": np.frombuffer(msgpack.packb([source.meaning.to_bytes(), source.nodata, source.tags]), np.uint8)[
                None
            ],
        }


class Encode(Handler):
    def __init__(self, encoder: "StagedCodec", decoder: "StagedCodec", canvas_rows: int | None = None) -> None:
        self.canvas_rows = canvas_rows
        self.encoder, self.decoder, self.xp = encoder, decoder, array_module(decoder.device)

    def rest(self) -> None:
        self.encoder.drop_encoder_buffers()

    def answer(self, request: Request) -> Outputs:
        (pixels,) = self.xp.asarray(request.options["pixels"])
        white_level = request.options["white_level"].item()
        image = self.xp.empty(pixels.shape, np.min_scalar_type(white_level))
        # A few rows at a time, so that no second FP32 copy of a huge image is made. FP32 holds every 16-bit level.
        rows = max(1, 2**24 // pixels[0].size)
        for top in range(0, len(image), rows):
            image[top : top + rows] = self.xp.rint(pixels[top : top + rows] * np.float32(white_level))
        height, width, bands = image.shape
        details = source_details(request, bands)
        data = self.encoder.encode(image[..., 0] if bands == 1 else image, chosen_quality(request), **details)
        latents, inside = self.canvas(data)
        return {
            "bitstream": np.frombuffer(data, np.uint8)[None],
            "bits_per_pixel": np.array([[8 * len(data) / (height * width)]], np.float32),
            "latents": latents,
            "inside": inside,
        }

    def canvas(self, data: bytes) -> tuple[Array, Array]:
        if self.canvas_rows is None:
            return self.decoder.expand([data])
        with contextlib.suppress(InputError):  # No engine takes a canvas so tall.
            latents, inside = self.decoder.expand([data])
            if latents.shape[1] <= self.canvas_rows:
                return latents, inside
        channels = self.decoder.checkpoint.latent_channels
        return self.xp.zeros((1, 1, 1, channels), np.float16), self.xp.zeros((1, 1, 1, 1), np.float16)


def source_details(request: Request, bands: int) -> dict[str, Any]:
    """What `compress` stores besides pixels, so that both make the same file. Older repositories do not pass it."""
    if "details" not in request.options:
        return {}
    meaning, nodata, tags = msgpack.unpackb(request.options["details"].tobytes(), use_list=False, strict_map_key=False)
    return {"meaning": BandMeaning.from_bytes(meaning, bands), "nodata": nodata, "tags": tags}


class Assemble(Handler):
    def __init__(self, codec: "StagedCodec") -> None:
        self.codec = codec

    def answer(self, request: Request) -> Outputs:
        (data,) = to_host(request.options["bitstream"])
        blocks = request.options["blocks"]
        is_one_latent = blocks.shape[1:3] == (2, 2)
        (image,) = self.codec.decode_batch([data]) if is_one_latent else self.codec.assemble([data], blocks)
        planes = image.reshape(*image.shape[:2], -1).transpose(2, 0, 1).astype(np.float32, order="C")
        planes /= np.float32(np.iinfo(image.dtype).max)
        return {"image": planes[None]}
