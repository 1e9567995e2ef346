"""The synthesis network's engines: one for each shape of sheet, all giving the same pixels."""

import cupy
import numpy as np
import onnx

from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.planning.plan import CANVAS_COLUMNS
from unspool.codec.learned.synthesis.shapes import canvas_shapes
from unspool.codec.learned.synthesis.staged_engine import StagedEngine
from unspool.codec.learned.synthesis.stages import stages_of
from unspool.codec.learned.synthesis.trial import is_right, trial_answer, wrong_pixels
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
    stages = stages_of(onnx.load_from_string(graph))
    return StagedEngine(stages, shapes) if stages else fixed_shape_engine(graph, shapes)


class SheetEngines:
    """TensorRT picks kernels by shape and GPU, and some add their FP16 sums in another order, which can move a pixel by
    more than a level. So an engine is kept only if it answers exactly as the tallest one does.

    All are made together, so that no later batch waits for one.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        *lower, tallest = sheet_heights(checkpoint)
        reference, self._expected = self._trial(tallest, CANVAS_COLUMNS)
        if not is_right(checkpoint, self._expected):
            raise wrong_pixels(checkpoint)
        wide = {rows: self._agreeing(rows, CANVAS_COLUMNS) for rows in lower} | {tallest: reference}
        self._wide = {rows: engine for rows, engine in wide.items() if engine}
        self.heights = list(self._wide)
        self._small: CapturedEngine | None = None
        for rows in SMALL_ENGINE_ROWS:
            if engine := self._agreeing(rows, SMALL_SHEET):
                self._small = CapturedEngine(engine, canvas_shapes(checkpoint, rows, SMALL_SHEET))
                # The engine's own `latents` and `inside`. Filling them saves a copy.
                self.small_sheet = [array[:, :SMALL_SHEET] for array in self._small.inputs.values()]
                break

    def _trial(self, rows: int, columns: int) -> tuple[Runnable, np.ndarray]:
        engine = sheet_engine(self._checkpoint, canvas_shapes(self._checkpoint, rows, columns))
        return engine, trial_answer(self._checkpoint, engine, rows, columns)

    def _agreeing(self, rows: int, columns: int) -> Runnable | None:
        engine, answer = self._trial(rows, columns)
        return engine if np.array_equal(answer, self._expected) else None

    @property
    def takes_small_sheets(self) -> bool:
        return self._small is not None

    def run(self, latents: cupy.ndarray, inside: cupy.ndarray) -> cupy.ndarray:
        if self._small is None or latents.shape[2] == CANVAS_COLUMNS:
            return self._wide[latents.shape[1]].run({"latents": latents, "inside": inside})["blocks"]
        if latents is not self.small_sheet[0]:
            for target, given in zip(self.small_sheet, (latents, inside), strict=True):
                cupy.copyto(target, given)
        return self._small.run()[:, : 2 * SMALL_SHEET]
