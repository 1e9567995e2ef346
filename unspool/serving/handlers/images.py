"""`image_to_tensor`: images of any formats and sizes to one tensor, as `read_images` gives it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.codec import Codec
from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.images.batch import ResultDescription, describe_result, read_images
from unspool.serving.handlers.handler import Job, MergingHandler, Outputs, split_rows
from unspool.serving.handlers.network_input import NetworkInput
from unspool.serving.handlers.request import Request

OUTPUTS = {"image": "float32", "image_f16": "float16"}


@dataclass
class ImagesJob(Job):
    options: dict[str, Any]  # of `read_images`


def chosen_page(request: Request) -> dict[str, Any]:
    return {"page": request.one_number("page"), "level": request.one_number("level") or 0}


class ImageToTensor(MergingHandler[ImagesJob]):
    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    def check(self, request: Request) -> ImagesJob:
        options = {key: request.same_for_all(key) for key in ("size", "crop", "bands", "mean", "std")}
        if (colour := request.text("colour")) is not None:
            if options["bands"]:
                raise InputError("Send either `bands` or `colour`, not both.")
            options["bands"] = colour
        options |= chosen_page(request)
        described = describe_result(request.files, names=request.names, **options)
        wanted = [name for name in OUTPUTS if name in request.wanted]
        size = math.prod(described.shape) * sum(np.dtype(OUTPUTS[name]).itemsize for name in wanted)
        request.check_result_size(size)
        request.decoded_pixels = described.source_pixels
        options["white_level"] = request.one_number("white_level")
        return ImagesJob(request, size, options, kind=(described.shape[1:], *options.items(), *wanted))

    def run(self, jobs: list[ImagesJob]) -> list[Outputs]:
        wanted = [name for name in OUTPUTS if name in jobs[0].request.wanted]
        return shares(jobs, {name: read_together(jobs, self.codec, dtype=OUTPUTS[name]) for name in wanted})


class ImagesForNetwork(MergingHandler[ImagesJob]):
    """The first step of an ensemble that `unspool add-model` wrote.

    Its result's shape is known, so headers are not read ahead. That would take as long as decoding a small .nic file.
    """

    def __init__(self, codec: Codec, wanted: NetworkInput) -> None:
        self.codec, self.wanted = codec, wanted

    def check(self, request: Request) -> ImagesJob:
        page, size = (
            chosen_page(request),
            len(request.files) * math.prod(self.wanted.shape) * self.wanted.dtype.itemsize,
        )
        request.decoded_pixels = 0
        return ImagesJob(request, size, self.wanted.shaping | page, kind=tuple(page.values()))

    def run(self, jobs: list[ImagesJob]) -> list[Outputs]:
        wanted, first = self.wanted, jobs[0].request

        def described(result: ResultDescription) -> None:
            wanted.check_bands(result.shape[1], first.names[0])
            first.decoded_pixels = result.source_pixels  # of all the jobs: the metrics only add them up

        options = {"dtype": wanted.read_as, "white_level": wanted.white_level, "on_described": described}
        batch = wanted.arrange(read_together(jobs, self.codec, **options), "CHW", self.codec.device)
        return shares(jobs, {"tensor": batch})


def read_together(jobs: list[ImagesJob], codec: Codec, **options: Any) -> Array:
    files = [data for job in jobs for data in job.request.files]
    names = [name for job in jobs for name in job.request.names]
    return read_images(files, names=names, codec=codec, device=codec.device, **jobs[0].options, **options)


def shares(jobs: list[ImagesJob], batches: Outputs) -> list[Outputs]:
    return split_rows(batches, [len(job.request.files) for job in jobs])
