"""The device's part of a batch: decode once, then carry out each view's operations."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode
from torch.utils.dlpack import to_dlpack

from unspool.codec.staged import StagedCodec
from unspool.common.cores import core_count
from unspool.common.devices import Array, Device, array_module
from unspool.common.errors import InputError
from unspool.images import to_rgb8
from unspool.loading.data.catalog import Location
from unspool.loading.fields.shared_codec import shared_codec
from unspool.loading.order.batches import Refused
from unspool.loading.runtime.cuda_streams import side_stream
from unspool.loading.runtime.fused_resize import FusedResize, areas_in
from unspool.loading.runtime.preparation import (
    FileGroup,
    Group,
    NicGroup,
    PixelGroup,
    PreparedBatch,
    crops_while_decoding,
)
from unspool.loading.transforms.colour import Rescale
from unspool.loading.transforms.geometry import Flip
from unspool.loading.transforms.operations import DaliOperation, TensorOperation, beside, rows_of
from unspool.loading.transforms.views import Decisions, View

DALI_THREADS = 8
HARDWARE_DECODER_LOAD = 0.65  # The hardware is slow at smoothing chroma as Pillow does, so the CPU helps more.
Images: TypeAlias = torch.Tensor | list[torch.Tensor]  # N,C,H,W, or a C,H,W for each where their sizes differ
_Segments: TypeAlias = tuple[tuple[int, tuple[int, ...]], ...]  # a pipeline's outputs: a view, and its operations


class DecoderError(RuntimeError):
    """Files that passed their checks could not be decoded. `refused` has the codec's failed calls."""

    def __init__(self, message: str, refused: Refused) -> None:
        super().__init__(message)
        self.refused = refused


