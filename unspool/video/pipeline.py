"""Frames as the input of a DALI pipeline."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from unspool.common.devices import Array, resolve_device
from unspool.common.errors import InputError
from unspool.common.sizes import Size, check_size
from unspool.common.sources import Source
from unspool.video.batch import read_frames


def frame_source(
    batches: Iterable[tuple[Iterable[Source], Iterable[Iterable[Any]]]],
    *,
    by: Literal["indices", "seconds"] = "indices",
    size: Size | None = None,
    rotate: bool = True,
    device: str = "auto",
    stream: int | None = None,
) -> Any:
    """Inside a `@pipeline_def`, return a node with one FHWC uint8 sample a clip.

    Args:
        batches: One `(clips, indices)` pair an iteration, as `read_frames` takes them, with at most the pipeline's
            `batch_size` clips. A pair with none is skipped. At the end `Pipeline.run` raises StopIteration, and
            `reset` iterates over `batches` again.
        by: "seconds" if the pairs hold times instead of indices.
        size, rotate, device, stream: As for `read_frames`. On the GPU, the node is a GPU node.
    """
    from nvidia.dali import fn, types

    if by not in ("indices", "seconds"):
        raise InputError(f'by is {by!r}; use "indices" or "seconds".')
    size, device = check_size(size), resolve_device(device)

    def epoch() -> Iterator[list[Array]]:
        for batch in batches:
            try:
                clips, chosen = batch
            except (TypeError, ValueError) as error:
                raise InputError(f"Each batch must be a pair: a list of clips, and their {by}.") from error
            indices, seconds = (chosen, None) if by == "indices" else (None, chosen)
            frames = read_frames(
                clips, indices, seconds=seconds, size=size, rotate=rotate, device=device, stream=stream
            )
            if frames:  # DALI has no empty batch.
                yield frames

    return fn.external_source(epoch, cycle="raise", device=device, layout="FHWC", dtype=types.DALIDataType.UINT8)
