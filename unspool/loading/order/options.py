"""The arguments that `Loader` and `ShardSource` share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unspool.common.errors import InputError
from unspool.loading.data.catalog import Location
from unspool.loading.order.schedule import Schedule


@dataclass
class ReadOptions(Schedule):
    in_memory: bool
    on_error: str
    checkpoint: Location | None
    storage_options: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.on_error not in ("raise", "skip"):
            raise InputError(f'on_error is {self.on_error!r}; use "raise" or "skip".')


def choose_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The caller's choice, or else torchrun's."""
    if world_size is None:
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if rank is None and world_size != 1 and "RANK" not in os.environ:
        raise InputError(f"world_size is {world_size} but the rank is unknown. Pass rank, or start with torchrun.")
    if rank is None:
        rank = 0 if world_size == 1 else int(os.environ["RANK"])
    return rank, world_size
