"""Running the synthesis graph's halves as one engine."""

import cupy

from unspool.codec.learned.kernels import launch
from unspool.codec.learned.synthesis.halves import Halves
from unspool.common.devices import Array
from unspool.common.engines import Runnable, fixed_shape_engine
from unspool.common.runtimes import Shape

THREADS = 256


class SplitEngine(Runnable):
    """For one shape of sheet."""

    def __init__(self, halves: Halves, shapes: dict[str, Shape]) -> None:
        _, rows, columns, _ = shapes["inside"]
        self._fine_shapes = {"features": (1, 2 * rows, 2 * columns, halves.channels), "inside": shapes["inside"]}
        self._coarse = fixed_shape_engine(halves.coarse, shapes)
        self._fine = fixed_shape_engine(halves.fine, self._fine_shapes)
        self.inputs = self._coarse.inputs

    def allocate(self, shapes: dict[str, Shape]) -> tuple[dict[str, Array], tuple[Array, ...]]:
        between, coarse_workspace = self._coarse.allocate(shapes)
        outputs, fine_workspace = self._fine.allocate(self._fine_shapes)
        workspace = max(coarse_workspace, fine_workspace, key=len)
        return outputs, (workspace, between["folded"], cupy.empty_like(between["folded"]))

    def enqueue(self, tensors: dict[str, Array], workspace: tuple[Array, ...]) -> None:
        activations, folded, features = workspace
        _, rows, columns, channels = folded.shape
        self._coarse.enqueue(tensors | {"folded": folded}, activations)
        grid = (-(-columns * channels // 8 // THREADS), rows)
        launch("unfold", grid, (THREADS,), folded, columns, channels // 16, features)
        self._fine.enqueue(tensors | {"features": features}, activations)
