"""`compress`: an image file to a .nic file."""

import math
from typing import TYPE_CHECKING

import numpy as np

from unspool.common.errors import InputError
from unspool.images import read_picture
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request

if TYPE_CHECKING:
    from unspool.codec.staged import StagedCodec

DEFAULT_QUALITY = 3.0


class Compress(Handler):
    def __init__(self, codec: "StagedCodec", keep_metadata: bool = True) -> None:
        self.codec, self.keep_metadata = codec, keep_metadata

    def rest(self) -> None:
        self.codec.drop_encoder_buffers()

    def answer(self, request: Request) -> Outputs:
        from unspool.codec import EncodeOptions  # `reconstruct`'s first step imports this module, and has no codec.
        from unspool.images.nic import encode_picture

        (data,), (name,) = request.files, request.names
        (page,), (effort,), (max_error,) = map(request.numbers, ("page", "effort", "max_error"))
        options = EncodeOptions(
            chosen_quality(request), chosen_tune(request), 1 if effort is None else effort, max_error
        )
        # Only the exact method holds a stack of pages.
        picture = read_picture(
            data, name, page="all" if page is None and max_error is not None else page, metadata=self.keep_metadata
        )
        request.decoded_pixels = math.prod(picture.pixels.shape[:-1])
        return {
            "bitstream": np.frombuffer(encode_picture(self.codec, picture, options, name), np.uint8)[None],
            # It ends in a zero, because the Python backend cannot pass on a tensor with no elements.
            "dropped": np.frombuffer("\n".join(picture.dropped).encode(errors="replace") + b"\0", np.uint8)[None],
        }


def chosen_quality(request: Request) -> float:
    given = request.options.get("quality")
    value = DEFAULT_QUALITY if given is None else round(given.item(), 6)  # FP32 3.3 must mean what Python's 3.3 does
    if not 1 <= value <= 6:
        raise InputError(f"quality is {value:g}; give a number from 1 to 6.")
    return value


def chosen_tune(request: Request) -> str:
    given = request.text("tune")
    return "psnr" if given is None else given
