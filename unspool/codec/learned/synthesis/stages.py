"""The synthesis graph cut in three, where it zeroes the gutters. None of this needs a GPU.

Those two steps, and doubling the resolution, do no arithmetic, but TensorRT-RTX spends a quarter of the graph's time on
them. So the stages become an engine each, and small kernels do the steps between them.
"""

import copy
from typing import Any, NamedTuple

import onnx
from onnx import helper

from unspool.codec.learned.refinement.synthesis import HARMLESS_BOUND


class Stages(NamedTuple):
    """Graphs from `given` to `made`, both NHWC."""

    coarse: bytes  # from the latents to features that are still folded
    fine: bytes  # from features to features
    head: bytes  # from features to blocks
    channels: int  # of the features


def stages_of(model: onnx.ModelProto) -> Stages | None:
    """None for a graph of any other shape."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    makers = {node.output[0]: node for node in graph.node}
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def inputs_of(name: str, kind: str, **settings: Any) -> list[str]:
        """Those of the node that makes a tensor, or none unless it is of this kind."""
        node = makers.get(name, onnx.NodeProto())
        found = {"mode": b"DCR"} | {setting.name: helper.get_attribute_value(setting) for setting in node.attribute}
        return list(node.input) if node.op_type == kind and settings.items() <= found.items() else []

    def folded(name: str) -> str:
        return "".join(inputs_of(name, "DepthToSpace", blocksize=2, mode=b"DCR"))

    def unmasked(name: str) -> str:
        """The tensor that `layers.masked` made this one from, with the doubled `inside`."""
        clamped, mask = inputs_of(name, "Mul") or ("", "")
        source, *bounds = inputs_of(clamped, "Clip") or [""]
        copies = [inputs_of(part, "Transpose", perm=[0, 3, 1, 2]) for part in inputs_of(folded(mask), "Concat", axis=1)]
        is_harmless = all(
            bound in constants and abs(onnx.numpy_helper.to_array(constants[bound])) >= HARMLESS_BOUND
            for bound in bounds
        )
        return source if is_harmless and copies == [["inside"]] * 4 else ""

    cuts = [name for name in makers if unmasked(name)]
    if len(cuts) != 2:
        return None
    coarse_end, fine_end = folded(unmasked(cuts[0])), unmasked(cuts[1])
    widths = {
        tensor.name: tensor.type.tensor_type.shape.dim[1].dim_value
        for tensor in graph.value_info
        if len(tensor.type.tensor_type.shape.dim) == 4
    }
    starts = [
        node.output[0]
        for node in graph.node
        if inputs_of(node.output[0], "Transpose", perm=[0, 3, 1, 2]) == ["latents"]
    ]
    ends = inputs_of("blocks", "Transpose", perm=[0, 2, 3, 1])
    channels = widths.get(coarse_end, 0) // 4
    if len(starts) != 1 or not ends or not channels or channels % 8 or widths.get(fine_end) != channels:
        return None
    latents, blocks = (tensor.type.tensor_type.shape.dim[3].dim_value for tensor in (graph.input[0], graph.output[0]))
    parts = [
        _part(model, starts[0], coarse_end, latents, 4 * channels),
        _part(model, cuts[0], fine_end, channels, channels),
        _part(model, cuts[1], ends[0], channels, blocks),
    ]
    return Stages(parts[0], parts[1], parts[2], channels) if all(parts) else None


def _part(model: onnx.ModelProto, start: str, end: str, inputs: int, outputs: int) -> bytes:
    """The graph between two NCHW tensors, or nothing if anything else flows into it."""
    model = copy.deepcopy(model)
    graph = model.graph
    maker = next(node for node in graph.node if start in node.output)
    maker.CopyFrom(helper.make_node("Transpose", ["given"], [start], perm=[0, 3, 1, 2]))
    graph.node.append(helper.make_node("Transpose", [end], ["made"], perm=[0, 2, 3, 1]))
    for tensors, name, width in ((graph.input, "given", inputs), (graph.output, "made", outputs)):
        tensors.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, [1, "rows", "columns", width]))
    part = onnx.utils.Extractor(model).extract_model(["given"], ["made"])
    return b"" if any({"latents", "inside"} & set(node.input) for node in part.graph.node) else part.SerializeToString()
