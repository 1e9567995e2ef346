"""The learned method on the CPU, one image at a time."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

import numpy as np

from unspool.codec.learned.analysis.cpu import CpuAnalysis
from unspool.codec.learned.backend import Decoded, Synthesize, check_streams
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy.cpu import CpuEntropyCoder
from unspool.codec.learned.planning.canvas import Canvas, Sheet
from unspool.codec.learned.planning.plan import Plan
from unspool.codec.learned.synthesis.cpu import CpuSheets

SHEET_COLUMNS = 24  # With the checkpoint's canvas rows, this bounds the latents of one sheet.


class CpuBackend(CpuAnalysis, CpuEntropyCoder, CpuSheets):
    xp: ModuleType = np
    tiles_at_once = 1

    def __init__(self, checkpoint: Checkpoint, synthesize: Synthesize | None) -> None:
        CpuAnalysis.__init__(self, checkpoint)
        CpuEntropyCoder.__init__(self, checkpoint)
        self.synthesize = synthesize or self._run_synthesis

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _run_synthesis(self, latents: np.ndarray, inside: np.ndarray) -> np.ndarray:
        return self._session(self._checkpoint.synthesis_path).run(None, {"latents": latents, "inside": inside})[0]

    def sheets(self, plan: Plan, *, single: bool = False) -> list[Sheet]:
        canvas = Canvas(plan.widest, plan.halo)
        canvas.place(plan)
        fitting = max(3 * plan.halo, self._checkpoint.canvas_rows * SHEET_COLUMNS // canvas.columns)
        return list(canvas.sheets(range(1, (canvas.rows if single else fitting) + 1)))

    def views(self, plan: Plan, output: np.ndarray) -> list[np.ndarray]:
        return [np.ndarray(shape, dtype, output, start) for start, shape, dtype in plan.images]

    def decode(self, plans: Iterable[Plan]) -> Decoded:
        images = []
        for plan in plans:
            symbols, output = self.decode_tiles(plan), np.empty(plan.output_size, np.uint8)
            check_streams(symbols.faults, plan)
            for sheet in self.sheets(plan):
                self.scatter(plan, sheet, self.synthesize(*self.gather(plan, symbols, sheet)), output)
            images += self.views(plan, output)
        return Decoded(images, [])
