"""Drawing an epoch's indices from a user's sampler, so that every rank and every resumed run gets the same ones."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from unspool.common.errors import InputError
from unspool.loading.order.global_seeds import restored_afterwards, seed_globally
from unspool.loading.order.schedule import Schedule
from unspool.loading.order.seeding import integers, permutation


class Draws:
    def __init__(self, sampler: Iterable[int], schedule: Schedule, dataset_size: int) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, str | bytes):
            raise InputError(f"sampler is {sampler!r:.60}; give indices or a PyTorch Sampler. A Subset has .indices.")
        self._sampler: Any = list(sampler) if isinstance(sampler, Iterator) else sampler
        self._schedule, self._dataset_size = schedule, dataset_size
        self._is_one_ranks = hasattr(sampler, "num_replicas")  # as a DistributedSampler has
        self._latest: tuple[int, np.ndarray] | None = None

    def indices(self, epoch: int, *, anew: bool = False) -> np.ndarray:
        """Those of all ranks, one rank's after another's."""
        if anew or self._latest is None or self._latest[0] != epoch:
            indices = self._checked(self._draw(epoch))
            if self._schedule.shuffle:
                indices = indices[permutation(len(indices), self._schedule.seed, epoch, "sampler")]
            self._latest = epoch, np.tile(indices, self._schedule.world_size) if self._is_one_ranks else indices
        return self._latest[1]

    def total(self, epoch: int) -> int:
        if not hasattr(self._sampler, "__len__"):
            return len(self.indices(epoch))
        return len(self._sampler) * (self._schedule.world_size if self._is_one_ranks else 1)

    def digest(self, epoch: int) -> str:
        """The same on every rank."""
        indices = self.indices(epoch)
        return str(len(indices)) if self._is_one_ranks else hashlib.sha256(indices.tobytes()).hexdigest()[:32]

    def _draw(self, epoch: int) -> Any:
        if isinstance(self._sampler, np.ndarray | torch.Tensor):
            return self._sampler.tolist()
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        with ExitStack() as stack:
            stack.enter_context(restored_afterwards())
            seed_globally(integers(np.array([epoch]), self._schedule.seed, "sampler").item())
            if isinstance(generator := getattr(self._sampler, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(integers(np.array([epoch]), generator.initial_seed(), "generator").item())
            return list(self._sampler)

    def _checked(self, drawn: list[Any]) -> np.ndarray:
        if not drawn:
            raise InputError("The sampler gives no indices. Give it at least one.")
        indices = None if np.ndim(drawn[0]) else np.array(drawn)
        if indices is None or indices.dtype.kind not in "iu":
            raise InputError(f"The sampler gives {drawn[0]!r:.60}. It must give whole numbers, one at a time.")
        if (outside := indices[(indices < 0) | (indices >= self._dataset_size)]).size:
            raise InputError(
                f"The sampler gives the index {outside[0]}, but the dataset's run from 0 to {self._dataset_size - 1}. "
                "Make the sampler from a PackedDataset of the same data."
            )
        return indices.astype(np.int64)
