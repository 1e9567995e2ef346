"""Driving the workers and the pipelines, so that batches are ready before they are asked for.

Worker processes read samples and make the random choices. Threads of this process then decode and transform on the
device. A transform with no batched form goes back to the workers, with a part of the batch for each.
"""

from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Any, NamedTuple

import torch

from unspool.common.prefetch import ahead
from unspool.loading.fields.collation import collate, collate_nested
from unspool.loading.fields.selection import Selection
from unspool.loading.order.batches import Refused
from unspool.loading.order.epochs import Epoch
from unspool.loading.order.global_seeds import restored_afterwards
from unspool.loading.runtime.pipelines import DecoderError, Images, Pipelines
from unspool.loading.runtime.preparation import PreparedBatch, Preparer
from unspool.loading.runtime.workers import Workers

_GPU_THREADS = 2  # batches being decoded at once


class Finished(NamedTuple):
    views: list[dict[str, Any]]  # every field, for each view. There is none if every sample was skipped
    faults: list[str]
    losses: dict[str, str]


class _OnDevice(NamedTuple):
    prepared: PreparedBatch
    images: list[Images]  # of each view


class Producer:
    def __init__(
        self, preparer: Preparer, selection: Selection, pipelines: Pipelines, worker_count: int, device: torch.device
    ) -> None:
        self._preparer, self._selection, self._pipelines, self._device = preparer, selection, pipelines, device
        self._workers, self._worker_count = Workers(preparer, worker_count), worker_count
        self._batches_ahead = _GPU_THREADS if device.type == "cuda" else 1
        self._threads = ThreadPoolExecutor(self._batches_ahead, "unspool-decoder")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, epoch: Epoch, numbers: range) -> Generator[Finished, None, None]:
        read = ahead(numbers, lambda number: self._workers.submit("prepare", epoch, number), 2 * self._worker_count)
        made = ahead(read, lambda started: self._threads.submit(self._make, epoch, *started), self._batches_ahead)
        with closing(read), closing(made):
            for _, future in made:
                batch = future.result()
                batch = self._finish(batch) if isinstance(batch, _OnDevice) else batch
                if self._stream:
                    stream = torch.cuda.current_stream(self._device)
                    for tensor in _tensors(batch.views):
                        tensor.record_stream(stream)
                yield batch

    def _make(self, epoch: Epoch, number: int, prepared: Future[PreparedBatch]) -> Finished | _OnDevice:
        decoded = self._decode_readable(epoch, number, prepared)
        # Callables draw from the global generators. In this process, only the user's own thread can borrow those.
        if not self._worker_count and any(view.seeds for view in decoded.prepared.views):
            return decoded
        return self._finish(decoded)

    def _decode_readable(self, epoch: Epoch, number: int, prepared: Future[PreparedBatch]) -> _OnDevice:
        with suppress(DecoderError):
            return self._decode(prepared.result())
        refused: Refused = {}
        while True:
            try:
                return self._decode(self._workers.submit("prepare", epoch, number, refused).result())
            except DecoderError as error:
                if not error.refused:
                    raise
                refused |= error.refused

    def _decode(self, prepared: PreparedBatch) -> _OnDevice:
        with self._on_own_stream():
            return _OnDevice(prepared, self._pipelines.run(prepared) if prepared.groups else [])

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _finish(self, decoded: _OnDevice) -> Finished:
        prepared, views = decoded.prepared, []
        with self._on_own_stream():
            for number, (view, images) in enumerate(zip(prepared.views, decoded.images, strict=True)):
                columns: dict[str, Any] = prepared.values | view.shapes
                if view.seeds:
                    columns = self._run_callables(number, images, columns, view.seeds)
                    images = collate_nested(columns.pop(self._selection.image), self._device)
                views.append(
                    {self._selection.image: images} | {name: self._collate(name, columns[name]) for name in columns}
                )
            if self._stream:
                self._stream.synchronize()
        return Finished(views, prepared.faults, prepared.losses)

    def _collate(self, name: str, values: list[Any]) -> Any:
        if name in self._selection.masks:
            masks = collate(values, self._device)
            return [mask.long() for mask in masks] if isinstance(masks, list) else masks.long()
        # Beside boxes, a list has an entry for each box, and is not stacked just because the counts happen to agree.
        return collate(values, self._device, as_list=bool(self._selection.boxes))

    def _run_callables(self, view: int, images: Images, columns: dict[str, Any], seeds: list[int]) -> dict[str, Any]:
        pixels = [image.cpu().numpy() for image in images] if isinstance(images, list) else images.cpu().numpy()
        columns = {self._selection.image: pixels} | columns
        samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if self._worker_count:
            size = -(-len(samples) // self._worker_count)
            parts = [slice(start, start + size) for start in range(0, len(samples), size)]
            started = [self._workers.submit("run_callables", view, samples[part], seeds[part]) for part in parts]
            results = [result for future in started for result in future.result()]
        else:
            with restored_afterwards():
                results = self._preparer.run_callables(view, samples, seeds)
        return {name: [result[name] for result in results] for name in results[0]}

    def close(self) -> None:
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and value.is_cuda:
        yield value
    elif isinstance(value, list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)
