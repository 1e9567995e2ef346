"""The codec on the GPU: streams and sheets."""

import functools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
import numpy as np

from unspool.codec.learned.analysis.gpu import GpuAnalysis
from unspool.codec.learned.backend import Decoded, Symbols, Synthesize
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy.gpu import GpuEntropyCoder, or_null, roomy, uploaded
from unspool.codec.learned.kernels import launch
from unspool.codec.learned.planning.canvas import Canvas, Sheet, pieces_between
from unspool.codec.learned.planning.plan import CANVAS_COLUMNS, Plan
from unspool.codec.learned.synthesis.sheet_engines import SMALL_SHEET, SheetEngines, sheet_heights

_URGENT = {"priority": -1} if hasattr(cupy.cuda.Stream, "priority") else {}  # CuPy 13 has no priorities.


class _Started(NamedTuple):
    """A plan on its way. Its symbols are made on one stream and read on another, so they are held until read."""

    plan: Plan
    symbols: Symbols
    decoded: cupy.cuda.Event
    output: cupy.ndarray


def _pieces_on(sheet: Sheet, plan: Plan) -> tuple[np.uintp, int]:
    first, count = pieces_between(plan.pieces, sheet.top, sheet.top + sheet.rows)
    return np.uintp(int(uploaded(plan).pieces) + first * plan.pieces.strides[0]), count


