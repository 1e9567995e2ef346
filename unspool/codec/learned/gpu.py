"""The codec on the GPU: streams and pages."""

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
from unspool.codec.learned.entropy.gpu import GpuEntropyCoder, uploaded
from unspool.codec.learned.kernels import launch
from unspool.codec.learned.planning.canvas import Canvas, Page, pieces_between
from unspool.codec.learned.planning.plan import CANVAS_COLUMNS, Plan
from unspool.codec.learned.synthesis.page_engines import SMALL_PAGE, PageEngines, page_heights

_URGENT = {"priority": -1} if hasattr(cupy.cuda.Stream, "priority") else {}  # CuPy 13 has no priorities.


class _Job(NamedTuple):
    """A plan on its way. Its symbols are made on one stream and read on another, so they are held until read."""

    plan: Plan
    symbols: Symbols
    decoded: cupy.cuda.Event
    output: cupy.ndarray


def _pieces_on(page: Page, plan: Plan) -> tuple[np.uintp, int]:
    first, count = pieces_between(plan.pieces, page.top, page.top + page.rows)
    return np.uintp(int(uploaded(plan).pieces) + first * plan.pieces.strides[0]), count


class GpuBackend(GpuAnalysis, GpuEntropyCoder):
    xp = cupy
    tiles_at_once = 48

    def __init__(self, checkpoint: Checkpoint, synthesize: Synthesize | None) -> None:
        GpuAnalysis.__init__(self, checkpoint)
        GpuEntropyCoder.__init__(self, checkpoint.entropy)
        self._foreign_synthesis = synthesize
        self._device = cupy.cuda.Device()
        self._lock = threading.Lock()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # A plan's entropy decoding starts as soon as it is parsed, even while earlier pages are still queued.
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
        """A canvas that holds a batch's first plan, and the heights of its pages."""
        is_small = first.ends_batch and first.tiles.latents <= 4 * SMALL_PAGE**2 and first.widest <= SMALL_PAGE
        if is_small and (not own_engines or self._engines.takes_small_pages):
            canvas = Canvas(SMALL_PAGE, first.halo)
            canvas.place(first)
            if canvas.rows <= SMALL_PAGE:
                return canvas, [SMALL_PAGE]
        canvas = Canvas(CANVAS_COLUMNS, first.halo)
        canvas.place(first)
        return canvas, self._engines.heights if own_engines else page_heights(self._checkpoint)

    def pages(self, plan: Plan, *, single: bool = False) -> list[Page]:
        canvas, heights = self._canvas(plan, own_engines=not (single or self._foreign_synthesis))
        return list(canvas.pages([-(-canvas.rows // SMALL_PAGE) * SMALL_PAGE] if single else heights))

    def gather(
        self, plan: Plan, symbols: Symbols, page: Page, into: tuple[cupy.ndarray, cupy.ndarray] | None = None
    ) -> tuple[cupy.ndarray, cupy.ndarray]:
        channels, size = self._checkpoint.latent_channels, (1, page.rows, page.columns)
        latents, inside = into or (cupy.zeros((*size, channels), np.float16), cupy.zeros((*size, 1), np.float16))
        pieces, count = _pieces_on(page, plan)
        if count:
            launch(
                "gather", (page.rows, count), (channels // 8, 4096 // channels), uploaded(plan).tiles, pieces,
                symbols.values, symbols.means, self._channel_steps, page.top, page.columns, latents, inside,
            )  # fmt: skip
        return latents, inside

    def scatter(self, plan: Plan, page: Page, blocks: cupy.ndarray, output: cupy.ndarray) -> None:
        pieces, count = _pieces_on(page, plan)
        if count:
            grid = (page.keep_to - page.keep_from, count)
            launch("scatter", grid, (512,), pieces, blocks, page.top, page.columns, page.keep_from, output)

    def views(self, plan: Plan, output: cupy.ndarray) -> list[cupy.ndarray]:
        return [cupy.ndarray(shape, dtype, output.data + start) for start, shape, dtype in plan.images]

    @functools.cached_property
    def _engines(self) -> PageEngines:
        return PageEngines(self._checkpoint)

    def synthesize(self, latents: cupy.ndarray, inside: cupy.ndarray) -> cupy.ndarray:
        if self._foreign_synthesis:
            # The other side has streams of its own, and may free its result as soon as it is dropped.
            self._stream.synchronize()
            blocks = cupy.array(self._foreign_synthesis(latents, inside), np.float16, order="C")
            self._stream.synchronize()
            return blocks
        return self._engines.run(latents, inside)

    def _draw(self, page: Page, jobs: Iterable[_Job]) -> None:
        shown = [job for job in jobs if job.plan.canvas_rows.start < page.top + page.rows]
        inputs: Any = None
        if page.columns == SMALL_PAGE and not self._foreign_synthesis:
            inputs = self._engines.blank_small_page()
        for job in shown:
            self._stream.wait_event(job.decoded)
            inputs = self.gather(job.plan, job.symbols, page, inputs)
        blocks = self.synthesize(*inputs)
        for job in shown:
            self.scatter(job.plan, page, blocks, job.output)

    def decode(self, plans: Iterable[Plan]) -> Decoded:
        """All plans share one canvas, so that only the batch's last page is partly empty."""
        images: list[cupy.ndarray] = []
        faults = []
        jobs: deque[_Job] = deque()
        drawn: deque[tuple[_Job, cupy.cuda.Event]] = deque()
        for number, plan in enumerate(plans):
            if not number:
                canvas, heights = self._canvas(plan, own_engines=not self._foreign_synthesis)
            else:
                canvas.place(plan)
            while len(drawn) > 1:
                drawn[0][1].synchronize()
                drawn.popleft()[0].plan.uploaded = None
            self._entropy_streams.reverse()
            with self._entropy_streams[0] as stream:
                symbols = self.decode_tiles(plan)
            jobs.append(_Job(plan, symbols, stream.record(), cupy.empty(plan.output_size, np.uint8)))
            faults.append((symbols.faults, plan))
            images += self.views(plan, jobs[-1].output)
            for page in canvas.pages(heights, final=plan.ends_batch):
                self._draw(page, jobs)
                while jobs and jobs[0].plan.canvas_rows.stop <= canvas.done - canvas.halo:
                    drawn.append((jobs.popleft(), self._stream.record()))
        return Decoded(images, faults, (jobs, drawn))
