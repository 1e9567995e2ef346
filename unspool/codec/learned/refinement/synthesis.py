"""The synthesis graph in float32, with the gradient of its pixels with respect to its latents."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import onnx

from unspool.codec.learned.refinement.layers import Convolution, Grid, Pullback
from unspool.common.devices import Array

HARMLESS_BOUND = 6e4  # A Clip this wide is only there to remove infinities.
PLAIN_CONVOLUTION = {"auto_pad": b"NOTSET", "dilations": [1, 1], "group": 1, "strides": [1, 1]}


class UnknownGraphError(Exception):
    """The graph does something that has no gradient here."""


class _Step(NamedTuple):
    run: Callable[..., tuple[Array, Pullback]]  # grid, *inputs -> result, and a pullback that gives a tuple
    inputs: list[str]
    output: str


class SynthesisWithGradient:
    """Runs on one rectangle of latents, where the graph's `inside` is 1 everywhere and so drops out."""

    def __init__(self, xp: ModuleType, path: Path) -> None:
        self._xp, graph = xp, onnx.load(path, load_external_data=False).graph
        constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        ones, sources = {"inside"}, {"latents": "latents"}
        self._steps: list[_Step] = []
        for node in graph.node:
            kind, output = node.op_type, node.output[0]
            if kind in ("Transpose", "Concat", "DepthToSpace") and ones.issuperset(node.input):
                ones.add(output)
                continue
            inputs = [sources[name] for name in node.input if name in sources]
            fixed = [constants[name].astype(np.float32) for name in node.input if name in constants]
            masks = sum(name in ones for name in node.input) if kind == "Mul" else 0
            if not inputs or len(inputs) + len(fixed) + masks != len(node.input):
                raise UnknownGraphError(kind)
            settings = {setting.name: onnx.helper.get_attribute_value(setting) for setting in node.attribute}
            is_outermost = node.input[0] == "latents" or output == graph.output[0].name
            is_harmless = kind == "Clip" and all(abs(bound) >= HARMLESS_BOUND for bound in fixed)
            if masks or is_harmless or (kind == "Transpose" and is_outermost):
                sources[output] = inputs[0]
            else:
                sources[output] = output
                self._steps.append(_Step(self._operator(kind, settings, fixed), inputs, output))
        self._output = sources[graph.output[0].name]

    def _operator(self, kind: str, settings: dict[str, Any], fixed: list[np.ndarray]) -> Callable[..., Any]:
        xp = self._xp
        match kind, fixed:
            case "Conv", [weight, *bias] if _is_plain(settings, weight):
                layer = Convolution(xp, weight.transpose(0, 2, 3, 1))
                return functools.partial(_convolve, layer, xp.asarray(bias[0]) if bias else None)
            case "Mul", [factor] if factor.shape[-2:] in ((), (1, 1)):
                return functools.partial(_scale, xp.asarray(factor.ravel()))
            case "Div", [divisor] if not divisor.ndim:
                return functools.partial(_scale, 1 / float(divisor))
            case "Mul", []:
                return _multiply
            case "Add", []:
                return _add
            case "Sigmoid", []:
                return functools.partial(_sigmoid, xp)
            case "Concat", [] if settings == {"axis": 1}:
                return functools.partial(_concatenate, xp)
            case "DepthToSpace", [] if settings["blocksize"] == 2 and settings.get("mode", b"DCR") == b"DCR":
                return _unfold
        raise UnknownGraphError(kind)

    def __call__(self, latents: Array, grid: Grid) -> tuple[Array, Pullback]:
        """From a row for each position of `grid` to one for each of `grid.finer()`."""
        values, grids, pullbacks = {"latents": latents}, {"latents": grid}, []
        for run, inputs, output in self._steps:
            source = grids[inputs[0]]
            values[output], pullback = run(source, *(values[name] for name in inputs))
            grids[output] = source.finer() if run is _unfold else source
            pullbacks.append(pullback)

        def backward(gradient: Array) -> Array:
            gradients = {self._output: gradient}
            for step, pullback in zip(self._steps[::-1], pullbacks[::-1], strict=True):
                for name, part in zip(step.inputs, pullback(gradients.pop(step.output)), strict=True):
                    gradients[name] = gradients[name] + part if name in gradients else part
            return gradients["latents"]

        return values[self._output], backward


def _is_plain(settings: dict[str, Any], weight: np.ndarray) -> bool:
    keeps_size = weight.shape[2:] in ((1, 1), (3, 3)) and settings.get("pads", [0] * 4) == [weight.shape[2] // 2] * 4
    return keeps_size and all(settings.get(name, usual) == usual for name, usual in PLAIN_CONVOLUTION.items())


def _convolve(layer: Convolution, bias: Array | None, grid: Grid, features: Array) -> tuple[Array, Pullback]:
    result = layer.forward(features, grid)
    if bias is not None:
        result += bias
    return result, lambda gradient: (layer.backward(gradient, grid),)


def _scale(factor: Array | float, _: Grid, features: Array) -> tuple[Array, Pullback]:
    return features * factor, lambda gradient: (gradient * factor,)


def _multiply(_: Grid, left: Array, right: Array) -> tuple[Array, Pullback]:
    return left * right, lambda gradient: (gradient * right, gradient * left)


def _add(_: Grid, left: Array, right: Array) -> tuple[Array, Pullback]:
    return left + right, lambda gradient: (gradient, gradient)


def _sigmoid(xp: ModuleType, _: Grid, features: Array) -> tuple[Array, Pullback]:
    result = 1 / (1 + xp.exp(-features.clip(-30, 30)))
    return result, lambda gradient: (gradient * result * (1 - result),)


def _concatenate(xp: ModuleType, _: Grid, *parts: Array) -> tuple[Array, Pullback]:
    starts = np.cumsum([part.shape[1] for part in parts[:-1]]).tolist()
    return xp.concatenate(parts, 1), lambda gradient: xp.split(gradient, starts, 1)


def _unfold(_: Grid, features: Array) -> tuple[Array, Pullback]:
    places = len(features)
    return features.reshape(4 * places, -1), lambda gradient: (gradient.reshape(places, -1),)
