"""Reading a user's ONNX graph: what its axes are, how files should be prepared for it, and what it gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from unspool.common.errors import InputError
from unspool.serving.handlers.network_input import NetworkInput
from unspool.serving.onnx_graphs import Tensors, graph_tensors

LAYOUTS = {4: ("CHW", "HWC"), 5: ("CTHW", "TCHW", "THWC")}  # by the input's rank
INPUT_TYPES = (np.float32, np.float16, np.uint8)
# The sizes of their results depend on the values, so no trial run can show them.
VARYING_OPERATORS = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user asked for."""

    size: Sequence[int] | None = None
    crop: Sequence[int] | None = None
    bands: str | tuple[int, ...] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    white_level: float | None = None
    tile: Sequence[int] | None = None
    overlap: int | None = None
    frames: int | None = None
    layout: str | None = None
    max_batch: int | None = None


class Network:
    """The graph, with every axis but the batch fixed to what it will be given."""

    def __init__(self, path: Path, choices: Choices) -> None:
        self.path, self.graph = path, load_graph(path)
        inputs, _ = graph_tensors(self.graph)
        if len(inputs) != 1:
            raise InputError(f"{path} has the inputs {list(inputs)}. Export it with one: the images or the clips.")
        ((name, (dtype, shape)),) = inputs.items()
        if len(shape) not in LAYOUTS or dtype not in INPUT_TYPES:
            raise InputError(
                f"{path} takes {dtype} of shape {shape}. Export it to take float32, float16 or uint8, "
                "with 4 axes for a batch of images or 5 for a batch of clips."
            )
        if shape[0] > 1:
            raise InputError(f"{path} takes batches of exactly {shape[0]}. Export it with a dynamic batch axis, or 1.")
        self.is_batched = shape[0] == -1
        self.input = chosen_input(name, dtype, shape[1:], choices)
        self.outputs = self.fix_shapes()

    def fix_shapes(self) -> Tensors:
        """Returns each output's type, and its shape after the batch."""
        batch = 2 if self.is_batched else 1
        graph = self.graph.graph
        (source,) = [value for value in graph.input if value.name == self.input.name]
        declared = graph_tensors(self.graph)[1]
        set_shape(source, (batch, *self.input.shape))
        del graph.value_info[:]
        for value in graph.output:
            value.type.tensor_type.ClearField("shape")
        shapes = self.output_shapes(batch)
        for name, shape in shapes.items():
            if list(shape[:1]) != [batch]:
                raise InputError(
                    f"{self.path} gives {name} the shape {shape} for a batch of {batch}. "
                    "Export it so that the first axis of every output is the batch."
                )
        first = "batch" if self.is_batched else 1
        set_shape(source, (first, *self.input.shape))
        for value in graph.output:
            set_shape(value, (first, *shapes[value.name][1:]))
        return {name: (declared[name][0], shape[1:]) for name, shape in shapes.items()}

    def output_shapes(self, batch: int) -> dict[str, list[int]]:
        inferred = graph_tensors(onnx.shape_inference.infer_shapes(self.graph, data_prop=True))[1]
        shapes = {name: list(shape) for name, (_, shape) in inferred.items()}
        if all(shape and -1 not in shape for shape in shapes.values()):
            return shapes
        found = self.trial_shapes(batch)
        if VARYING_OPERATORS.isdisjoint(node.op_type for node in self.graph.graph.node):
            return found
        return {name: [*shape[:1], *(shapes[name][1:] or [-1] * (len(shape) - 1))] for name, shape in found.items()}

    def trial_shapes(self, batch: int) -> dict[str, list[int]]:
        import onnxruntime

        shape, options = (batch, *self.input.shape), onnxruntime.SessionOptions()
        options.log_severity_level = 4  # The exception says the same.
        try:
            session = onnxruntime.InferenceSession(self.graph.SerializeToString(), options, ["CPUExecutionProvider"])
            results = session.run(None, {self.input.name: np.zeros(shape, self.input.dtype)})
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise InputError(f"{self.path} does not run on an input of shape {shape}: {error}") from error
        return {output.name: list(result.shape) for output, result in zip(session.get_outputs(), results, strict=True)}


def load_graph(path: Path) -> onnx.ModelProto:
    try:
        graph = onnx.load(path, format="protobuf")  # with any weights that lie in files beside it
        if not graph.graph.output:
            raise ValueError("it has no outputs")
        graph_tensors(graph)
        graph.SerializeToString()  # which stops at 2 GB
    except Exception as error:  # Protobuf and ONNX each have their own errors.
        raise InputError(f"{path} cannot be read as an ONNX graph of under 2 GB: {error}") from error
    return graph


def set_shape(value: onnx.ValueInfoProto, shape: Sequence[int | str]) -> None:
    axes = [None if size == -1 else size for size in shape]
    value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, axes))


