"""The shapes that the synthesis network's engines are built for. None of this needs a GPU."""

from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.planning.plan import CANVAS_COLUMNS
from unspool.common.runtimes import Profile, Shape


def canvas_shapes(checkpoint: Checkpoint, rows: int, columns: int) -> dict[str, Shape]:
    return {"latents": (1, rows, columns, checkpoint.latent_channels), "inside": (1, rows, columns, 1)}


def synthesis_profile(checkpoint: Checkpoint) -> Profile:
    """Shapes for an engine that takes any canvas that `Codec.expand` or `Codec.decode_batch` makes."""
    sizes = [(1, 1), (min(192, checkpoint.canvas_rows), CANVAS_COLUMNS), (checkpoint.canvas_rows, CANVAS_COLUMNS)]
    smallest, usual, largest = (canvas_shapes(checkpoint, *size) for size in sizes)
    return {name: (smallest[name], usual[name], largest[name]) for name in usual}
