"""The synthesis graph cut in two where it doubles its resolution. None of this needs a GPU.

That step only moves each latent's channels to four finer places, but TensorRT-RTX spends a sixth of the graph's time
on it. So the halves become an engine each, and a copy kernel does the step between them.
"""

import copy
from typing import NamedTuple

import onnx
from onnx import helper


class Halves(NamedTuple):
    coarse: bytes  # latents, inside -> folded
    fine: bytes  # features, inside -> blocks
    channels: int  # of `features`; `folded` has four times as many


def halves_of(model: onnx.ModelProto) -> Halves | None:
    """None for a graph that does not unfold exactly one convolution's result, with only the mask going round it."""
    model = copy.deepcopy(model)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    kernels = {node.output[0]: weights.get(node.input[1]) for node in graph.node if node.op_type == "Conv"}
    found = [node for node in graph.node if node.op_type == "DepthToSpace" and kernels.get(node.input[0])]
    if len(found) != 1:
        return None
    [step] = found
    settings = {setting.name: helper.get_attribute_value(setting) for setting in step.attribute}
    if settings["blocksize"] != 2 or settings.get("mode", b"DCR") != b"DCR":
        return None
    source, channels = step.input[0], kernels[step.input[0]].dims[0] // 4  # type: ignore[union-attr]
    step.CopyFrom(helper.make_node("Transpose", ["features"], list(step.output), perm=[0, 3, 1, 2]))
    graph.node.append(helper.make_node("Transpose", [source], ["folded"], perm=[0, 2, 3, 1]))
    half = onnx.TensorProto.FLOAT16
    graph.input.append(helper.make_tensor_value_info("features", half, [1, "fine_rows", "fine_columns", channels]))
    graph.output.append(helper.make_tensor_value_info("folded", half, [1, "rows", "columns", 4 * channels]))
    extractor = onnx.utils.Extractor(model)
    coarse = extractor.extract_model(["latents", "inside"], ["folded"])
    fine = extractor.extract_model(["features", "inside"], ["blocks"])
    if channels % 8 or any("latents" in node.input for node in fine.graph.node):
        return None
    return Halves(coarse.SerializeToString(), fine.SerializeToString(), channels)