class GpuBackend(GpuAnalysis, GpuEntropyCoder):
    xp = cupy
    tiles_at_once = 64

    def __init__(self, checkpoint: Checkpoint, synthesize: Synthesize | None) -> None:
        GpuAnalysis.__init__(self, checkpoint)
        GpuEntropyCoder.__init__(self, checkpoint)
        self._foreign_synthesis = synthesize
        self._device = cupy.cuda.Device()
        self._lock = threading.Lock()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # A plan's entropy decoding starts as soon as it is parsed, even while earlier sheets are still queued.
        self._entropy_streams = [cupy.cuda.Stream(non_blocking=True, **_URGENT) for _ in range(2)]
        cupy.cuda.get_current_stream().synchronize()

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._device:
            with self._lock:
                self._stream.wait_event(cupy.cuda.get_current_stream().record())
                try:
                    with self._stream:
                        yield
                except BaseException:
                    for stream in (*self._entropy_streams, self._stream):
                        stream.synchronize()
                    raise
                done = self._stream.record()
            done.synchronize()  # Meanwhile another thread may queue its work.

    def _canvas(self, first: Plan, *, own_engines: bool) -> tuple[Canvas, list[int]]:
        """A canvas that holds a batch's first plan, and the heights of its sheets."""
        is_small = first.ends_batch and first.tiles.latents <= 4 * SMALL_SHEET**2 and first.widest <= SMALL_SHEET
        if is_small and (not own_engines or self._engines.takes_small_sheets):
            canvas = Canvas(SMALL_SHEET, first.halo)
            canvas.place(first)
            if canvas.rows <= SMALL_SHEET:
                return canvas, [SMALL_SHEET]
        canvas = Canvas(CANVAS_COLUMNS, first.halo)
        canvas.place(first)
        return canvas, self._engines.heights if own_engines else sheet_heights(self._checkpoint)

    def sheets(self, plan: Plan, *, single: bool = False) -> list[Sheet]:
        canvas, heights = self._canvas(plan, own_engines=not (single or self._foreign_synthesis))
        return list(canvas.sheets([-(-canvas.rows // SMALL_SHEET) * SMALL_SHEET] if single else heights))

    def gather(
        self, plan: Plan, symbols: Symbols, sheet: Sheet, into: tuple[cupy.ndarray, cupy.ndarray] | None = None
    ) -> tuple[cupy.ndarray, cupy.ndarray]:
        channels, size = self._checkpoint.latent_channels, (1, sheet.rows, sheet.columns)
        latents, inside = into or (cupy.zeros((*size, channels), np.float16), cupy.zeros((*size, 1), np.float16))
        pieces, count = _pieces_on(sheet, plan)
        if count:
            launch(
                "gather", (sheet.rows, count), (channels // 8, 4096 // channels), uploaded(plan).tiles, pieces,
                symbols.values, symbols.means.shape[1], symbols.means, or_null(symbols.gains), self._channel_steps,
                self._vision_marks, sheet.top, sheet.columns, latents, inside,
            )  # fmt: skip
        return latents, inside

    def scatter(self, plan: Plan, sheet: Sheet, blocks: cupy.ndarray, output: cupy.ndarray) -> None:
        pieces, count = _pieces_on(sheet, plan)
        if count:
            grid = (sheet.keep_to - sheet.keep_from, count)
            launch("scatter", grid, (512,), pieces, blocks, sheet.top, sheet.columns, sheet.keep_from, output)

    def views(self, plan: Plan, output: cupy.ndarray) -> list[cupy.ndarray]:
        memory = output.data
        return [cupy.ndarray(shape, dtype, memory + start) for start, shape, dtype in plan.images]

    @functools.cached_property
    def _engines(self) -> SheetEngines:
        return SheetEngines(self._checkpoint)

    def synthesize(self, latents: cupy.ndarray, inside: cupy.ndarray) -> cupy.ndarray:
        if self._foreign_synthesis:
            # The other side has streams of its own, and may free its result as soon as it is dropped.
            self._stream.synchronize()
            blocks = cupy.array(self._foreign_synthesis(latents, inside), np.float16, order="C")
            self._stream.synchronize()
            return blocks
        return self._engines.run(latents, inside)

    def _draw(self, sheet: Sheet, pending: Iterable[_Started]) -> None:
        shown = [started for started in pending if started.plan.canvas_rows.start < sheet.top + sheet.rows]
        inputs: Any = None
        if sheet.columns == SMALL_SHEET and not self._foreign_synthesis:
            inputs = self._engines.blank_small_sheet()
        for started in shown:
            self._stream.wait_event(started.decoded)
            inputs = self.gather(started.plan, started.symbols, sheet, inputs)
        blocks = self.synthesize(*inputs)
        for started in shown:
            self.scatter(started.plan, sheet, blocks, started.output)

    def decode(self, plans: Iterable[Plan]) -> Decoded:
        """All plans share one canvas, so that only the batch's last sheet is partly empty.

        They start in pairs. rANS leaves most of the GPU idle, and the other plan's integer networks can run beside it,
        which TensorRT's kernels cannot.
        """
        outputs, faults, checks = [], [], []
        pending: deque[_Started] = deque()
        drawn: deque[tuple[_Started, cupy.cuda.Event]] = deque()
        for number, plan in enumerate(plans):
            if not number:
                canvas, heights = self._canvas(plan, own_engines=not self._foreign_synthesis)
            else:
                canvas.place(plan)
            while len(drawn) > 1:
                drawn[0][1].synchronize()
                drawn.popleft()[0].plan.uploaded = None
            with self._entropy_streams[number % 2] as stream:
                symbols = self.decode_tiles(plan)
            pending.append(_Started(plan, symbols, stream.record(), roomy((plan.output_size,), np.uint8)))
            faults.append((symbols.faults, plan))
            outputs.append((plan, pending[-1].output))
            checks.append(uploaded(plan).check)
            if number % 2 == 0 and not plan.ends_batch:
                continue
            for sheet in canvas.sheets(heights, final=plan.ends_batch):
                self._draw(sheet, pending)
                while pending and pending[0].plan.canvas_rows.stop <= canvas.done - canvas.halo:
                    drawn.append((pending.popleft(), self._stream.record()))
            while checks:  # Only now, while the GPU works: the kernels are safe on any bytes.
                checks.pop(0)()
        images = [image for plan, output in outputs for image in self.views(plan, output)]  # while the GPU works
        return Decoded(images, faults, (pending, drawn))
