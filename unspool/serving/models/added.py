"""The Python models that `unspool add-model` writes. Their preprocessing is in the parameters of their configs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from unspool.common.devices import Array
from unspool.common.errors import SetupError
from unspool.common.heap import reuse_heap
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.network_input import NetworkInput
from unspool.serving.models.base import Model


class Images(Model):
    feeds_ensemble = True

    def load(self) -> Handler:
        from unspool.serving.handlers.images import ImagesForNetwork
        from unspool.serving.models.codec import load_codec

        if self.device == "gpu":  # as in `tiff_to_tensor`
            reuse_heap()
        return ImagesForNetwork(load_codec(self), network_input(self))


class Clips(Model):
    feeds_ensemble = True

    def load(self) -> Handler:
        from unspool.serving.handlers.video import ClipsForNetwork

        return ClipsForNetwork(self.device, network_input(self), self.use_device)


class TiledImages(Model):
    def load(self) -> Handler:
        from unspool.serving.handlers.tiles import TiledNetwork
        from unspool.serving.models.codec import load_codec

        self.wanted, self.pinner = network_input(self), None  # Its results are stitched on the host.
        (overlap,), (batch,) = (numbers(self, key, int) or [0] for key in ("overlap", "tiles_at_once"))
        return TiledNetwork(load_codec(self), self.wanted, overlap, batch, self.run_network)

    def run_network(self, tiles: Array) -> Outputs:
        names = [tensor["name"] for tensor in self.config["output"]]
        return dict(zip(names, self.call_model({self.wanted.name: tiles}, names), strict=True))


def numbers(model: Model, key: str, kind: Callable[[str], Any]) -> Any:
    text = model.parameter(key) or ""
    try:
        return tuple(map(kind, text.replace(", ", " ").split())) or None
    except ValueError:
        raise SetupError(
            f"{model.config['name']} has the parameter {key} {text!r}; give numbers such as 0.5, with spaces between."
        ) from None


def network_input(model: Model) -> NetworkInput:
    bands = model.parameter("bands") or ""
    return NetworkInput(
        name=str(model.parameter("input")),
        dtype=np.dtype(triton.triton_string_to_numpy(model.parameter("input_type"))),
        shape=numbers(model, "input_shape", int),
        axes=str(model.parameter("input_axes")),
        size=numbers(model, "size", int),
        crop=numbers(model, "crop", int),
        bands=bands if bands.isalpha() else numbers(model, "bands", int),
        mean=numbers(model, "mean", float),
        std=numbers(model, "std", float),
        white_level=(numbers(model, "white_level", float) or [None])[0],
    )
