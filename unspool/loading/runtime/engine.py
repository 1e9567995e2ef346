"""Driving the workers and the pipelines, so that batches are ready before they are asked for."""

from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress

import torch

from unspool.loading.order.batches import Refused
from unspool.loading.runtime.pipelines import DecoderError, Pipelines
from unspool.loading.runtime.prefetch import ahead
from unspool.loading.runtime.preparation import PreparedBatch
from unspool.loading.runtime.workers import Workers

_GPU_THREADS = 3  # batches being decoded at once
Tensors = tuple[torch.Tensor, torch.Tensor]


class Engine:
    def __init__(self, workers: Workers, worker_count: int, pipelines: Pipelines, device: torch.device) -> None:
        self._workers, self._pipelines, self._device = workers, pipelines, device
        self._prepared_ahead = 2 * worker_count
        self._batches_ahead = _GPU_THREADS if device.type == "cuda" else 1
        self._threads = ThreadPoolExecutor(self._batches_ahead, "unspool-decoder")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, epoch: int, numbers: range) -> Generator[tuple[Tensors | None, list[str]], None, None]:
        waiting = ahead(numbers, lambda number: self._workers.submit("prepare", epoch, number), self._prepared_ahead)
        batches = ahead(
            waiting, lambda prepared: self._threads.submit(self._finish, epoch, *prepared), self._batches_ahead
        )
        with closing(waiting), closing(batches):
            for _, future in batches:
                batch, faults = future.result()
                if batch and self._stream:
                    for tensor in batch:
                        tensor.record_stream(torch.cuda.current_stream(self._device))
                yield batch, faults

    def _finish(self, epoch: int, number: int, prepared: Future[PreparedBatch]) -> tuple[Tensors | None, list[str]]:
        with suppress(DecoderError):
            return self._assemble(prepared.result())
        refused: Refused = {}
        while True:
            try:
                return self._assemble(self._workers.submit("prepare", epoch, number, refused).result())
            except DecoderError as error:
                if not error.refused:
                    raise
                refused |= error.refused

    def _assemble(self, prepared: PreparedBatch) -> tuple[Tensors | None, list[str]]:
        if not prepared.groups:
            return None, prepared.faults
        outputs = [self._pipelines.run(group) for group in prepared.groups]
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            parts = [torch.from_dlpack(output) for output in outputs]
            images = torch.cat(parts)  # also moves them into memory whose reuse PyTorch orders with the training
            if len(parts) > 1:
                images = images[torch.cat([torch.from_numpy(group.rows) for group in prepared.groups]).argsort()]
            labels = torch.tensor(prepared.labels, device=self._device)
            if self._stream:
                self._stream.synchronize()
        return (images, labels), prepared.faults

    def close(self) -> None:
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)
