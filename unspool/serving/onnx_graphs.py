"""What an ONNX graph takes and gives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx

Tensors: TypeAlias = Mapping[str, tuple[Any, Sequence[int]]]  # name: (dtype, shape with -1 for a dynamic axis)


def graph_tensors(model: onnx.ModelProto) -> tuple[Tensors, Tensors]:
    """Its inputs and its outputs. Old exporters list the weights among the inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return described(each for each in model.graph.input if each.name not in weights), described(model.graph.output)


def described(values: Iterable[onnx.ValueInfoProto]) -> Tensors:
    return {
        value.name: (
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
            [axis.dim_value if axis.dim_value > 0 else -1 for axis in value.type.tensor_type.shape.dim],
        )
        for value in values
    }
