"""The `video_frames` model."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from unspool.common.errors import InputError
from unspool.serving.handlers import request as requests
from unspool.serving.models.base import Answers, Model, Outputs, Request, error_response, optional_input
from unspool.video import describe_clip, read_frames

CONCURRENT_REQUESTS = 16


class Job(NamedTuple):
    """One request whose options have been checked."""

    request: Request
    clips: list[np.ndarray]
    options: dict[str, Any]
    result_bytes: int


class VideoFrames(Model):
    """Requests that waited together run side by side, because one clip keeps only one of the GPU's decoders busy."""

    def load(self) -> None:
        self.request_threads = ThreadPoolExecutor(CONCURRENT_REQUESTS, initializer=self.use_device)
        self.clip_threads = ThreadPoolExecutor()

    def answer_all(self, batch: list[Request]) -> Answers:
        jobs = []
        for request, planned in [(request, self.request_threads.submit(self.plan, request)) for request in batch]:
            try:
                jobs.append(planned.result())
            except Exception as error:
                yield request, error_response(error)
        for group in requests.affordable_groups(jobs):
            running = deque(self.request_threads.submit(self.read, job) for job in group)
            for job in group:
                yield job.request, self.respond(job.request, running.popleft().result)

    def plan(self, request: Request) -> Job:
        clips, names = requests.files(request)
        key, wanted = wanted_frames(request, names)
        size, rotate = same_for_all(request, "size"), same_for_all(request, "rotate") != (False,)
        if size is None:
            sides = [(clip.height, clip.width) for clip in self.clip_threads.map(describe_clip, clips, names)]
            if not rotate:
                # These are the sides as shown, and any clip may be stored the other way round.
                sides = [(max(pair), max(pair)) for pair in sides]
        else:
            sides = [size] * len(clips)
        # A tensor with no elements has no address, which the Python backend cannot pass on, so T is at least 1.
        shapes = [(max(len(row), 1), *pair, 3) for row, pair in zip(wanted, sides, strict=True)]
        result_bytes = requests.padded_size(shapes)
        requests.check_result_size(self, request, result_bytes)
        return Job(request, clips, {key: wanted, "size": size, "rotate": rotate, "names": names}, result_bytes)

    def read(self, job: Job) -> Outputs:
        frames = read_frames(job.clips, device=self.device, **job.options)
        padded = requests.pad(self, frames)
        return {
            "frames": padded if padded.size else np.zeros((len(frames), 1, *padded.shape[2:]), np.uint8),
            "shape": np.array([clip.shape for clip in frames], np.int64),
        }


def wanted_frames(request: Request, names: list[str]) -> tuple[str, list[list[Any]]]:
    """Whether frames are chosen by "indices" or by "seconds", and each clip's list without its padding."""
    given = {key: rows.tolist() for key in ("indices", "seconds") if (rows := optional_input(request, key)) is not None}
    if len(given) != 1:
        raise InputError("Send either `indices` or `seconds`, to say which frames are wanted.")
    ((key, wanted),) = given.items()
    for row, count, name in zip(wanted, requests.per_file(request, "count", len(wanted)), names, strict=True):
        if count is not None:
            if not 0 <= count[0] <= len(row):
                raise InputError(f"{name} has `count` {count[0]}; give 0 to {len(row)}, the length of its `{key}`.")
            del row[count[0] :]
    return key, wanted


def same_for_all(request: Request, name: str) -> Any:
    rows = optional_input(request, name)
    if rows is not None and (rows != rows[0]).any():
        raise InputError(f"The rows of `{name}` differ. Give every clip of a request the same one.")
    return None if rows is None else tuple(rows[0].tolist())
