"""The `compress` and `decompress` models."""

from typing import Any

import numpy as np

from unspool.codec.staged import StagedCodec
from unspool.common.devices import Array
from unspool.serving.handlers import compress, decompress
from unspool.serving.handlers.handler import Handler
from unspool.serving.models.base import Model


def load_codec(model: Model, device: str | None = None, **options: Any) -> StagedCodec:
    checkpoint = model.parameter("checkpoint")
    return StagedCodec(model.folder / checkpoint if checkpoint else None, device or model.device, **options)


def load_encoder(model: Model) -> StagedCodec:
    codec = load_codec(model, model.parameter("encoder_device"))
    # Engines are built on first use. Doing that now keeps it out of the first request, and fails the start instead.
    codec.encode(np.zeros((16, 16, 3), np.uint8))
    return codec


def load_decoder(model: Model) -> StagedCodec:
    """It sends latents of the repository's own weights to the `synthesis` model, and decodes any others itself."""

    def synthesize(latents: Array, inside: Array) -> Array:
        return model.call_model({"latents": latents, "inside": inside}, ["blocks"])[0]

    return load_codec(model, synthesize=synthesize if model.parameter("calls") else None)


class Compress(Model):
    def load(self) -> Handler:
        return compress.Compress(load_encoder(self), self.parameter("keep_metadata") == "yes")


class Decompress(Model):
    def load(self) -> Handler:
        return decompress.Decompress(load_decoder(self))
