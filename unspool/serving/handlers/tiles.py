"""Running a network over an image that is too large for it, tile by tile.

The image is read one row of tiles at a time, so only that row and the stitched result are ever in memory. A network
sees too little context near a tile's border, so the outer `overlap` pixels of each tile's result are thrown away, and
the neighbouring tile covers them. At the image's own border they are kept. Tiles that reach past the bottom or the
right are padded with zeros after normalization, as the network's own convolutions pad.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unspool.codec import Codec
from unspool.common.devices import Array, array_module, to_host
from unspool.common.errors import SetupError
from unspool.images.batch import describe_result, read_images
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.images import chosen_page
from unspool.serving.handlers.network_input import NetworkInput
from unspool.serving.handlers.request import Request


class Span(NamedTuple):
    """Where a tile lies along one axis of the image, and the part of the result that it gives."""

    start: int
    keep_from: int
    keep_to: int


def spans(length: int, tile: int, overlap: int) -> list[Span]:
    starts = range(0, max(1, length - 2 * overlap), tile - 2 * overlap)
    borders = [0, *(start + overlap for start in starts[1:]), length]
    return [Span(start, *kept) for start, kept in zip(starts, itertools.pairwise(borders), strict=True)]


class Stitched:
    """One output of the network for the whole image. It may be smaller than the input by a whole factor."""

    def __init__(self, first: Array, wanted: NetworkInput, sides: tuple[int, int]) -> None:
        self.axis = 0 if wanted.axes == "HWC" else first.ndim - 2  # of the height
        self.factor = wanted.length("H") // first.shape[self.axis]
        self.shape, self.dtype = list(first.shape), first.dtype
        self.shape[self.axis : self.axis + 2] = map(self.scaled, sides)

    def scaled(self, pixels: int) -> int:
        return -(-pixels // self.factor)

    def window(self, *ranges: tuple[int, int]) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, *(slice(*map(self.scaled, ends)) for ends in ranges))

    def put(self, whole: np.ndarray, tile: Array, *place: Span) -> None:
        inner = self.window(*((span.keep_from - span.start, span.keep_to - span.start) for span in place))
        whole[self.window(*(span[1:] for span in place))] = to_host(tile[inner])


class TiledNetwork(Handler):
    def __init__(
        self, codec: Codec, wanted: NetworkInput, overlap: int, batch: int, network: Callable[[Array], Outputs]
    ) -> None:
        self.codec, self.wanted, self.overlap, self.batch, self.network = codec, wanted, overlap, batch, network
        self.tile = wanted.length("H"), wanted.length("W")
        if not 0 <= 2 * overlap < min(self.tile) or batch < 1:
            raise SetupError(f"An overlap of {overlap} and a batch of {batch} do not fit a tile of {self.tile}.")

    def answer(self, request: Request) -> Outputs:
        options: dict[str, Any] = self.wanted.shaping | chosen_page(request) | {"names": request.names}
        _, bands, height, width = describe_result(request.files, **options).shape
        self.wanted.check_bands(bands, request.names[0])
        options |= {"white_level": self.wanted.white_level, "dtype": self.wanted.read_as}
        request.decoded_pixels = height * width
        columns = spans(width, self.tile[1], self.overlap)
        stitched: dict[str, Stitched] = {}
        for row in spans(height, self.tile[0], self.overlap):
            region = (row.start, 0, min(self.tile[0], height - row.start), width)
            (strip,) = read_images(request.files, region=region, codec=self.codec, device=self.codec.device, **options)
            for first in range(0, len(columns), self.batch):
                run = columns[first : first + self.batch]
                outputs = self.network(self.cut(strip, run))
                if not stitched:
                    stitched = {
                        name: Stitched(outputs[name][0], self.wanted, (height, width)) for name in request.wanted
                    }
                    request.check_result_size(sum(math.prod(s.shape) * s.dtype.itemsize for s in stitched.values()))
                    results = {name: np.empty(output.shape, output.dtype) for name, output in stitched.items()}
                for name, output in stitched.items():
                    for tile, column in zip(outputs[name], run, strict=True):
                        output.put(results[name], tile, row, column)
        return {name: result[None] for name, result in results.items()}

    def cut(self, strip: Array, columns: list[Span]) -> Array:
        tiles = array_module(self.codec.device).zeros((len(columns), len(strip), *self.tile), strip.dtype)
        for tile, column in zip(tiles, columns, strict=True):
            part = strip[:, :, column.start : column.start + self.tile[1]]
            tile[:, : part.shape[1], : part.shape[2]] = part
        return self.wanted.arrange(tiles, "CHW", self.codec.device)
