"""What the codec needs from a device. `CpuBackend` and `GpuBackend` provide it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from unspool.codec.learned.planning.canvas import Page
from unspool.codec.learned.planning.plan import Plan, Tiles
from unspool.common.devices import Array
from unspool.common.errors import InputError

Synthesize: TypeAlias = Callable[[Array, Array], Array]  # latents, inside -> blocks
ANALYSIS_WINDOW = 64  # The most latents a side that the encoder's networks take at once.
HYPER_WINDOW = 32
LATENT_BOUND = 1024.0


class Symbols(NamedTuple):
    """Entropy-decoded tiles."""

    values: Array  # int16 [latents, channels]
    means: Array  # float16 [latents, channels]
    faults: np.ndarray  # nonzero for each tile whose stream did not end as a valid one does


class Decoded(NamedTuple):
    """What `Backend.decode` has started. All of it must be kept until the device is done."""

    images: list[Array]
    faults: list[tuple[np.ndarray, Plan]]
    in_use: object = None


def check_streams(faults: np.ndarray, plan: Plan) -> None:
    if faults.any():
        raise InputError(
            f"{plan.owner(int(faults.argmax()))} is damaged: a tile's checksum is right, but it does not hold a valid "
            "stream. Encode it again."
        )


class Backend(Protocol):
    xp: ModuleType
    tiles_at_once: int  # How many tiles to encode together.

    def active(self) -> AbstractContextManager[object]:
        """Hold the device for one call, whose results are finished when the block ends."""

    def analyse(self, image: Array, window: tuple[slice, slice], bands: range, ranges: np.ndarray, step: int) -> Array:
        """One plane's latents in a window of pixels, in the corner of an array that the next call may overwrite."""

    def hyper_analyse(self, latents: Array, step: int) -> Array:
        """A tile's latents -> [cells, hyper channels]"""

    def predict(self, tiles: Tiles, hyper: Array) -> tuple[Array, Array]:
        """Each latent's table and mean, from int8 [cells, hyper channels]."""

    def quantize(self, latents: Array, tables: Array, means: Array, step: int) -> tuple[Array, Array]:
        """The symbols, rounded with a lean towards the cheaper one, and whether any latent was not finite."""

    def encode_tiles(self, tiles: Tiles, hyper: Array, symbols: Array, tables: Array) -> list[bytes]: ...

    def pages(self, plan: Plan, *, single: bool = False) -> list[Page]:
        """Place the plan on a canvas of its own, and cut that into pages that suit the device."""

    def decode_tiles(self, plan: Plan) -> Symbols: ...

    def gather(self, plan: Plan, symbols: Symbols, page: Page) -> tuple[Array, Array]:
        """The page's `latents` and `inside`."""

    def scatter(self, plan: Plan, page: Page, blocks: Array, output: Array) -> None:
        """Write the page's pixels into the plan's output bytes."""

    def views(self, plan: Plan, output: Array) -> list[Array]: ...

    def decode(self, plans: Iterable[Plan]) -> Decoded: ...
