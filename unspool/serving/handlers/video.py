"""`video_frames`: chosen frames of clips."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.common.devices import Array, Device, array_module
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.sizes import Size, check_size, resized
from unspool.serving.handlers.handler import Answers, Handler, Job, Outputs, affordable_groups, attempt
from unspool.serving.handlers.network_input import NetworkInput
from unspool.serving.handlers.padding import pad, padded_size
from unspool.serving.handlers.request import Request
from unspool.video import ClipInfo, describe_clip, read_frames

CONCURRENT_REQUESTS = 16


@dataclass
class VideoJob(Job):
    options: dict[str, Any]  # of `read_frames`


class VideoFrames(Handler):
    """Requests that waited together run side by side, because one clip keeps only one of the GPU's decoders busy."""

    def __init__(self, device: Device, start_thread: Callable[[], None] | None = None) -> None:
        self.device, self.xp = device, array_module(device)
        self.request_threads = ThreadPoolExecutor(CONCURRENT_REQUESTS, initializer=start_thread)
        self.clip_threads = ThreadPoolExecutor()

    def rest(self) -> None:
        if self.device == "gpu":
            from unspool.video.nvdec import POOL

            POOL.trim(0)

    def answer(self, request: Request) -> Outputs:
        return self.read(self.check(request))

    def answer_all(self, requests: Sequence[Request]) -> Answers:
        jobs = []
        for request, checked in [(request, self.request_threads.submit(self.check, request)) for request in requests]:
            try:
                jobs.append(checked.result())
            except Exception as error:
                yield request, error
        for group in affordable_groups(jobs):
            running = deque(self.request_threads.submit(self.read, job) for job in group)
            for job in group:
                yield job.request, attempt(running.popleft().result)

    def check(self, request: Request) -> VideoJob:
        names, streams = request.names, request.numbers("stream")
        size, rotate = chosen_size(request), request.same_for_all("rotate") != (False,)

        def describe(data: np.ndarray, name: str, stream: int | None) -> ClipInfo:
            return describe_clip(data, name, stream=stream)

        needs_clips = "spread" in request.options or not isinstance(size, tuple)
        clips = list(self.clip_threads.map(describe, request.files, names, streams)) if needs_clips else []
        key, wanted = wanted_frames(request, clips)
        if isinstance(size, tuple):
            sides = [size] * len(names)
        else:
            sides = [resized(clip.height, clip.width, size) for clip in clips]
            if not rotate:
                # These are the sides as shown, and any clip may be stored the other way round.
                sides = [(max(pair), max(pair)) for pair in sides]
        # A tensor with no elements has no address, which the Python backend cannot pass on, so T is at least 1.
        result_bytes = padded_size([(max(len(row), 1), *pair, 3) for row, pair in zip(wanted, sides, strict=True)])
        request.check_result_size(result_bytes)
        options = {key: wanted, "size": size, "rotate": rotate, "names": names, "stream": streams}
        return VideoJob(request, result_bytes, options)

    def decode(self, job: VideoJob) -> list[Array]:
        frames = read_frames(job.request.files, device=self.device, **job.options)
        job.request.decoded_pixels = sum(clip.size // 3 for clip in frames)
        return frames

    def read(self, job: VideoJob) -> Outputs:
        frames = self.decode(job)
        padded = pad(self.xp, frames)
        return {
            "frames": padded if padded.size else np.zeros((len(frames), 1, *padded.shape[2:]), np.uint8),
            "shape": np.array([clip.shape for clip in frames], np.int64),
        }


def chosen_size(request: Request) -> Size | None:
    sides, shorter = request.same_for_all("size"), request.same_for_all("short_side")
    if sides and shorter:
        raise InputError("Send either `size` or `short_side`, not both.")
    return check_size(sides or shorter)


def spread_evenly(count: int, frames: int, name: str) -> list[int]:
    """From the first frame to the last, as torchvision's `uniform_temporal_subsample` picks them."""
    if count < 1:
        raise InputError(f"{name} has `spread` {count}; give how many frames to take, from 1.")
    check_limit("frames", count, name)
    return [step * (frames - 1) // max(count - 1, 1) for step in range(count)]


def wanted_frames(request: Request, clips: list[ClipInfo]) -> tuple[str, list[list[Any]]]:
    """Whether frames are chosen by "indices" or by "seconds", and each clip's list without its padding."""
    given = [key for key in ("indices", "seconds", "spread") if key in request.options]
    if len(given) != 1:
        raise InputError("Send one of `spread`, `indices` or `seconds`, to say which frames are wanted.")
    if given == ["spread"]:
        lengths = [clip.frames for clip in clips]
        return "indices", list(map(spread_evenly, request.numbers("spread"), lengths, request.names))
    key, wanted = given[0], request.per_file(given[0])
    for row, count, name in zip(wanted, request.numbers("count"), request.names, strict=True):
        if count is not None:
            if not 0 <= count <= len(row):
                raise InputError(f"{name} has `count` {count}; give 0 to {len(row)}, the length of its `{key}`.")
            del row[count:]
    return key, wanted


class ClipsForNetwork(VideoFrames):
    """The first step of an ensemble that `unspool add-model` wrote: frames spread evenly over each clip."""

    def __init__(self, device: Device, wanted: NetworkInput, start_thread: Callable[[], None] | None = None) -> None:
        super().__init__(device, start_thread)
        self.wanted = wanted

    def check(self, request: Request) -> VideoJob:
        size = self.wanted.size or ()
        fixed = {"spread": [self.wanted.length("T")], "size" if len(size) == 2 else "short_side": size}
        rows = {name: np.tile(row, (len(request.files), 1)) for name, row in fixed.items()}
        request.options = {**request.options, **rows}
        return super().check(request)

    def read(self, job: VideoJob) -> Outputs:
        wanted, xp = self.wanted, self.xp
        height, width = wanted.length("H"), wanted.length("W")
        crops = []
        for clip in self.decode(job):
            top, left = round((clip.shape[1] - height) / 2), round((clip.shape[2] - width) / 2)
            crops.append(clip[:, top : top + height, left : left + width])
        batch = xp.stack(crops).astype(np.float32)
        batch /= np.float32(255)
        batch -= xp.asarray(wanted.mean or 0, np.float32)
        batch /= xp.asarray(wanted.std or 1, np.float32)
        return {"tensor": wanted.arrange(batch, "THWC", self.device)}