class Pipelines:
    """Each calling thread gets pipelines of its own, so that one batch's host work overlaps another's GPU work."""

    def __init__(
        self, views: list[View], batch_size: int, gpu: int | None, checkpoint: Location | None, *, keep_bands: bool
    ) -> None:
        self._views, self._batch_size, self._gpu, self._checkpoint = views, batch_size, gpu, checkpoint
        self._device: Device = "cpu" if gpu is None else "gpu"
        self._cropped = crops_while_decoding(views)
        self._segments = [view.segments() for view in views]
        self._first = tuple((view, tuple(runs[0][self._cropped :])) for view, runs in enumerate(self._segments))
        self._fused = FusedResize.of(views[0]) if self._cropped and gpu is not None and not keep_bands else None
        self._codec: StagedCodec | None = None
        self._built: dict[tuple[int, bool, _Segments], Pipeline] = {}
        self._lock = threading.Lock()
        self._codec_turn = threading.Lock()  # Two batches in the codec at once would double its memory.

    def run(self, batch: PreparedBatch) -> list[Images]:
        """Each view's images, made on PyTorch's current stream."""
        decisions = [view.decisions for view in batch.views]
        with nullcontext() if self._gpu is None else side_stream(self._gpu):
            if self._fused:
                return [self._finish_view(0, self._run_fused(self._fused, batch.groups, decisions[0]), decisions)]
            decoded = [self._run_group(group, decisions) for group in batch.groups]
            order = np.concatenate([group.rows for group in batch.groups]).argsort().tolist()
            return [
                self._finish_view(view, _merged(parts, order), decisions)
                for view, parts in enumerate(zip(*decoded, strict=True))
            ]

    def _run_fused(self, fused: FusedResize, groups: list[Group], decisions: Decisions) -> torch.Tensor:
        result = fused.empty(len(decisions.sizes[0]), f"cuda:{self._gpu}")
        self._wait_for_pytorch()  # whose stream may still be using that memory
        for group in groups:
            sizes, crops = (each[group.rows] for each in decisions.sizes[:2])
            if isinstance(group, NicGroup):
                with self._codec_turn:
                    images = list(map(array_module("gpu").ascontiguousarray, self._decode_nic(group)))
                    areas = areas_in([image.data.ptr for image in images], crops, np.zeros_like(crops), crops)
                    fused.fill(result, fused.table(areas, decisions, group.rows))
                    del images
                continue
            assert isinstance(group, FileGroup) and group.regions is not None
            (decoded,) = self._outputs((), group.files(), {}, are_files=True)
            if not np.array_equal(np.array(decoded.shape())[:, :2], sizes):
                raise DecoderError("A file is not of the size that its header states.", {})
            addresses = [decoded[row].data_ptr() for row in range(len(decoded))]
            areas = areas_in(addresses, sizes, group.regions[:, :2], crops)
            fused.fill(result, fused.table(areas, decisions, group.rows))
        return result

    def _run_group(self, group: Group, decisions: list[Decisions]) -> list[Images]:
        inputs = _inputs(self._first, decisions, group.rows)
        if isinstance(group, FileGroup):
            if group.regions is not None:
                inputs |= {"start": group.regions[:, :2].copy(), "shape": group.regions[:, 2:].copy()}
            return self._run_dali(self._first, group.files(), inputs, are_files=True)
        if isinstance(group, PixelGroup):
            return self._run_dali(self._first, list(map(array_module(self._device).asarray, group.images)), inputs)
        assert isinstance(group, NicGroup)
        with self._codec_turn:
            return self._run_dali(self._first, self._decode_nic(group), inputs)

    def _finish_view(self, view: int, images: Images, decisions: list[Decisions]) -> Images:
        for run, numbers in enumerate(self._segments[view][1:]):
            if run % 2:
                segments = ((view, tuple(numbers)),)
                pixels = _each(images, lambda tensor: tensor.movedim(-3, -1).contiguous())
                self._wait_for_pytorch()
                (images,) = self._run_dali(segments, list(pixels), _inputs(segments, decisions, np.arange(len(images))))
                continue
            for number in numbers:
                operation = self._views[view].operations[number]
                assert isinstance(operation, TensorOperation)
                images = _run_pytorch(operation, images, decisions[view], number)
        dtype = self._views[view].dtype
        return _each(images, lambda tensor: tensor.to(dtype or tensor.dtype).contiguous())

    def _run_dali(
        self, segments: _Segments, images: list[Array], inputs: dict[str, np.ndarray], *, are_files: bool = False
    ) -> list[Images]:
        # Copied into memory whose reuse PyTorch orders with the model's work. DALI's is held until that is done.
        borrowed = list(map(_borrow, self._outputs(segments, images, inputs, are_files=are_files)))
        copies = [_stacked(part, copy=True) for part in borrowed]
        self._wait_for_pytorch()
        return copies

    def _outputs(
        self, segments: _Segments, images: list[Array], inputs: dict[str, np.ndarray], *, are_files: bool
    ) -> tuple[Any, ...]:
        """With no segments, the whole images. DALI reads `images` in place, so they are held until it has finished."""
        key = threading.get_ident(), are_files, segments
        # Taken out while it runs, because a pipeline that has failed cannot be used again.
        pipeline = self._built.pop(key, None) or self._build(segments, are_files)
        if are_files or self._gpu is None:
            pipeline.feed_input("images", list(map(np.asarray, images)))
        else:
            # Capsules cost DALI far less Python than arrays do, and one kernel copies them all.
            are_tensors = isinstance(images[0], torch.Tensor)
            capsules = [to_dlpack(image) if are_tensors else image.__dlpack__(stream=-1) for image in images]
            stream = array_module("gpu").cuda.get_current_stream()
            pipeline.feed_input("images", capsules, "HWC", cuda_stream=stream.ptr, use_copy_kernel=True)
        try:
            outputs = pipeline.run(**inputs)
        except RuntimeError as error:
            if are_files and "decoders." in str(error):  # DALI has no error types; a test fails if this text changes
                raise DecoderError(str(error), {}) from error
            raise
        self._built[key] = pipeline
        return outputs

    def _wait_for_pytorch(self) -> None:
        if self._gpu is not None:
            torch.cuda.current_stream(self._gpu).synchronize()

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
        for place, meaning in group.to_convert.items():
            images[place] = to_rgb8(images[place], meaning)
        return [image if image.ndim == 3 else image.reshape(*image.shape, 1) for image in images]

    def _build(self, segments: _Segments, are_files: bool) -> Pipeline:
        pipeline = Pipeline(
            self._batch_size, core_count(DALI_THREADS), self._gpu, prefetch_queue_depth=1, exec_dynamic=True
        )
        with self._lock, pipeline:
            if are_files:
                files = fn.external_source(name="images", no_copy=True)
                decoded = self._decode_files(files, cropped=self._cropped and bool(segments))
            else:
                decoded = fn.external_source(name="images", device=self._device, layout="HWC")
            pipeline.set_outputs(*[self._apply(decoded, view, numbers) for view, numbers in segments] or [decoded])
        pipeline.build()
        return pipeline

    def _apply(self, images: DataNode, view: int, numbers: tuple[int, ...]) -> DataNode:
        operations, extra = [self._views[view].operations[number] for number in numbers], {}
        for number, operation, following in zip_longest(numbers, operations, operations[1:]):
            assert isinstance(operation, DaliOperation)
            feed = partial(_parameter, view, number)
            if isinstance(operation, Flip) and operation.horizontal and isinstance(following, Rescale):
                extra = {"mirror": feed("flip")}  # DALI's own flip launches a kernel for each image.
            else:
                images, extra = operation.apply(images, feed, **extra), {}
        return (
            images if operations and getattr(operations[-1], "is_last", False) else fn.transpose(images, perm=(2, 0, 1))
        )

    def _decode_files(self, files: DataNode, *, cropped: bool) -> DataNode:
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


