"""`decompress`: .nic files to pixels."""

from dataclasses import dataclass

import numpy as np

from unspool.codec import Codec, read_header
from unspool.codec.options import check_size
from unspool.common.devices import Array, array_module
from unspool.common.sources import Region, check_region
from unspool.serving.handlers.handler import Job, MergingHandler, Outputs
from unspool.serving.handlers.padding import pad, padded_size
from unspool.serving.handlers.request import Request

IMAGE_OUTPUTS: dict[str, np.dtype] = {"image_u8": np.dtype(np.uint8), "image_u16": np.dtype(np.uint16)}


@dataclass
class DecompressJob(Job):
    regions: list[Region]
    shapes: list[tuple[int, int, int]]


class Decompress(MergingHandler[DecompressJob]):
    def __init__(self, codec: Codec) -> None:
        self.codec, self.xp = codec, array_module(codec.device)

    def check(self, request: Request) -> DecompressJob:
        regions, shapes = [], []
        for data, name, region in zip(request.files, request.names, request.per_file("region"), strict=True):
            header = read_header(data, name)
            regions.append(check_region(region, header.height, header.width, name))
            shapes.append((*regions[-1][2:], header.bands))
            check_size(*shapes[-1], name)
        size = padded_size(shapes) * sum(t.itemsize for name, t in IMAGE_OUTPUTS.items() if name in request.wanted)
        request.check_result_size(size)
        request.decoded_pixels = sum(height * width for height, width, _ in shapes)
        return DecompressJob(request, size, regions, shapes)

    def run(self, jobs: list[DecompressJob]) -> list[list[Array]]:
        images = iter(
            self.codec.decode_batch(
                [data for job in jobs for data in job.request.files],
                regions=[region for job in jobs for region in job.regions],
                names=[name for job in jobs for name in job.request.names],
            )
        )
        return [[next(images).reshape(shape) for shape in job.shapes] for job in jobs]

    def outputs(self, job: DecompressJob, images: list[Array]) -> Outputs:
        outputs = {"shape": np.array(job.shapes, np.int64)}
        for name in IMAGE_OUTPUTS.keys() & job.request.wanted:
            outputs[name] = pad(self.xp, [rescale(image, IMAGE_OUTPUTS[name]) for image in images])
        return outputs


def rescale(image: Array, dtype: np.dtype) -> Array:
    """Map the whole range of one sample type onto that of the other."""
    if image.dtype == dtype:
        return image
    if dtype == np.uint16:
        return image.astype(dtype) * np.uint16(257)
    return (image // 257 + (image % 257 > 128)).astype(dtype)
