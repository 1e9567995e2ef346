"""Convolutions and their gradients from plain array operations, which NumPy and CuPy share.

Features are [positions, channels], with the positions in any order. A 3x3 convolution looks up each position's nine
neighbours in a table and takes one matrix product. So all tiles go through a layer together, each with its own padding,
and the four positions that a position becomes in the next finer grid are its own row, reshaped.
"""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from unspool.common.blas import matmul
from unspool.common.devices import Array

Pullback: TypeAlias = Callable[..., Any]  # From the gradients of a function's results to those of its arguments.


class Grid:
    """`numbers` gives each position its row of the features. Nothing is seen across the edge of a `tile`."""

    def __init__(self, xp: ModuleType, numbers: np.ndarray, tile: int) -> None:
        self._xp, self.numbers, self._tile = xp, numbers, tile
        places = numbers.size
        around = sliding_window_view(np.pad(numbers, 1, constant_values=places), (3, 3)).copy()
        around[::tile, :, 0] = around[tile - 1 :: tile, :, 2] = places
        around[:, ::tile, :, 0] = around[:, tile - 1 :: tile, :, 2] = places
        table = np.empty((places, 9), np.int32)
        table[numbers.ravel()] = around.reshape(places, 9)
        self._neighbours = xp.asarray(table)
        self._padded: dict[int, Array] = {}
        self._finer: Grid | None = None

    def finer(self) -> "Grid":
        if self._finer is None:
            corners = np.tile([[0, 1], [2, 3]], self.numbers.shape)
            self._finer = Grid(self._xp, 4 * self.numbers.repeat(2, 0).repeat(2, 1) + corners, 2 * self._tile)
        return self._finer

    def neighbourhoods(self, features: Array) -> Array:
        places, channels = features.shape
        if channels not in self._padded:
            self._padded[channels] = self._xp.zeros((places + 1, channels), np.float32)
        padded = self._padded[channels]
        padded[:places] = features
        return padded.take(self._neighbours, 0).reshape(places, -1)


class Convolution:
    """`weight` is [outputs, size, size, inputs], and the size is 1 or 3. Only the latter needs a grid."""

    def __init__(self, xp: ModuleType, weight: np.ndarray) -> None:
        outputs, self._size, _, inputs = weight.shape
        self._product = matmul if xp is np else operator.matmul
        mirrored = weight[:, ::-1, ::-1].transpose(1, 2, 0, 3)
        self._forward, self._backward = (
            xp.asarray(np.ascontiguousarray(matrix, np.float32))
            for matrix in (weight.reshape(outputs, -1).T, mirrored.reshape(-1, inputs))
        )

    def forward(self, features: Array, grid: Grid | None = None) -> Array:
        return self._product(grid.neighbourhoods(features) if grid and self._size > 1 else features, self._forward)

    def backward(self, gradient: Array, grid: Grid | None = None) -> Array:
        return self._product(grid.neighbourhoods(gradient) if grid and self._size > 1 else gradient, self._backward)
