"""Decoding a batch of clips in parallel."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from unspool.devices import Array, resolve_device
from unspool.errors import InputError
from unspool.sources import Source, source_name
from unspool.video import software
from unspool.video.appearance import Orientation
from unspool.video.canvas import Canvas
from unspool.video.clip import Clip, Run, named_errors, open_clip
from unspool.video.clip_file import ClipFile
from unspool.video.reader import Reader
from unspool.video.request import Request, check_requests, check_size
from unspool.video.turns import in_turn

T = TypeVar("T")


@dataclass(frozen=True)
class ClipInfo:
    """How many frames a player shows, and their size after rotation."""

    frames: int
    height: int
    width: int


def describe_clip(source: Source, name: str | None = None) -> ClipInfo:
    """Describe a clip, as `read_frames` would return it. For MP4, Matroska and WebM this decodes one frame."""
    with open_clip(ClipFile(source, name or source_name(source))) as clip:
        return ClipInfo(clip.frame_count, *_shown_size(clip, clip.appearance.orientation or Orientation()))


def read_frames(
    clips: Iterable[Source],
    indices: Iterable[Iterable[int]] | None = None,
    *,
    seconds: Iterable[Iterable[float]] | None = None,
    size: tuple[int, int] | None = None,
    rotate: bool = True,
    device: str = "auto",
    names: Sequence[str] | None = None,
) -> list[Array]:
    """Decode different frames from each clip.

    Args:
        clips: Paths or bytes. They may differ in size and codec.
        indices: For each clip, the frames to return, numbered as a player shows them. They may be in any order,
            repeated, or negative to count from the end.
        seconds: Instead of `indices`, times counted from each clip's first frame. Each gives the frame on screen then.
        size: (height, width) to resize every frame to, after rotation, with an antialiased bilinear filter.
        rotate: Whether to apply the clips' rotation and mirroring metadata.
        device: "auto", "cpu" or "gpu". On the GPU, clips that NVDEC cannot decode are decoded on the CPU and uploaded.
        names: What error messages call each clip.

    Returns:
        One T,H,W,3 uint8 RGB array a clip, finished on return: NumPy on the CPU, CuPy on the GPU.

    Raises:
        InputError: A clip is unreadable, truncated or not a video, or lacks a frame that was asked for.
    """
    requests = check_requests(clips, indices, seconds, names)
    size = check_size(size)
    if resolve_device(device) == "gpu":
        from unspool.video.gpu import GpuBackend

        backend: Backend = GpuBackend()
    else:
        backend = CpuBackend()
    # Threads that the batch leaves idle take distant parts of one clip.
    lanes = max(1, backend.threads // max(1, len(requests)))
    pool = _pool("clips", backend.threads, os.getpid())
    # A batch ends with its last clip, so those that probably take least go last.
    order = sorted(range(len(requests)), key=lambda place: -max(requests[place].indices, default=0))
    started = {place: pool.submit(_read_clip, requests[place], size, rotate, backend, lanes) for place in order}
    return _gather([started[place] for place in range(len(requests))])


class Backend(Protocol):
    threads: int

    def canvas(self, frames: list[int], size: tuple[int, int], orientation: Orientation) -> Canvas: ...

    def prepare(self, clip: Clip, run: Run, canvas: Any) -> Callable[[], None]:
        """Do the quick part of decoding a run, and return the rest."""


class CpuBackend:
    def __init__(self) -> None:
        self.threads = min(32, len(os.sched_getaffinity(0)))

    def canvas(self, frames: list[int], size: tuple[int, int], orientation: Orientation) -> Canvas:
        return Canvas(frames, size, orientation)

    def prepare(self, clip: Clip, run: Run, canvas: Canvas) -> Callable[[], None]:
        return functools.partial(software.decode_run, clip, run, canvas.put)


def _read_clip(request: Request, size: tuple[int, int] | None, rotate: bool, backend: Backend, lanes: int) -> Array:
    file = ClipFile(request.source, request.name)
    with named_errors(file.name), ExitStack() as cleanup:
        readers: list[Reader] = []  # If `prepare` starts again, it goes on with the one that it opened.

        def prepare() -> tuple[Clip, list[Run], Canvas, list[Callable[[], None]]]:
            if not readers:
                readers.append(cleanup.enter_context(Reader(file)))
            clip = Clip(readers[0])
            runs, canvas = _plan(clip, request, size, rotate, backend)
            return clip, runs, canvas, [backend.prepare(clip, run, canvas) for run in runs[::lanes]]

        clip, runs, canvas, first_lane = in_turn(prepare) if file.is_small_mp4 else prepare()

        def decode_lane(lane: int) -> None:
            with open_clip(file, like=clip) as view:
                for run in runs[lane::lanes]:
                    backend.prepare(view, run, canvas)()

        pool = _pool("lanes", backend.threads, os.getpid())
        others = [pool.submit(decode_lane, lane) for lane in range(1, min(lanes, len(runs)))]
        try:
            for decode in first_lane:
                decode()
        finally:
            wait(others)
        _gather(others)
        return canvas.array


def _plan(
    clip: Clip, request: Request, size: tuple[int, int] | None, rotate: bool, backend: Backend
) -> tuple[list[Run], Canvas]:
    frames = [_frame_number(clip, index) for index in request.indices] or list(map(clip.frame_at, request.seconds))
    orientation = clip.appearance.orientation if rotate else Orientation()
    if orientation is None:
        raise InputError(f"{clip.name} is to be shown at an angle that is no multiple of 90. Pass rotate=False.")
    canvas = backend.canvas(frames, size or _shown_size(clip, orientation), orientation)
    return clip.plan(sorted(set(frames))), canvas


def _frame_number(clip: Clip, index: int) -> int:
    count = clip.frame_count
    if not -count <= index < count:
        raise InputError(
            f"{clip.name} has {count} frames, so index {index} is out of range. Use {-count} to {count - 1}."
        )
    return index % count


def _shown_size(clip: Clip, orientation: Orientation) -> tuple[int, int]:
    height, width = clip.appearance.height, clip.appearance.width
    return (width, height) if orientation.transpose else (height, width)


@functools.cache
def _pool(purpose: str, threads: int, process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(threads, f"unspool-video-{purpose}")


def _gather(futures: list[Future[T]]) -> list[T]:
    """After an error too, no thread is left reading the caller's buffers."""
    try:
        wait(futures, return_when=FIRST_EXCEPTION)  # Waking for each result would take the GIL from the others.
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])
