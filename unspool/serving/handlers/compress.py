"""`compress`: an image file to a .nic file."""

from typing import TYPE_CHECKING

import numpy as np

from unspool.common.errors import InputError
from unspool.images import read_image
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request

if TYPE_CHECKING:
    from unspool.codec import Codec

DEFAULT_QUALITY = 3.0


class Compress(Handler):
    def __init__(self, codec: "Codec") -> None:
        self.codec = codec

    def answer(self, request: Request) -> Outputs:
        (data,), (name,), quality = request.files, request.names, chosen_quality(request)
        image = read_image(data, name)
        request.decoded_pixels = image.shape[0] * image.shape[1]
        return {"bitstream": np.frombuffer(self.codec.encode(image, quality), np.uint8)[None]}


def chosen_quality(request: Request) -> float:
    given = request.options.get("quality")
    value = DEFAULT_QUALITY if given is None else round(given.item(), 6)  # FP32 3.3 must mean what Python's 3.3 does
    if not 1 <= value <= 6:
        raise InputError(f"quality is {value:g}; give a number from 1 to 6.")
    return value
