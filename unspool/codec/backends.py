"""A codec's backends: one for each set of weights and one for the exact method, each made when first needed."""

import functools
from contextlib import AbstractContextManager, nullcontext

from unspool.codec.batches import checkpoint_for
from unspool.codec.exact.encoder import Coder
from unspool.codec.learned.backend import Backend, Synthesize
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.encoder import Encoder
from unspool.common.devices import Device, array_module
from unspool.common.forks import HomeProcess, ProcessLocal


class Backends:
    """A forked child makes its own on the CPU, since their threads do not survive. CUDA does not work there at all."""

    def __init__(self, checkpoint: Checkpoint, device: Device, synthesize: Synthesize | None, *, urgent: bool) -> None:
        self._checkpoint, self._device, self._synthesize, self._urgent = checkpoint, device, synthesize, urgent
        self._gpu = array_module("gpu").cuda.Device().id if device == "gpu" else None
        self._home = HomeProcess()
        self._learned: dict[str, ProcessLocal[Backend]] = {}
        self._encoder = ProcessLocal(functools.partial(_encoder, checkpoint, self._backend_for(checkpoint)))
        self._exact = ProcessLocal(functools.partial(_exact_coder, device))

    def selected(self) -> AbstractContextManager[object]:
        """Make this codec's GPU the current one."""
        if self._gpu is None:
            return nullcontext()
        self._home.check("This GPU Codec", 'Use device="cpu" here, or start processes with "spawn".')
        return array_module("gpu").cuda.Device(self._gpu)

    def synchronize(self) -> None:
        if self._gpu is not None:
            array_module("gpu").cuda.get_current_stream().synchronize()

    def learned(self, identity: str) -> Backend:
        with self.selected():
            return self._backend_for(checkpoint_for(self._checkpoint, identity, "A planned file")).get()

    def _backend_for(self, checkpoint: Checkpoint) -> ProcessLocal[Backend]:
        if checkpoint.identity not in self._learned:
            synthesize = self._synthesize if checkpoint is self._checkpoint else None
            make = functools.partial(_learned_backend, self._device, checkpoint, synthesize, self._urgent)
            self._learned.setdefault(checkpoint.identity, ProcessLocal(make))
        return self._learned[checkpoint.identity]

    def encoder(self) -> Encoder:
        with self.selected():
            return self._encoder.get()

    def exact(self) -> Coder:
        with self.selected():
            return self._exact.get()


def _learned_backend(device: Device, checkpoint: Checkpoint, synthesize: Synthesize | None, urgent: bool) -> Backend:
    if device == "gpu":
        from unspool.codec.learned.gpu import GpuBackend

        # The pool could cut its tables from a huge block, which it could then never free.
        with array_module("gpu").cuda.using_allocator(None):
            return GpuBackend(checkpoint, synthesize, urgent=urgent)
    from unspool.codec.learned.cpu import CpuBackend

    return CpuBackend(checkpoint, synthesize)


def _encoder(checkpoint: Checkpoint, backend: ProcessLocal[Backend]) -> Encoder:
    return Encoder(checkpoint, backend.get())


def _exact_coder(device: Device) -> Coder:
    if device == "gpu":
        from unspool.codec.exact.gpu import GpuCoder

        return GpuCoder()
    from unspool.codec.exact.cpu import CpuCoder

    return CpuCoder()
