"""Decoding a batch of clips in parallel."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from unspool.common.cores import core_count
from unspool.common.devices import Array, resolve_device
from unspool.common.errors import InputError
from unspool.common.forks import per_process
from unspool.common.host_memory import HostBudget
from unspool.common.limits import check_limit
from unspool.common.sizes import Size, check_size, resized
from unspool.common.sources import Source, source_name
from unspool.video import software
from unspool.video.appearance import Orientation
from unspool.video.clip import Clip, Run, open_clip
from unspool.video.frame_array import FrameArray
from unspool.video.request import ClipRequest, check_requests, check_stream

T = TypeVar("T")


@dataclass(frozen=True)
class ClipInfo:
    """How many frames a player shows, their size after rotation, and how long they last."""

    frames: int
    height: int
    width: int
    fps: float = field(default=0.0, compare=False, repr=False)  # the mean, if the rate varies
    duration: float = field(default=0.0, compare=False, repr=False)  # in seconds
    streams: int = field(default=1, compare=False, repr=False)  # of video, in the file


def describe_clip(source: Source, name: str | None = None, *, stream: int | None = None) -> ClipInfo:
    """Describe a clip, as `read_frames` would return it. For MP4, Matroska and WebM this decodes one frame."""
    name = name or source_name(source)
    with open_clip(source, name, check_stream(stream, name)) as clip:
        size = _shown_size(clip, clip.appearance.orientation or Orientation())
        return ClipInfo(clip.frame_count, *size, clip.frame_rate(), clip.duration(), clip.reader.stream_count)


def read_frames(
    clips: Iterable[Source],
    indices: Iterable[Iterable[int]] | None = None,
    *,
    seconds: Iterable[Iterable[float]] | None = None,
    size: Size | None = None,
    rotate: bool = True,
    device: str = "auto",
    names: Sequence[str] | None = None,
    stream: int | Sequence[int | None] | None = None,
) -> list[Array]:
    """Decode different frames from each clip.

    Args:
        clips: Paths or bytes. They may differ in size and codec.
        indices: For each clip, the frames to return, numbered as a player shows them. They may be in any order,
            repeated, or negative to count from the end.
        seconds: Instead of `indices`, times counted from each clip's first frame. Each gives the frame on screen then.
        size: (height, width) to resize every frame to, or the length of the shorter side. It applies after rotation,
            with an antialiased bilinear filter.
        rotate: Whether to apply the clips' rotation and mirroring metadata.
        device: "auto", "cpu" or "gpu". On the GPU, clips that NVDEC cannot decode are decoded on the CPU and uploaded.
        names: What error messages call each clip.
        stream: Which video stream to read, from 0, for all clips or for each. None is the file's default stream.

    Returns:
        One T,H,W,3 uint8 RGB array a clip, finished on return: NumPy on the CPU, CuPy on the GPU.

    Raises:
        InputError: A clip is unreadable, truncated or not a video, or lacks a frame that was asked for. Or the
            result does not fit in memory.
    """
    requests = check_requests(clips, indices, seconds, stream, names)
    size = check_size(size)
    if resolve_device(device) == "gpu":
        from unspool.video.gpu import GpuDecoder

        decoder: Decoder = GpuDecoder()
    else:
        decoder = CpuDecoder()
    # Threads that the batch leaves idle take distant parts of one clip.
    shares = max(1, decoder.threads // max(1, len(requests)))
    pool = _pool("clips", decoder.threads)
    # A batch ends with its last clip, so those that probably take least go last.
    order = sorted(range(len(requests)), key=lambda place: -max(requests[place].indices, default=0))
    started = {place: pool.submit(_read_clip, requests[place], size, rotate, decoder, shares) for place in order}
    return _gather([started[place] for place in range(len(requests))])


class Decoder(Protocol):
    threads: int

    def allocate(self, frames: list[int], size: tuple[int, int], orientation: Orientation) -> FrameArray: ...
    def decode(self, clip: Clip, runs: list[Run], result: Any) -> None: ...


class CpuDecoder:
    def __init__(self) -> None:
        self.threads = core_count(32)
        self._budget = HostBudget()

    def allocate(self, frames: list[int], size: tuple[int, int], orientation: Orientation) -> FrameArray:
        self._budget.take(3 * len(frames) * math.prod(size))
        return FrameArray(frames, size, orientation)

    def decode(self, clip: Clip, runs: list[Run], result: FrameArray) -> None:
        for run in runs:
            software.decode_run(clip, run, result.put)


def _read_clip(request: ClipRequest, size: Size | None, rotate: bool, decoder: Decoder, shares: int) -> Array:
    with open_clip(request.source, request.name, request.stream) as clip:
        frames = [_frame_number(clip, index) for index in request.indices] or list(map(clip.frame_at, request.seconds))
        orientation = clip.appearance.orientation if rotate else Orientation()
        if orientation is None:
            raise InputError(f"{clip.name} is to be shown at an angle that is no multiple of 90. Pass rotate=False.")
        height, width = resized(*_shown_size(clip, orientation), size)
        check_limit("pixels", height * width, f"A resized frame of {clip.name}")
        try:
            result = decoder.allocate(frames, (height, width), orientation)
        except MemoryError as error:
            raise InputError(
                f"{clip.name}: {len(frames):,} frames of {height}x{width}, with the call's other frames, do not fit in "
                "free memory. Ask for fewer frames or clips at a time, or for a smaller size."
            ) from error
        runs = clip.runs_for(sorted(set(frames)))

        def decode_share(share: int) -> None:
            with open_clip(clip.reader.source, clip.name, request.stream, like=clip) as view:
                decoder.decode(view, runs[share::shares], result)

        pool = _pool("shares", decoder.threads)
        others = [pool.submit(decode_share, share) for share in range(1, min(shares, len(runs)))]
        try:
            decoder.decode(clip, runs[::shares], result)
        finally:
            wait(others)
        _gather(others)
        return result.array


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


@per_process
def _pool(purpose: str, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"unspool-video-{purpose}")


def _gather(futures: list[Future[T]]) -> list[T]:
    """After an error too, no thread is left reading the caller's buffers."""
    try:
        wait(futures, return_when=FIRST_EXCEPTION)  # Waking for each result would take the GIL from the others.
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])
