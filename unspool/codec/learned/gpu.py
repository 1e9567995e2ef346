"""The codec on the GPU: its streams, and the order of a batch's work."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import cupy
import numpy as np

from unspool.codec.learned.analysis.gpu import GpuAnalysis
from unspool.codec.learned.backend import Decoded, Synthesize
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy.gpu import GpuEntropyCoder, roomy, uploaded
from unspool.codec.learned.entropy.replays import Replays
from unspool.codec.learned.planning.plan import Plan
from unspool.codec.learned.synthesis.gpu import GpuSheets, Started


def _stream(urgency: int) -> cupy.cuda.Stream:
    priority = {"priority": -urgency} if hasattr(cupy.cuda.Stream, "priority") else {}  # CuPy 13 has none.
    return cupy.cuda.Stream(non_blocking=True, **priority)


class GpuBackend(GpuAnalysis, GpuEntropyCoder, GpuSheets):
    xp = cupy
    tiles_at_once = 64

    def __init__(self, checkpoint: Checkpoint, synthesize: Synthesize | None, *, urgent: bool) -> None:
        """Unless `urgent`, its kernels wait their turn among the process's others, such as those of a model."""
        GpuAnalysis.__init__(self, checkpoint)
        GpuEntropyCoder.__init__(self, checkpoint)
        GpuSheets.__init__(self, checkpoint, synthesize)
        self._device = cupy.cuda.Device()
        self._lock = threading.Lock()
        self._replays = Replays()
        self._stream = _stream(int(urgent))
        # A plan's entropy decoding starts as soon as it is parsed, even while earlier sheets are still queued.
        self._entropy_streams = [_stream(2 * urgent) for _ in range(2)]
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
                    for stream in (*self._entropy_streams, self._stream, self._beside):
                        stream.synchronize()
                    raise
                done = self._stream.record()
            done.synchronize()  # Meanwhile another thread may queue its work.

    def views(self, plan: Plan, output: cupy.ndarray) -> list[cupy.ndarray]:
        memory = output.data
        return [cupy.ndarray(shape, dtype, memory + start) for start, shape, dtype in plan.images]

    def decode(self, plans: Iterable[Plan]) -> Decoded:
        """All plans share one canvas, so that only the batch's last sheet is partly empty.

        They start in pairs. rANS leaves most of the GPU idle, and the other plan's integer networks can run beside it,
        which TensorRT's kernels cannot.
        """
        outputs, faults, checks = [], [], []
        pending: deque[Started] = deque()
        drawn: deque[tuple[Started, cupy.cuda.Event]] = deque()
        for number, plan in enumerate(plans):
            if not number:
                canvas, heights = self._canvas(plan, own_engines=not self._foreign_synthesis)
            else:
                canvas.place(plan)
            while len(drawn) > 1:
                drawn[0][1].synchronize()
                drawn.popleft()[0].plan.uploaded = None
            if number or not plan.ends_batch:
                with self._entropy_streams[number % 2] as stream:
                    symbols, decoded = self.decode_tiles(plan), stream.record()
            else:  # A lone plan has nothing to run beside.
                symbols, decoded = self._replays.decode_tiles(self, plan), None
            pending.append(Started(plan, symbols, decoded, roomy((plan.output_size,), np.uint8)))
            faults.append((symbols.faults, plan))
            outputs.append((plan, pending[-1].output))
            checks.append(uploaded(plan).check)
            if number % 2 == 0 and not plan.ends_batch:
                continue
            for sheet in self._draw(list(canvas.sheets(heights, final=plan.ends_batch)), pending):
                while pending and pending[0].plan.canvas_rows.stop <= sheet.keep_to - canvas.halo:
                    drawn.append((pending.popleft(), self._stream.record()))
            while checks:  # Only now, while the GPU works: the kernels are safe on any bytes.
                checks.pop(0)()
        images = [image for plan, output in outputs for image in self.views(plan, output)]  # while the GPU works
        return Decoded(images, faults, (pending, drawn))
