"""The `compress` and `decompress` models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from unspool.codec import Codec, read_header
from unspool.codec.learned.checkpoint import check_size
from unspool.common.devices import Array, to_host
from unspool.common.errors import SetupError
from unspool.common.sources import Region, check_region
from unspool.images import read_image
from unspool.serving.handlers import request as requests
from unspool.serving.models.base import Answers, BusyError, Model, Outputs, Request, error_response

IMAGE_OUTPUTS: dict[str, np.dtype] = {"image_u8": np.dtype(np.uint8), "image_u16": np.dtype(np.uint16)}


def load_codec(model: Model, device: str | None = None, **options: Any) -> Codec:
    return Codec(model.folder / str(model.parameter("checkpoint")), device or model.device, **options)


def load_encoder(model: Model) -> Callable[[Array, float], bytes]:
    on_cpu = model.parameter("encoder_device") == "cpu"
    codec = load_codec(model, model.parameter("encoder_device"))
    # Engines are built on first use. Doing that now keeps it out of the first request, and fails the start instead.
    codec.encode(np.zeros((16, 16, 3), np.uint8))
    return lambda image, quality: codec.encode(to_host(image) if on_cpu else image, quality)


class Compress(Model):
    def load(self) -> None:
        self.encode = load_encoder(self)

    def answer(self, request: Request) -> Outputs:
        (data,), (name,) = requests.files(request)
        quality = requests.quality(request)
        return {"bitstream": np.frombuffer(self.encode(read_image(data, name), quality), np.uint8)[None]}


@dataclass
class Job:
    """One `decompress` request whose headers have been checked."""

    request: Request
    files: list[np.ndarray]
    names: list[str]
    regions: list[Region]
    shapes: list[tuple[int, int, int]]
    result_bytes: int


class Decompress(Model):
    def load(self) -> None:
        self.codec = load_codec(self, synthesize=self.synthesize)

    def synthesize(self, latents: Array, inside: Array) -> Array:
        inputs = [self.to_tensor("latents", latents), self.to_tensor("inside", inside)]
        self.synchronize()
        memory = triton.TRITONSERVER_MEMORY_GPU if self.device == "gpu" else triton.TRITONSERVER_MEMORY_CPU
        response = triton.InferenceRequest(
            model_name="synthesis",
            inputs=inputs,
            requested_output_names=["blocks"],
            preferred_memory=triton.PreferredMemory(memory, self.device_id if self.device == "gpu" else 0),
        ).exec()
        if response.has_error():
            message = response.error().message()
            raise (BusyError if "stopping" in message.lower() else SetupError)(f"synthesis failed: {message}")
        # The response's memory returns to Triton's pool when it is dropped, even if kernels are still reading it.
        blocks = self.on_device(triton.get_output_tensor_by_name(response, "blocks")).copy()
        self.synchronize()
        return blocks

    def answer_all(self, batch: list[Request]) -> Answers:
        jobs = []
        for request in batch:
            try:
                jobs.append(self.plan(request))
            except Exception as error:
                yield request, error_response(error)
        for group in requests.affordable_groups(jobs):
            yield from self.answer_together(group)

    def plan(self, request: Request) -> Job:
        files, names = requests.files(request)
        regions, shapes = [], []
        for data, name, region in zip(files, names, requests.per_file(request, "region", len(files)), strict=True):
            header = read_header(data, name)
            regions.append(check_region(region, header.height, header.width, name))
            shapes.append((*regions[-1][2:], header.bands))
            check_size(*shapes[-1], name)
        wanted = request.requested_output_names()
        size = requests.padded_size(shapes) * sum(t.itemsize for name, t in IMAGE_OUTPUTS.items() if name in wanted)
        requests.check_result_size(self, request, size)
        return Job(request, files, names, regions, shapes, size)

    def answer_together(self, jobs: list[Job]) -> Answers:
        """Decode the jobs in one call. If that fails, halve them until the failure belongs to one request."""
        try:
            images = iter(
                self.codec.decode_batch(
                    [data for job in jobs for data in job.files],
                    regions=[region for job in jobs for region in job.regions],
                    names=[name for job in jobs for name in job.names],
                )
            )
        except Exception as error:
            if len(jobs) == 1:
                yield jobs[0].request, error_response(error)
                return
        else:
            for job in jobs:
                yield job.request, self.respond(job.request, self.outputs, job, [next(images) for _ in job.files])
            return
        yield from self.answer_together(jobs[: len(jobs) // 2])
        yield from self.answer_together(jobs[len(jobs) // 2 :])

    def outputs(self, job: Job, images: list[Array]) -> Outputs:
        images = [image.reshape(shape) for image, shape in zip(images, job.shapes, strict=True)]
        outputs = {"shape": np.array(job.shapes, np.int64)}
        for name in IMAGE_OUTPUTS.keys() & job.request.requested_output_names():
            outputs[name] = requests.pad(self, [rescale(image, IMAGE_OUTPUTS[name]) for image in images])
        return outputs


def rescale(image: Array, dtype: np.dtype) -> Array:
    """Map the whole range of one sample type onto that of the other."""
    if image.dtype == dtype:
        return image
    if dtype == np.uint16:
        return image.astype(dtype) * np.uint16(257)
    return (image // 257 + (image % 257 > 128)).astype(dtype)
