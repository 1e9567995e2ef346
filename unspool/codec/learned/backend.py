"""What the codec needs from a device. `CpuBackend` and `GpuBackend` provide it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.planning.canvas import Sheet
from unspool.codec.learned.planning.plan import Plan, Tiles
from unspool.common.devices import Array
from unspool.common.errors import InputError

Synthesize: TypeAlias = Callable[[Array, Array], Array]  # latents, inside -> blocks
Corner: TypeAlias = tuple[int, int]  # the row and column of a tile's first latent
ANALYSIS_WINDOW = 64  # The most latents a side that the encoder's networks take at once.
HYPER_WINDOW = 32


class Setting(NamedTuple):
    """What an image is encoded for."""

    step: int
    tune: int  # its place in TUNES


class Prediction(NamedTuple):
    """What the integer networks expect of some tiles' latents."""

    tables: Array  # int16 [latents, channels]
    means: Array  # float16 [latents, mean channels], which are the last
    gains: Array | None  # float16 [latents, GAINS]
    context: Any  # What the backend keeps for its later calls.


class Quantized(NamedTuple):
    symbols: Array  # int16 [latents, channels]
    skips: Array | None  # int32 [tiles, 2]: each pass's first coded table, if there are two passes
    overflowed: Array  # whether any latent was not finite. Read it after `encode_tiles`.


class Symbols(NamedTuple):
    """Entropy-decoded tiles."""

    values: Array  # int16 [latents, channels]: symbols, or their levels in a tile that is on the trellis
    means: Array
    gains: Array | None
    on_trellis: Array | None  # bool [tiles], if there are two passes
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


def check_finite(quantized: Quantized, checkpoint: Checkpoint) -> None:
    if quantized.overflowed:
        raise InputError(f"The networks in {checkpoint.folder} overflow on this image. Train them further.")


class Backend(Protocol):
    xp: ModuleType
    tiles_at_once: int  # How many tiles of the usual size to encode together.

    def active(self) -> AbstractContextManager[object]:
        """Hold the device for one call, whose results are finished when the block ends."""

    def on_device(self, images: Sequence[Array]) -> Iterator[Array]:
        """Each in turn, contiguous and in this machine's byte order."""

    def analyse(
        self, image: Array, window: tuple[slice, slice], bands: range, ranges: np.ndarray, setting: Setting
    ) -> Array:
        """One plane's latents in a window of pixels, in the corner of an array that the next call may overwrite."""

    def hyper_analyse(self, latents: Array, side: int, setting: Setting) -> dict[Corner, Array]:
        """A plane's contiguous latents -> [cells, hyper channels] for each of its tiles, of `side` latents."""

    def join(self, tiles: Tiles, latents: Sequence[Array], cells: Sequence[Array]) -> tuple[Array, Array]:
        """Each tile's float16 values -> [latents, channels], and the cells rounded to int8."""

    def predict(self, tiles: Tiles, hyper: Array) -> Prediction:
        """From int8 [cells, hyper channels]."""

    def predict_second_pass(self, tiles: Tiles, prediction: Prediction, symbols: Array) -> None:
        """Correct the second pass's tables and means, in place, from the first pass's symbols."""

    def quantize(self, tiles: Tiles, latents: Array, prediction: Prediction) -> Quantized:
        """Round each pass in turn, with a lean towards the cheaper symbol. This completes the prediction."""

    def encode_tiles(self, tiles: Tiles, hyper: Array, quantized: Quantized, prediction: Prediction) -> list[bytes]: ...

    def sheets(self, plan: Plan, *, single: bool = False) -> list[Sheet]:
        """Place the plan on a canvas of its own, and cut that into sheets that suit the device."""

    def decode_tiles(self, plan: Plan) -> Symbols: ...

    def gather(self, plan: Plan, symbols: Symbols, sheet: Sheet) -> tuple[Array, Array]:
        """The sheet's `latents` and `inside`."""

    def scatter(self, plan: Plan, sheet: Sheet, blocks: Array, output: Array) -> None:
        """Write the sheet's pixels into the plan's output bytes."""

    def views(self, plan: Plan, output: Array) -> list[Array]: ...

    def decode(self, plans: Iterable[Plan]) -> Decoded: ...
