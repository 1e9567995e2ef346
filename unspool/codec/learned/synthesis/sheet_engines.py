"""The synthesis network's engines: one for each shape of sheet, all giving the same pixels."""

import cupy
import numpy as np
import onnx

from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.planning.plan import CANVAS_COLUMNS
from unspool.codec.learned.synthesis.halves import halves_of
from unspool.codec.learned.synthesis.shapes import canvas_shapes
from unspool.codec.learned.synthesis.split_engine import SplitEngine
from unspool.common.engines import CapturedEngine, Runnable, fixed_shape_engine
from unspool.common.runtimes import Shape

# Each shape of sheet has its own engine, so there are few.
SMALL_SHEET = 64
SHEET_ROWS = (48, 96, 192)
SMALL_ENGINE_ROWS = (SMALL_SHEET, 96, 128)  # tried in turn; rows past the sheet stay empty


def sheet_heights(checkpoint: Checkpoint) -> list[int]:
    return [rows for rows in SHEET_ROWS if 4 * rows <= checkpoint.canvas_rows] or [SHEET_ROWS[0]]


def sheet_engine(checkpoint: Checkpoint, shapes: dict[str, Shape]) -> Runnable:
    graph = checkpoint.synthesis_path.read_bytes()
    # Version 1's graphs gain little, and their files keep the very pixels that they had.
    halves = checkpoint.entropy.context and halves_of(onnx.load_from_string(graph))
    return SplitEngine(halves, shapes) if halves else fixed_shape_engine(graph, shapes)


class SheetEngines:
    """TensorRT picks kernels by shape and GPU, and some add their FP16 sums in another order, which can move a pixel by
    more than a level. So an engine is kept only if it answers exactly as the tallest one does.

    All are made together, so that no later batch waits for one.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        noise = np.random.default_rng(0).random((SHEET_ROWS[0], SMALL_SHEET, checkpoint.latent_channels), np.float32)
        self._pattern = (noise - 0.5).astype(np.float16)
        *lower, tallest = sheet_heights(checkpoint)
        reference, self._expected = self._trial(tallest, CANVAS_COLUMNS)
        wide = {rows: self._agreeing(rows, CANVAS_COLUMNS) for rows in lower} | {tallest: reference}
        self._wide = {rows: engine for rows, engine in wide.items() if engine}
        self.heights = list(self._wide)
        self._small: CapturedEngine | None = None
        for rows in SMALL_ENGINE_ROWS:
            if engine := self._agreeing(rows, SMALL_SHEET):
                self._small = CapturedEngine(engine, canvas_shapes(checkpoint, rows, SMALL_SHEET))
                self._small_sheet = [array[:, :SMALL_SHEET] for array in self._small.inputs.values()]
                break

    def _trial(self, rows: int, columns: int) -> tuple[Runnable, np.ndarray]:
        """An engine, and its answer for random latents in a corner that every sheet has."""
        shapes, height = canvas_shapes(self._checkpoint, rows, columns), SHEET_ROWS[0]
        engine = sheet_engine(self._checkpoint, shapes)
        inputs = {name: cupy.zeros(shape, np.float16) for name, shape in shapes.items()}
        inputs["latents"][0, :height, :SMALL_SHEET] = cupy.asarray(self._pattern)
        inputs["inside"][0, :height, :SMALL_SHEET] = 1
        return engine, engine.run(inputs)["blocks"][0, : 2 * height, : 2 * SMALL_SHEET].get()

    def _agreeing(self, rows: int, columns: int) -> Runnable | None:
        engine, answer = self._trial(rows, columns)
        return engine if np.array_equal(answer, self._expected) else None

    @property
    def takes_small_sheets(self) -> bool:
        return self._small is not None

    def blank_small_sheet(self) -> list[cupy.ndarray]:
        """The small engine's own `latents` and `inside`, which saves a copy."""
        for array in self._small_sheet:
            array.data.memset_async(0, array.nbytes)
        return self._small_sheet

    def run(self, latents: cupy.ndarray, inside: cupy.ndarray) -> cupy.ndarray:
        if self._small is None or latents.shape[2] == CANVAS_COLUMNS:
            return self._wide[latents.shape[1]].run({"latents": latents, "inside": inside})["blocks"]
        if latents is not self._small_sheet[0]:
            for target, given in zip(self._small_sheet, (latents, inside), strict=True):
                cupy.copyto(target, given)
        return self._small.run()[:, : 2 * SMALL_SHEET]
