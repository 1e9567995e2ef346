"""Running the synthesis graph's stages as one engine."""

import numpy as np

from unspool.codec.learned.kernels import launch
from unspool.codec.learned.synthesis.stages import Stages
from unspool.common.devices import Array
from unspool.common.engines import Engine, Runnable, fixed_shape_engine
from unspool.common.runtimes import Shape

THREADS = 256


class StagedEngine(Runnable):
    """For one shape of sheet."""

    def __init__(self, stages: Stages, shapes: dict[str, Shape]) -> None:
        _, rows, columns, _ = shapes["inside"]
        fine: Shape = (1, 2 * rows, 2 * columns, stages.channels)
        self._shapes = [{"given": shape} for shape in (shapes["latents"], fine, fine)]
        self._engines = list(map(fixed_shape_engine, stages[:3], self._shapes))
        self.inputs = {name: (np.dtype(np.float16), shape) for name, shape in shapes.items()}

    def allocate(self, shapes: dict[str, Shape]) -> tuple[dict[str, Array], tuple[Array, ...]]:
        made, workspaces = zip(*map(Engine.allocate, self._engines, self._shapes), strict=True)
        folded, features, blocks = (outputs["made"] for outputs in made)
        return {"blocks": blocks}, (max(workspaces, key=len), folded, features)

    def enqueue(self, tensors: dict[str, Array], workspace: tuple[Array, ...]) -> None:
        (coarse, fine, head), (activations, folded, features) = self._engines, workspace
        _, rows, columns, channels = folded.shape
        sizes, refined = (tensors["inside"], columns, channels // 16), folded  # It is free by then.
        coarse.enqueue({"given": tensors["latents"], "made": folded}, activations)
        launch("unfold", (-(-columns * channels // 8 // THREADS), rows), (THREADS,), folded, *sizes, features)
        fine.enqueue({"given": features, "made": refined}, activations)
        launch("clear_gutters", (-(-32 * columns // THREADS), rows), (THREADS,), *sizes, refined)
        head.enqueue({"given": refined, "made": tensors["blocks"]}, activations)
