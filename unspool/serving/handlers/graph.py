"""Running a network on requests that waited together as one batch, as Triton's native backends do."""

from collections.abc import Callable

from unspool.common.devices import Device, array_module, to_host
from unspool.common.errors import SetupError
from unspool.serving.handlers.handler import Job, MergingHandler, Outputs, split_rows
from unspool.serving.handlers.request import Request

SMALL_BYTES = 2**15


class GraphRunner(MergingHandler[Job]):
    def __init__(self, network: Callable[[Outputs], Outputs], device: Device, batched: bool) -> None:
        self.network, self.batched, self.xp = network, batched, array_module(device)
        self.on_device = self.xp.asarray if device == "gpu" else to_host

    def check(self, request: Request) -> Job:
        sample_shapes = frozenset((name, array.shape[1:]) for name, array in request.options.items())
        # No size is counted: Triton has already kept the batch within max_batch_size.
        return Job(request, 0, kind=sample_shapes if self.batched else request)

    def run(self, jobs: list[Job]) -> list[Outputs]:
        inputs = [{name: self.on_device(array) for name, array in job.request.options.items()} for job in jobs]
        if len(jobs) == 1:
            return [self.network(inputs[0])]
        outputs = self.network({name: self.xp.concatenate([each[name] for each in inputs]) for name in inputs[0]})
        counts = [len(next(iter(each.values()))) for each in inputs]
        for name, array in outputs.items():
            if array.shape[:1] != (sum(counts),):  # Each request is then run alone.
                raise SetupError(f"{name!r} has shape {array.shape} for a batch of {sum(counts)}.")
        # One copy of the batch costs far less than Triton's handling of a GPU tensor for each request.
        small = {name: to_host(array) for name, array in outputs.items() if array.nbytes <= SMALL_BYTES * len(jobs)}
        return split_rows(outputs | small, counts)
