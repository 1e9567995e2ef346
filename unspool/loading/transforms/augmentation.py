"""Automatic augmentations, blurring and erasing.

RandAugment, TrivialAugment and AutoAugment differ only in how they pick a few effects for each image. A batch goes
through one layer of picks at a time, and within a layer the images that got the same effect are processed together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from unspool.loading.transforms.effects import EFFECTS, WARPS, blur, warp
from unspool.loading.transforms.operations import Draw, Interval, Parameters, TensorOperation, beside, between

Amount: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray | float]  # from N,4 random numbers and N,2 sizes
Pick: TypeAlias = Callable[[np.ndarray], np.ndarray]  # from random numbers to N,layers places among candidates, or -1
_NAMES = (*WARPS, *EFFECTS)
_PER_LAYER = 6  # random numbers: whether it applies, its filter, and four for its amount


@dataclass
class Candidate:
    effect: str  # one of WARPS or EFFECTS, or "Identity"
    amount: Amount
    probability: float = 1.0


@dataclass
class Augment(TensorOperation):
    candidates: Sequence[Candidate]
    layers: int
    pick: Pick  # is given as many numbers as there are candidates and layers
    filters: tuple[str, ...] = ("nearest",)  # of warps, each of which gets one
    fill: tuple[int, ...] = (0, 0, 0)

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        random = draw((_PER_LAYER + 1) * self.layers + len(self.candidates))
        picks = self.pick(random[:, _PER_LAYER * self.layers :])
        random = random[:, : _PER_LAYER * self.layers].reshape(len(sizes), self.layers, _PER_LAYER)
        effects, values = np.full(picks.shape, -1), np.zeros(picks.shape)
        for number, candidate in enumerate(self.candidates):
            places = np.nonzero((picks == number) & (random[:, :, 0] < candidate.probability))
            if candidate.effect != "Identity" and places[0].size:
                effects[places] = _NAMES.index(candidate.effect)
                values[places] = candidate.amount(random[places][:, 2:], sizes[places[0]])
        filters = (random[:, :, 1] * len(self.filters)).astype(int)
        return {"effect": effects, "value": values, "filter": filters}, sizes

    def apply(self, images: torch.Tensor, chosen: Parameters) -> torch.Tensor:
        return self._apply_layers(images, chosen, range(self.layers))

    def _apply_layers(self, images: torch.Tensor, chosen: Parameters, layers: range) -> torch.Tensor:
        for layer in layers:
            effects, values, filters = (chosen[name][:, layer] for name in ("effect", "value", "filter"))
            is_warp = (effects >= 0) & (effects < len(WARPS))
            # All warps with the same filter go together.
            groups = np.where(is_warp, len(_NAMES) + filters, effects)
            for group in np.unique(groups[groups >= 0]).tolist():
                rows = np.flatnonzero(groups == group)
                index = beside(images, rows)
                if group < len(_NAMES):
                    images[index] = EFFECTS[_NAMES[group]](images[index], values[rows])
                else:
                    mode, fill = self.filters[group - len(_NAMES)], np.array(self.fill, np.uint8)
                    images[index] = warp(images[index], effects[rows], values[rows], mode, fill)
        return images


@dataclass
class AugMix(Augment):
    """The layers make `width` separate chains, whose results are mixed with the image."""

    width: int = 3

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        count = (_PER_LAYER + 1) * self.layers + len(self.candidates)
        random = draw(count + self.width + 1)
        shares = -np.log1p(-random[:, count:-1]) + 1e-12  # normalized, these are Dirichlet's with alpha 1
        weights = shares / shares.sum(1, keepdims=True) * random[:, -1:]
        return super().choose(sizes, lambda _: random[:, :count])[0] | {"weight": weights}, sizes

    def apply(self, images: torch.Tensor, chosen: Parameters) -> torch.Tensor:
        weights, depth = beside(images, chosen["weight"])[:, :, None, None, None], self.layers // self.width
        mixed = images * (1 - weights.sum(1))
        for chain in range(self.width):
            layers = range(chain * depth, (chain + 1) * depth)
            mixed += self._apply_layers(images.clone(), chosen, layers) * weights[:, chain]
        return mixed.round_().byte()


def always(effect: str, value: float = 0.0) -> Augment:
    return Augment([Candidate(effect, lambda *_: value)], 1, lambda random: np.zeros((len(random), 1), int))


@dataclass
class Blur(TensorOperation):
    kernel_size: tuple[int, int]  # width and height
    sigma: Interval

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        return {"sigma": between(self.sigma, draw(1)[:, 0])}, sizes

    def apply(self, images: torch.Tensor, chosen: Parameters) -> torch.Tensor:
        return blur(images, chosen["sigma"], self.kernel_size, "reflect")


@dataclass
class Erase(TensorOperation):
    """Each rectangle is the first of ten tries that fits, or else nothing."""

    area: Interval  # of all the rectangles together, as a share of the image
    ratio: Interval  # height over width
    counts: tuple[int, int]  # the fewest and the most rectangles
    value: tuple[float, ...] | str  # a colour, or normal noise for each "pixel" or for each "band"

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        tries, (fewest, most) = 10, self.counts
        random = draw(most * (2 * tries + 2) + 2)
        counts = fewest + (random[:, :1] * (most - fewest + 1)).astype(int)
        each, limits = random[:, 2:].reshape(len(sizes), most, -1), sizes[:, None]
        area = (sizes.prod(1, keepdims=True) / np.maximum(counts, 1))[:, None] * between(self.area, each[..., :tries])
        aspect = np.exp(between(np.log(self.ratio), each[..., tries:-2]))
        shapes = np.rint(np.stack([np.sqrt(area * aspect), np.sqrt(area / aspect)], -1))
        fits = (shapes < limits[:, None]).all(-1)
        shape = np.take_along_axis(shapes, fits.argmax(-1)[..., None, None], 2)[:, :, 0]
        shape *= (fits.any(-1) & (np.arange(most) < counts))[..., None]
        start = np.floor(each[..., -2:] * (limits - shape + 1))
        edges = np.concatenate([start, start + shape], -1).astype(np.int64)
        return {"edges": edges, "seed": (random[:, 1] * 2**53).astype(np.int64)}, sizes

    def apply(self, images: torch.Tensor, chosen: Parameters) -> torch.Tensor:
        generator = torch.Generator(images.device).manual_seed(int(chosen["seed"][0]))
        y, x = (torch.arange(side, device=images.device) for side in images.shape[2:])
        for edges in beside(images, chosen["edges"]).unbind(1):
            top, left, bottom, right = edges.T[..., None, None, None]
            inside = ((y[:, None] >= top) & (y[:, None] < bottom)) & ((x >= left) & (x < right))
            if isinstance(self.value, str):
                shape = images.shape if self.value == "pixel" else (*images.shape[:2], 1, 1)
                values = torch.randn(shape, generator=generator, device=images.device)
            else:
                values = beside(images, np.array(self.value, float)).view(-1, 1, 1)
            images = torch.where(inside, values.to(images.dtype), images)
        return images
