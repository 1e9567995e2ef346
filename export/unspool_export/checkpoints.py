"""Writing trained networks as a checkpoint, and reading them back from one."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from unspool.codec.format.bitstream import STEP_OCTAVE
from unspool.codec.learned.checkpoint import VERSION, Checkpoint, graph_weights
from unspool.codec.learned.entropy.model import FIXED_POINT_BITS
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool_export import tables
from unspool_export.graphs import export_graphs
from unspool_export.layers import ACTIVATION_UNIT, IntegerConv, quantize_weights
from unspool_export.networks import LATENT_CHANNELS, Networks

ARCHITECTURE = "unspool-1"
QUALITY_STEPS = [130, 10, -110, -250, -400, -560]
CANVAS_ROWS = 1024
ONE = 2**FIXED_POINT_BITS


def write_checkpoint(
    folder: Path,
    graphs: dict[str, onnx.ModelProto],
    entropy: dict[str, np.ndarray],
    frequencies: Sequence[np.ndarray],
    rounding: np.ndarray,
    settings: dict[str, Any],
) -> Checkpoint:
    archive, thresholds = io.BytesIO(), io.BytesIO()
    sizes = np.array([len(table) for table in frequencies], np.int32)
    np.savez_compressed(archive, frequencies=np.concatenate(frequencies), table_sizes=sizes, **entropy)
    np.save(thresholds, rounding)
    files = {f"{name}.onnx": graph.SerializeToString() for name, graph in graphs.items()}
    files |= {"entropy.npz": archive.getvalue(), "rounding.npy": thresholds.getvalue()}
    files["codec.json"] = (json.dumps({"version": VERSION, **settings}, indent=1) + "\n").encode()
    folder.mkdir(parents=True, exist_ok=True)
    # The settings go first and come back last, so that a mixture of old and new files never loads.
    (folder / "codec.json").unlink(missing_ok=True)
    for name, contents in files.items():
        with atomic_output(folder / name) as temporary:
            temporary.write_bytes(contents)
    return Checkpoint(folder)


def fixed_point(*rows: Tensor) -> np.ndarray:
    return (torch.stack([row.detach().flatten().double() for row in rows]) * ONE).round().long().numpy()


def integer_layer(
    number: int, weight: Tensor, bias: Tensor, slope: Tensor, input_unit: float, output: tuple[Tensor, Tensor]
) -> dict[str, np.ndarray]:
    """A layer's arrays. `output` is the gain and offset from the float layer's result to the integer one's."""
    levels, unit = quantize_weights(weight)
    gain, offset = output
    affine = (unit.flatten() * input_unit * gain, bias.flatten() * gain + offset, slope.flatten() * gain / STEP_OCTAVE)
    return {
        f"weight{number}": levels.detach().round().permute(0, 2, 3, 1).to(torch.int8).contiguous().numpy(),
        f"affine{number}": fixed_point(*affine),
    }


# The decoder floors, so offsets include the half that makes it round.
_TO_ACTIVATION = (1 / ACTIVATION_UNIT, 0.5)
_TO_TABLE = (1 / tables.LOG_SCALE_SPACING, 0.5 - tables.LOWEST_LOG_SCALE / tables.LOG_SCALE_SPACING)


def _scale_layers(networks: Networks) -> list[tuple[IntegerConv, float, tuple[Tensor, Tensor]]]:
    """Each layer, the unit of its input, and the gain and offset of its output."""
    hidden = tuple(torch.tensor(_TO_ACTIVATION))
    head = tuple(torch.tensor([_TO_TABLE, (1.0, 0.0)]).repeat_interleave(LATENT_CHANNELS, 0).T)
    first, *others = networks.scales.hidden
    rest = [(layer, ACTIVATION_UNIT, hidden) for layer in others]
    return [(first, 1.0, hidden), *rest, (networks.scales.head, ACTIVATION_UNIT, head)]  # type: ignore[list-item]


def export(networks: Networks, histograms: Tensor, folder: Path) -> Checkpoint:
    networks = networks.cpu()
    gain, offset = _TO_TABLE
    entropy = {
        "latent_tables": np.arange(tables.TABLES, dtype=np.int16),
        "hyper_tables": np.arange(tables.TABLES, 2 * tables.TABLES, dtype=np.int16),
        "hyper_affine": fixed_point(networks.hyper_base * gain + offset, networks.hyper_slope * gain / STEP_OCTAVE),
        "channel_steps": torch.stack([networks.step_base, networks.step_slope]).detach().flatten(1).numpy(),
    }
    for number, (layer, input_unit, output) in enumerate(_scale_layers(networks)):
        entropy |= integer_layer(number, layer.weight, layer.bias, layer.slope, input_unit, output)
    settings = {
        "architecture": ARCHITECTURE,
        "halo": networks.synthesis.halo,
        "analysis_halo": networks.analysis.halo,
        "canvas_rows": CANVAS_ROWS,
        "quality_steps": QUALITY_STEPS,
    }
    graphs = export_graphs(networks.analysis, networks.hyper_analysis, networks.synthesis, LATENT_CHANNELS)
    return write_checkpoint(folder, graphs, entropy, *tables.fit(histograms.numpy()), settings)


@torch.no_grad()
def restore(checkpoint: Checkpoint) -> Networks:
    """The networks that `export` wrote, to within FP16 and 8-bit rounding."""
    if checkpoint.architecture != ARCHITECTURE:
        raise InputError(
            f"{checkpoint.folder} is a {checkpoint.architecture} model, which Unspool runs but does not train. "
            "Train it with its own tools and convert it again."
        )
    networks = Networks()
    for name in ("analysis", "hyper_analysis", "synthesis"):
        weights = graph_weights(onnx.load(checkpoint.folder / f"{name}.onnx", load_external_data=False))
        state = {key.removeprefix("network."): torch.tensor(values) for key, values in weights.items()}
        networks.get_submodule(name).load_state_dict(state)

    def assign(parameter: Tensor, values: Tensor) -> None:
        parameter.copy_(values.view(parameter.shape))

    entropy = checkpoint.entropy
    for (layer, input_unit, (gain, offset)), stored in zip(_scale_layers(networks), entropy.layers, strict=True):
        multiplier, bias, slope = torch.tensor(stored.affine / ONE)
        unit = (multiplier / input_unit / gain).view(-1, 1, 1, 1)
        layer.weight.copy_(torch.tensor(stored.weight).permute(0, 3, 1, 2) * unit)
        assign(layer.bias, (bias - offset) / gain)
        assign(layer.slope, slope / gain * STEP_OCTAVE)
    bias, slope = torch.tensor(entropy.hyper_affine / ONE)
    assign(networks.hyper_base, (bias - _TO_TABLE[1]) / _TO_TABLE[0])
    assign(networks.hyper_slope, slope / _TO_TABLE[0] * STEP_OCTAVE)
    assign(networks.step_base, torch.tensor(entropy.channel_steps[0]))
    assign(networks.step_slope, torch.tensor(entropy.channel_steps[1]))
    return networks
