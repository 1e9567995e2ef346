"""From symbols to pixels on the GPU, sheet by sheet."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cupy
import numpy as np

from unspool.codec.learned.backend import Symbols, Synthesize
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy.gpu import or_null, uploaded
from unspool.codec.learned.kernels import launch
from unspool.codec.learned.planning.canvas import Canvas, Sheet, pieces_between
from unspool.codec.learned.planning.plan import CANVAS_COLUMNS, Plan
from unspool.codec.learned.synthesis.sheet_engines import SMALL_SHEET, SheetEngines, sheet_heights

FILLING_BLOCKS = 2048
FEWEST_OVERLAPPED = 5  # sheets. Overlapping holds two sheets' buffers, which a few sheets do not repay.


class Started(NamedTuple):
    """A plan on its way. Its symbols may be made on one stream and read on another, so they are held until read."""

    plan: Plan
    symbols: Symbols
    decoded: cupy.cuda.Event | None  # None if they are made on the stream that reads them
    output: cupy.ndarray


def _pieces_on(sheet: Sheet, plan: Plan) -> tuple[np.uintp, int]:
    first, count = pieces_between(plan.pieces, sheet.top, sheet.top + sheet.rows)
    return np.uintp(int(uploaded(plan).pieces) + first * plan.pieces.strides[0]), count


def _grid(sheet: Sheet, pieces: int) -> tuple[int, int]:
    """Where pieces are many they are low, and a block for every row of the sheet would mostly have nothing to do."""
    return min(sheet.rows, -(-FILLING_BLOCKS // pieces)), pieces


def _shown_on(sheet: Sheet, plans: Sequence[Started]) -> list[Started]:
    rows = ((started, started.plan.canvas_rows) for started in plans)
    return [started for started, own in rows if own.start < sheet.top + sheet.rows and own.stop > sheet.top]


class GpuSheets:
    def __init__(self, checkpoint: Checkpoint, synthesize: Synthesize | None) -> None:
        self._checkpoint, self._foreign_synthesis = checkpoint, synthesize
        self._dequantizing = (
            cupy.asarray(checkpoint.entropy.channel_steps),
            cupy.asarray(checkpoint.entropy.vision_marks),
        )
        self._beside = cupy.cuda.Stream(non_blocking=True)

    @functools.cached_property
    def _engines(self) -> SheetEngines:
        return SheetEngines(self._checkpoint)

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

    def _room_for(self, sheet: Sheet) -> list[cupy.ndarray]:
        """For its `latents` and `inside`."""
        return [
            cupy.empty((1, sheet.rows, sheet.columns, n), np.float16) for n in (self._checkpoint.latent_channels, 1)
        ]

    def gather(self, plan: Plan, symbols: Symbols, sheet: Sheet) -> tuple[cupy.ndarray, cupy.ndarray]:
        latents, inside = inputs = self._room_for(sheet)
        self._fill(inputs, sheet, [Started(plan, symbols, None, None)])
        return latents, inside

    def _fill(self, inputs: list[cupy.ndarray], sheet: Sheet, plans: Sequence[Started]) -> None:
        channels, stream = self._checkpoint.latent_channels, cupy.cuda.get_current_stream()
        for array in inputs:
            array.data.memset_async(0, array.nbytes)
        for plan, symbols, decoded, _ in _shown_on(sheet, plans):
            pieces, count = _pieces_on(sheet, plan)
            if count:
                if decoded:
                    stream.wait_event(decoded)
                launch(
                    "gather", _grid(sheet, count), (channels // 8, 4096 // channels), uploaded(plan).tiles, pieces,
                    symbols.values, symbols.means.shape[1], symbols.means, or_null(symbols.gains),
                    or_null(symbols.on_trellis), *self._dequantizing, sheet.top, sheet.rows, sheet.columns, *inputs,
                )  # fmt: skip

    def synthesize(self, latents: cupy.ndarray, inside: cupy.ndarray) -> cupy.ndarray:
        if self._foreign_synthesis:
            # The other side has streams of its own, and may free its result as soon as it is dropped.
            stream = cupy.cuda.get_current_stream()
            stream.synchronize()
            blocks = cupy.array(self._foreign_synthesis(latents, inside), np.float16, order="C")
            stream.synchronize()
            return blocks
        return self._engines.run(latents, inside)

    def scatter(self, plan: Plan, sheet: Sheet, blocks: cupy.ndarray, output: cupy.ndarray) -> None:
        pieces, count = _pieces_on(sheet, plan)
        if count:
            rows = sheet.top, sheet.columns, sheet.keep_from, sheet.keep_to
            launch("scatter", _grid(sheet, count), (512,), pieces, blocks, *rows, output)

    def _write(self, blocks: cupy.ndarray, sheet: Sheet, plans: Sequence[Started]) -> None:
        for started in _shown_on(sheet, plans):
            self.scatter(started.plan, sheet, blocks, started.output)

    def _draw(self, sheets: Sequence[Sheet], plans: Sequence[Started]) -> Iterator[Sheet]:
        """Yield each sheet once all the work on it is in the current stream's order."""
        if len(sheets) >= FEWEST_OVERLAPPED and not self._foreign_synthesis:
            yield from self._draw_overlapped(sheets, plans)
            return
        for sheet in sheets:
            is_small = sheet.columns == SMALL_SHEET and not self._foreign_synthesis
            inputs = self._engines.small_sheet if is_small else self._room_for(sheet)
            self._fill(inputs, sheet, plans)
            self._write(self.synthesize(*inputs), sheet, plans)
            del inputs  # so that the next sheet reuses their memory
            yield sheet

    def _draw_overlapped(self, sheets: Sequence[Sheet], plans: Sequence[Started]) -> Iterator[Sheet]:
        """TensorRT leaves a tenth of the GPU idle, which is enough to write the last sheet and fill the next meanwhile.

        All memory is the current stream's. The other stream uses it only between a fork from that one and a join.
        """
        stream, blocks, inputs = cupy.cuda.get_current_stream(), None, self._room_for(sheets[0])
        self._fill(inputs, sheets[0], plans)
        for before, after in zip([None, *sheets], [*sheets[1:], None], strict=False):
            coming = self._room_for(after) if after else []
            self._beside.wait_event(stream.record())
            made = self.synthesize(*inputs)
            with self._beside:
                if before:
                    self._write(blocks, before, plans)
                if after:
                    self._fill(coming, after, plans)
            stream.wait_event(self._beside.record())
            blocks, inputs = made, coming
            if before:
                yield before
        self._write(blocks, sheets[-1], plans)
        yield sheets[-1]
