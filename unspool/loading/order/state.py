"""Saved state, which `Loader` and `ShardSource` share: a place in an epoch, and the settings that decide the order."""

from collections.abc import Mapping
from typing import Any

from unspool.common.errors import InputError
from unspool.loading.order.batches import BatchReader
from unspool.loading.order.schedule import whole_number

VERSION = 1


class StateFormat:
    def __init__(self, reader: BatchReader, *, has_sampler: bool = False) -> None:
        names = ("batch_size", "shuffle", "seed", "drop_last", "world_size")
        self._settings = {"dataset": reader.dataset.identity()} | {
            name: getattr(reader.options, name) for name in names
        }
        self._has_sampler = has_sampler

    def save(self, epoch: int, batch_number: int, skipped: list[str]) -> dict[str, Any]:
        return {"version": VERSION, "epoch": epoch, "step": batch_number, "skipped": skipped, **self._settings}

    def restore(self, state: Mapping[str, Any], batch_count: int) -> tuple[int, int]:
        """The epoch, and the number of the next batch in it."""
        if state.get("version") != VERSION:
            raise InputError(
                f"The loader state has version {state.get('version')!r}, and this release reads {VERSION}. "
                "Pass the result of state_dict(), or upgrade Unspool."
            )
        if ("sampler" in state) != self._has_sampler:
            raise _misfit("a sampler" if "sampler" in state else "no sampler", "one" if self._has_sampler else "none")
        for name, value in self._settings.items():
            if state.get(name) != value:
                raise _misfit(f"{name} {state.get(name)!r}", repr(value))
        epoch, number = (whole_number(f"The loader state's {name}", state.get(name, -1)) for name in ("epoch", "step"))
        if number > batch_count:
            raise InputError(f"The loader state is at batch {number} of {batch_count}. Pass it as it was saved.")
        return epoch, number


def _misfit(then: str, now: str) -> InputError:
    return InputError(
        f"The loader state was saved with {then}, but this loader has {now}. "
        "Use the same data and settings, or start at an epoch's beginning with set_epoch."
    )
