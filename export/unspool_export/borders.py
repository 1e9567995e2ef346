"""Giving training crops the borders that real files have.

A crop is a whole number of cells, and its edges are an image's. In a file, an image may end inside a cell, and a tile
may end inside the image. Networks that never saw those predict poorly there, which shows as seams in flat colours.
So along each axis some crops end early, and some are rolled round while they are entropy-coded, which puts the
tile's edges inside the picture.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from unspool.codec.format.bitstream import CELL_LATENTS

SHORT_SHARE, ROLLED_SHARE = 0.4, 0.25


class Axis(NamedTuple):
    """Each is [crops, latents along the axis]."""

    inside: Tensor  # whether the image reaches this place
    sources: Tensor  # for each place of the tile, the image's latent; past the image's end, its last
    neighbours: Tensor  # for each place of the tile, what the context sees there; past the end, the mirror image
    places: Tensor  # for each of the image's latents, its place in the tile


class Borders(NamedTuple):
    rows: Axis
    columns: Axis

    @classmethod
    def random(cls, count: int, rows: int, columns: int, device: torch.device) -> "Borders":
        return cls(_random_axis(count, rows, device), _random_axis(count, columns, device))

    @property
    def inside(self) -> Tensor:
        return (self.rows.inside[:, :, None] & self.columns.inside[:, None])[:, None]

    def rearranged(self, values: Tensor, order: str) -> Tensor:
        """[crops, channels, rows, columns], in the order of one of `Axis`'s fields."""
        rows, columns = getattr(self.rows, order), getattr(self.columns, order)
        index = (rows[:, :, None] * columns.shape[1] + columns[:, None]).flatten(1)[..., None]
        flat = values.permute(0, 2, 3, 1).flatten(1, 2)
        return flat.gather(1, index.expand_as(flat)).unflatten(1, values.shape[2:]).permute(0, 3, 1, 2)


def _random_axis(count: int, length: int, device: torch.device) -> Axis:
    kind, amount = torch.rand(2, count, 1, device=device)
    along = torch.arange(length, device=device)
    missing = (1 + amount * min(CELL_LATENTS - 1, length - 2)).long() * (kind < SHORT_SHARE)
    roll = CELL_LATENTS * (1 + amount * (length // CELL_LATENTS - 1)).long() * (kind > 1 - ROLLED_SHARE)
    last = length - 1 - missing
    inside = along <= last
    return Axis(inside, (along.minimum(last) + roll) % length, along.where(inside, last - 1), (along - roll) % length)
