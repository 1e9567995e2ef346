"""What every operation has: random choices made on the host, and a way to carry them out on a whole batch.

The choices depend only on a sample's position in the epoch. That makes resuming exact, lets masks and boxes follow
their image, and gives the crop in time to decode nothing else. DALI's torchvision layer and its automatic
augmentations draw inside the pipeline, so they are not used. DALI carries out what it has operators for, on images of
mixed sizes. PyTorch does the rest, on the images of one size at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from nvidia.dali.data_node import DataNode

from unspool.images.colours import LUMA_WEIGHTS

Draw: TypeAlias = Callable[[int], np.ndarray]  # k -> N,k numbers in [0, 1)
Parameters: TypeAlias = dict[str, np.ndarray]  # each has a row for each sample
Feed: TypeAlias = Callable[[str], DataNode]
Interval: TypeAlias = tuple[float, float]
LUMA = list(LUMA_WEIGHTS)


class Operation:
    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        """From each image's height and width, give this operation's parameters and the sizes after it."""
        return {}, sizes

    def idle(self, sizes: np.ndarray) -> Parameters:
        """The parameters to replace for images that must be left as they are."""
        return {}


class DaliOperation(Operation, ABC):
    @abstractmethod
    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        """The images are H,W,C."""


class TensorOperation(Operation, ABC):
    """It is given only the images whose parameter "active" is true or absent."""

    def idle(self, sizes: np.ndarray) -> Parameters:
        return {"active": np.zeros(len(sizes), bool)}

    @abstractmethod
    def apply(self, images: torch.Tensor, chosen: Parameters) -> torch.Tensor:
        """The images are N,C,H,W, and may be overwritten."""


def between(interval: Interval | np.ndarray, fractions: np.ndarray) -> np.ndarray:
    return interval[0] + (interval[1] - interval[0]) * fractions


def rows_of(chosen: Parameters, rows: np.ndarray | int) -> Parameters:
    return {name: values[rows] for name, values in chosen.items()}


def beside(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """On the images' device, and float32 if they are floats."""
    return torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None, device=images.device)
