"""The device's part of a batch: decode and transform."""

import threading
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType

from unspool.codec.staged import StagedCodec
from unspool.common.cores import core_count
from unspool.common.devices import Array, Device, array_module, to_host
from unspool.common.errors import InputError
from unspool.images import to_rgb8
from unspool.loading.data.catalog import Location
from unspool.loading.order.batches import Refused
from unspool.loading.runtime.cuda_streams import side_stream
from unspool.loading.runtime.preparation import FileGroup, NicGroup, crops_while_decoding
from unspool.loading.runtime.shared_codec import shared_codec
from unspool.loading.transforms.operations import Operation

HARDWARE_DECODER_LOAD = 0.9


class DecoderError(RuntimeError):
    """Files that passed their checks could not be decoded. `refused` has the codec's failed calls."""

    def __init__(self, message: str, refused: Refused) -> None:
        super().__init__(message)
        self.refused = refused


class Pipelines:
    """Each calling thread gets pipelines of its own, so that one batch's host work overlaps another's GPU work."""

    def __init__(
        self, operations: list[Operation], batch_size: int, gpu: int | None, checkpoint: Location | None
    ) -> None:
        self._operations, self._batch_size, self._gpu, self._checkpoint = operations, batch_size, gpu, checkpoint
        self._device: Device = "cpu" if gpu is None else "gpu"
        self._codec: StagedCodec | None = None
        self._built: dict[tuple[int, bool], Pipeline] = {}
        self._lock = threading.Lock()

    def run(self, group: NicGroup | FileGroup) -> Any:
        """A finished N,C,H,W DALI tensor."""
        is_nic = isinstance(group, NicGroup)
        key = threading.get_ident(), is_nic
        with nullcontext() if self._gpu is None else side_stream(self._gpu) as stream:
            # DALI reads these in place or in the background, so they are held until it has finished.
            images: list[Array] = group.files() if isinstance(group, FileGroup) else self._decode_nic(group)
            # Taken out while it runs, because a pipeline that has failed cannot be used again.
            pipeline = self._built.pop(key, None) or self._build(is_nic)
            if is_nic and stream is not None:
                # Capsules cost DALI far less Python than CuPy arrays do, and one kernel copies them all.
                capsules = [image.__dlpack__(stream=-1) for image in images]
                pipeline.feed_input("images", capsules, "HWC", cuda_stream=stream.ptr, use_copy_kernel=True)
            else:
                pipeline.feed_input("images", images)
            inputs = dict(group.parameters)
            if isinstance(group, FileGroup) and group.regions is not None:
                inputs |= {"start": group.regions[:, :2].copy(), "shape": group.regions[:, 2:].copy()}
            try:
                (output,) = pipeline.run(**inputs)
            except RuntimeError as error:
                if not is_nic and "decoders." in str(error):
                    raise DecoderError(str(error), {}) from error
                raise
        self._built[key] = pipeline
        return output.as_tensor()

    def _decode_nic(self, group: NicGroup) -> list[Array]:
        codec = self._codec = self._codec or shared_codec(self._checkpoint, self._device)
        images, refused = [], {}
        for position, plans in group.calls.items():
            try:
                images += codec.decode_planned(plans)
            except InputError as error:
                refused[position] = str(error)
        if refused:
            raise DecoderError(" ".join(refused.values()), refused)
        return [image if image.shape[2:] == (3,) and image.dtype == np.uint8 else self._rgb8(image) for image in images]

    def _rgb8(self, image: Array) -> Array:
        xp = array_module(self._device)
        if image.ndim == 2 and image.dtype == np.uint8:
            return xp.ascontiguousarray(xp.broadcast_to(image[:, :, None], (*image.shape, 3)))
        return xp.asarray(to_rgb8(to_host(image)))

    def _build(self, is_nic: bool) -> Pipeline:
        threads = core_count(4)
        pipeline = Pipeline(self._batch_size, threads, self._gpu, prefetch_queue_depth=1, exec_dynamic=True)
        cropped = crops_while_decoding(self._operations)
        with self._lock, pipeline:
            if is_nic:
                images = fn.external_source(name="images", device=self._device, layout="HWC", dtype=DALIDataType.UINT8)
            else:
                images = self._decode_files(
                    fn.external_source(name="images", dtype=DALIDataType.UINT8, no_copy=True), cropped
                )
            for number, operation in list(enumerate(self._operations))[cropped:]:
                images = operation.apply(images, partial(_parameter, number))
            pipeline.set_outputs(images)
        pipeline.build()
        return pipeline

    def _decode_files(self, files: DataNode, cropped: bool) -> DataNode:
        options: dict[str, Any] = {"adjust_orientation": False, "jpeg_fancy_upsampling": True}
        if self._device == "gpu":
            options |= {"device": "mixed", "hw_decoder_load": HARDWARE_DECODER_LOAD, "affine": False}
        if not cropped:
            return fn.decoders.image(files, **options)
        start, shape = fn.external_source(name="start"), fn.external_source(name="shape")
        if self._device == "gpu":
            # nvJPEG before 13.2 cannot smooth chroma in a region as Pillow does. Asked for both, nvImageCodec prints a
            # warning for each file and decodes it on the CPU.
            return fn.slice(fn.decoders.image(files, **options), start=start, shape=shape, axes=(0, 1))
        return fn.decoders.image_slice(files, start, shape, axis_names="HW", **options)


def _parameter(operation: int, name: str) -> DataNode:
    return fn.external_source(name=f"{operation}.{name}")