def _parameter(view: int, number: int, name: str) -> DataNode:
    return fn.external_source(name=f"{view}.{number}.{name}")


def _inputs(segments: _Segments, decisions: list[Decisions], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {
        f"{view}.{number}.{name}": np.ascontiguousarray(values[rows])
        for view, numbers in segments
        for number in numbers
        for name, values in decisions[view].parameters[number].items()
    }


def _run_pytorch(operation: TensorOperation, images: Images, decisions: Decisions, number: int) -> Images:
    chosen, sizes = decisions.parameters[number], np.hstack(decisions.sizes[number : number + 2])
    active = np.flatnonzero(chosen.get("active", np.ones(len(sizes), bool)))
    if isinstance(images, torch.Tensor) and (sizes == sizes[0]).all():
        if len(active) == len(images):
            return operation.apply(images, chosen)
        if active.size:
            index = beside(images, active)
            images[index] = operation.apply(images[index], rows_of(chosen, active))
        return images
    samples = list(images)
    for size in np.unique(sizes[active], axis=0):
        rows = active[(sizes[active] == size).all(1)]
        results = operation.apply(torch.stack([samples[row] for row in rows]), rows_of(chosen, rows))
        for row, result in zip(rows, results, strict=True):
            samples[row] = result
    return _stacked(samples)


def _borrow(output: Any) -> Images:
    if output.is_dense_tensor():
        return torch.from_dlpack(output.as_tensor())
    return [torch.from_dlpack(output[row]) for row in range(len(output))]


def _stacked(images: Images, *, copy: bool = False) -> Images:
    if isinstance(images, list) and len({image.shape for image in images}) == 1:
        return torch.stack(images)
    return _each(images, torch.clone) if copy else images


def _merged(parts: tuple[Images, ...], order: list[int]) -> Images:
    if len(parts) == 1:
        return parts[0]
    samples = [image for part in parts for image in part]
    return _stacked([samples[place] for place in order])


def _each(images: Images, change: Callable[[torch.Tensor], torch.Tensor]) -> Images:
    return list(map(change, images)) if isinstance(images, list) else change(images)