def chosen_axes(shape: Sequence[int], layout: str | None) -> str:
    possible = LAYOUTS[len(shape) + 1]
    if layout:
        if layout[1:] not in possible:
            raise InputError(f"--layout is {layout}, but the graph takes {len(shape) + 1} axes.")
        return layout[1:]
    fitting = [axes for axes in possible if shape[axes.index("C")] in ((1, 3) if len(shape) == 3 else (3,))]
    if len(fitting) == 1:
        return fitting[0]
    if len(shape) == 3 and not (0 < shape[2] <= 16 and (shape[0] > 16 or shape[0] == -1)):
        return "CHW"
    names = " or ".join(f"N{axes}" for axes in possible)
    raise InputError(f"The graph takes samples of shape {shape}, which could be {names}. Say which with --layout.")


def chosen_input(name: str, dtype: np.dtype, shape: Sequence[int], choices: Choices) -> NetworkInput:
    axes = chosen_axes(shape, choices.layout)
    lengths = dict(zip(axes, shape, strict=True))
    check_combination(choices, "T" in axes, dtype)
    size, crop, sides = chosen_sizes((lengths["H"], lengths["W"]), choices)
    lengths["H"], lengths["W"] = sides
    if "T" in axes:
        lengths["T"] = agreed("--frames", choices.frames, lengths["T"], "frames")
    listed = len(choices.bands) if choices.bands and not isinstance(choices.bands, str) else None
    asked = 3 if "T" in axes else listed or {"rgb": 3, "gray": 1}.get(str(choices.bands))
    if lengths["C"] == -1 and not asked:
        asked = next((len(values) for values in (choices.mean, choices.std) if values and len(values) > 1), 3)
    count = lengths["C"] = agreed("--bands", asked, lengths["C"], "bands")
    for flag, values in (("--mean", choices.mean), ("--std", choices.std)):
        if values and (len(values) not in (1, count) or not all(map(math.isfinite, values))):
            raise InputError(f"{flag} is {values}; give one finite number, or one for each of the {count} bands.")
    if choices.std and not all(choices.std):
        raise InputError(f"--std is {choices.std}; it divides, so no value may be 0.")
    bands = choices.bands or {1: "gray", 3: "rgb"}.get(count, "all")
    return NetworkInput(
        name=name,
        dtype=dtype,
        shape=tuple(lengths[axis] for axis in axes),
        axes=axes,
        size=size,
        crop=crop,
        bands=None if "T" in axes else bands,
        mean=tuple(choices.mean) if choices.mean else None,
        std=tuple(choices.std) if choices.std else None,
        white_level=choices.white_level,
    )


def check_combination(choices: Choices, takes_clips: bool, dtype: np.dtype) -> None:
    def refuse(reason: str, *options: str) -> None:
        for option in options:
            if getattr(choices, option) is not None:
                raise InputError(f"--{option.replace('_', '-')} does not apply, because {reason}. Leave it out.")

    if takes_clips:
        refuse("the graph takes clips", "tile", "bands", "white_level")
    else:
        refuse("the graph takes images, not clips", "frames")
    if choices.tile:
        refuse("--tile keeps the image's own size", "size", "crop")
    else:
        refuse("there is no --tile", "overlap")
    if dtype == np.uint8:
        refuse("the graph takes uint8", "mean", "std")


def agreed(flag: str, asked: int | None, fixed: int, what: str) -> int:
    if fixed == -1 and asked is None:
        raise InputError(f"The graph does not fix the number of {what}. Give {flag}.")
    if fixed != -1 and asked not in (None, fixed):
        raise InputError(f"{flag} gives {asked} {what}, but the graph takes {fixed}.")
    return asked or fixed


def chosen_sizes(
    fixed: tuple[int, int], choices: Choices
) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None, tuple[int, int]]:
    """The size to resize to, the crop, and the height and width that the network gets."""
    size = tuple(choices.size) if choices.size else None
    if final := choices.tile or choices.crop:
        flag, sides = "--tile" if choices.tile else "--crop", (final[0], final[-1])
    elif -1 not in fixed:
        flag, sides = "--size", fixed
    elif size:
        flag, sides = "--size", (size[0], size[-1])
    else:
        raise InputError("The graph does not fix its input's height and width. Give --size, --crop or --tile.")
    if any(length not in (-1, side) for length, side in zip(fixed, sides, strict=True)):
        raise InputError(f"{flag} gives {sides[0]}x{sides[1]}, but the graph takes {fixed} (height, width).")
    if choices.tile:
        return None, None, sides
    if size is None and choices.crop:
        return None, sides, sides
    size = size or sides
    if size[0] < sides[0] or size[-1] < sides[1]:
        raise InputError(f"--size is {list(size)}, smaller than the {sides[0]}x{sides[1]} that the network takes.")
    return size, None if size == sides else sides, sides
