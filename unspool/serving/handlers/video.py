"""`video_frames`: chosen frames of clips."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.common.devices import Device, array_module
from unspool.common.errors import InputError
from unspool.serving.handlers.handler import Answers, Handler, Job, Outputs, affordable_groups, attempt
from unspool.serving.handlers.padding import pad, padded_size
from unspool.serving.handlers.request import Request
from unspool.video import describe_clip, read_frames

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
        clips, names = request.files, request.names
        key, wanted = wanted_frames(request)
        size, rotate = request.same_for_all("size"), request.same_for_all("rotate") != (False,)
        if size is None:
            sides = [(clip.height, clip.width) for clip in self.clip_threads.map(describe_clip, clips, names)]
            if not rotate:
                # These are the sides as shown, and any clip may be stored the other way round.
                sides = [(max(pair), max(pair)) for pair in sides]
        else:
            sides = [size] * len(clips)
        # A tensor with no elements has no address, which the Python backend cannot pass on, so T is at least 1.
        result_bytes = padded_size([(max(len(row), 1), *pair, 3) for row, pair in zip(wanted, sides, strict=True)])
        request.check_result_size(result_bytes)
        return VideoJob(request, result_bytes, {key: wanted, "size": size, "rotate": rotate, "names": names})

    def read(self, job: VideoJob) -> Outputs:
        frames = read_frames(job.request.files, device=self.device, **job.options)
        job.request.decoded_pixels = sum(clip.size // 3 for clip in frames)
        padded = pad(self.xp, frames)
        return {
            "frames": padded if padded.size else np.zeros((len(frames), 1, *padded.shape[2:]), np.uint8),
            "shape": np.array([clip.shape for clip in frames], np.int64),
        }


def wanted_frames(request: Request) -> tuple[str, list[list[Any]]]:
    """Whether frames are chosen by "indices" or by "seconds", and each clip's list without its padding."""
    given = [key for key in ("indices", "seconds") if key in request.options]
    if len(given) != 1:
        raise InputError("Send either `indices` or `seconds`, to say which frames are wanted.")
    key, wanted = given[0], request.per_file(given[0])
    for row, count, name in zip(wanted, request.numbers("count"), request.names, strict=True):
        if count is not None:
            if not 0 <= count <= len(row):
                raise InputError(f"{name} has `count` {count}; give 0 to {len(row)}, the length of its `{key}`.")
            del row[count:]
    return key, wanted
