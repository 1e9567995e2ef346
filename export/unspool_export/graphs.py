"""Exporting PyTorch networks as the FP16 ONNX graphs of a checkpoint."""

import copy
import logging
import warnings
from typing import Any

import onnx
import torch
from torch import Tensor, nn

BLOCK_CHANNELS = 192


class _ChannelsLast(nn.Module):
    """Takes and returns NHWC tensors, which is how tensor cores and the codec's kernels want them."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(*(tensor.permute(0, 3, 1, 2) for tensor in inputs)).permute(0, 2, 3, 1)


def _export(network: nn.Module, inputs: dict[str, tuple[int, int]], output: str) -> onnx.ModelProto:
    """`inputs` gives each input's channels, and its size as a multiple of the graph's unit, or 0 for one value."""
    rows, columns = torch.export.Dim("rows", min=1), torch.export.Dim("columns", min=1)
    examples = [torch.zeros(1, 5 * size or 1, 7 * size or 1, channels).half() for channels, size in inputs.values()]
    axes = {0: None, 1: {1: rows, 2: columns}} | {size: {1: size * rows, 2: size * columns} for size in (2, 4)}
    shapes = [axes[size] for _, size in inputs.values()]
    for noisy in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _ChannelsLast(copy.deepcopy(network)).cpu().half().to(memory_format=torch.contiguous_format).eval(),
            tuple(examples),
            input_names=list(inputs),
            output_names=[output],
            dynamic_shapes=(tuple(shapes),),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter records source paths and stack traces, which do not belong in a shared file.
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        del part.metadata_props[:]
    del graph.value_info[:]
    onnx.checker.check_model(model)
    return model


def export_graphs(
    analysis: nn.Module, hyper_analysis: nn.Module, synthesis: nn.Module, latent_channels: int
) -> dict[str, onnx.ModelProto]:
    """The encoder's networks take (features, log_step, vision, inside), and the decoder's (latents, inside)."""
    setting = {"log_step": (1, 0), "vision": (1, 0)}
    return {
        "analysis": _export(analysis, {"features": (BLOCK_CHANNELS, 2), **setting, "inside": (1, 1)}, "latents"),
        "hyper_analysis": _export(
            hyper_analysis, {"features": (latent_channels, 4), **setting, "inside": (1, 4)}, "hyper"
        ),
        "synthesis": _export(synthesis, {"latents": (latent_channels, 1), "inside": (1, 1)}, "blocks"),
    }
