"""Writing trained networks as a checkpoint, and reading them back from one."""

import io
import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from unspool.codec.format.bitstream import STEP_OCTAVE
from unspool.codec.learned.checkpoint import VERSION, Checkpoint
from unspool.codec.learned.entropy.model import FIXED_POINT_BITS, GAINS, SIGNED_CHANNELS, Layer
from unspool.codec.learned.identity import graph_weights
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool_export import tables
from unspool_export.graphs import export_graphs
from unspool_export.layers import ACTIVATION_UNIT, IntegerConv, quantize_weights
from unspool_export.networks import LATENT_CHANNELS, Networks, activity_levels
from unspool_export.starting import from_weights, is_heavy, is_in_version_one

ARCHITECTURE = "unspool-2"
TRAINABLE = ("unspool-1", ARCHITECTURE)
QUALITY_STEPS = {"psnr": [148, 24, -97, -242, -397, -560], "vision": [130, 10, -110, -250, -400, -560]}
# Training rounds to the nearest symbol, and the encoder leans towards zero. Analysing for a finer step makes up for it.
ANALYSIS_LEADS = {"psnr": 110, "vision": 0}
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


class Scaling(NamedTuple):
    """How a float layer relates to its integer one."""

    input_unit: float
    gain: Tensor  # from the float result to the integer one,
    offset: Tensor  # and what is then added
    signed_inputs: slice = slice(0)  # These are stored plus 128.


def integer_layer(
    weight: Tensor, bias: Tensor, slope: Tensor, vision_bias: Tensor, scaling: Scaling
) -> tuple[np.ndarray, np.ndarray]:
    """A layer's `weight` and `affine` arrays."""
    levels, unit = quantize_weights(weight)
    levels, gain = levels.detach().round(), scaling.gain
    multiplier = unit.flatten() * scaling.input_unit * gain
    rows = (bias.flatten() * gain + scaling.offset, slope.flatten() * gain / STEP_OCTAVE, vision_bias.flatten() * gain)
    stored, affine = levels.permute(0, 2, 3, 1).to(torch.int8).contiguous().numpy(), fixed_point(multiplier, *rows)
    affine[1] -= _lift(stored, affine, scaling)
    return stored, affine


def _lift(weight: np.ndarray, affine: np.ndarray, scaling: Scaling) -> np.ndarray:
    """What the 128 on the signed inputs adds to each output."""
    return 128 * weight[..., scaling.signed_inputs].sum((1, 2, 3), np.int64) * affine[0]


@torch.no_grad()
def _read_layer(layer: IntegerConv, stored: Layer, scaling: Scaling) -> None:
    affine = stored.affine.copy()
    affine[1] += _lift(stored.weight, affine, scaling)
    multiplier, bias, slope, vision_bias = torch.tensor(affine / ONE)
    unit = (multiplier / scaling.input_unit / scaling.gain).view(-1, 1, 1, 1)
    layer.weight.copy_(torch.tensor(stored.weight).permute(0, 3, 1, 2) * unit)
    layer.bias[:, 0, 0] = (bias - scaling.offset) / scaling.gain
    layer.slope[:, 0, 0] = slope / scaling.gain * STEP_OCTAVE
    layer.vision_bias[:, 0, 0] = vision_bias / scaling.gain


# The decoder floors, so offsets include the half that makes it round.
_TO_ACTIVATION = (1 / ACTIVATION_UNIT, 0.5)
_TO_TABLE = (1 / tables.LOG_SCALE_SPACING, 0.5 - tables.LOWEST_LOG_SCALE / tables.LOG_SCALE_SPACING)
_TO_FLOAT = (1.0, 0.0)


def _integer_layers(networks: Networks) -> list[tuple[Any, Scaling]]:
    """The scale network's hidden layers, head and gains, and the context network's two layers."""

    def scaling(input_unit: float, *outputs: tuple[float, float], signed: slice = slice(0)) -> Scaling:
        gain, offset = torch.tensor(outputs).T
        return Scaling(input_unit, gain, offset, signed)

    scales, context, chosen = networks.scales, networks.context, [_TO_TABLE] * LATENT_CHANNELS
    end = context.hidden.weight.shape[1]
    signed = slice(end - 4 * SIGNED_CHANNELS, end)
    return [
        (scales.hidden[0], scaling(1.0, _TO_ACTIVATION)),
        *((layer, scaling(ACTIVATION_UNIT, _TO_ACTIVATION)) for layer in list(scales.hidden)[1:]),
        (scales.head, scaling(ACTIVATION_UNIT, *chosen, *[_TO_FLOAT] * (len(scales.head.weight) - LATENT_CHANNELS))),
        (scales.gains, scaling(ACTIVATION_UNIT, _TO_FLOAT)),
        (context.hidden, scaling(ACTIVATION_UNIT, _TO_ACTIVATION, signed=signed)),
        (context.head, scaling(ACTIVATION_UNIT, *chosen, *[_TO_FLOAT] * SIGNED_CHANNELS, signed=signed)),
    ]


def export(networks: Networks, histograms: Tensor, tunes: Sequence[str], folder: Path) -> Checkpoint:
    networks = networks.cpu()
    gain, offset = _TO_TABLE
    hyper = (
        networks.hyper_base * gain + offset,
        networks.hyper_slope * gain / STEP_OCTAVE,
        networks.vision_hyper * gain,
    )
    steps = torch.stack([networks.step_base, networks.step_slope, networks.vision_step])
    entropy = {
        "latent_tables": np.arange(tables.TABLES, dtype=np.int16),
        "hyper_tables": np.arange(tables.TABLES, 2 * tables.TABLES, dtype=np.int16),
        "hyper_affine": fixed_point(*hyper),
        "channel_steps": steps.detach().flatten(1).numpy(),
        "vision_marks": networks.vision_marks.detach().flatten().numpy(),
        "activity": activity_levels(torch.arange(256.0)).round().byte().numpy(),
    }
    *hidden, head, gains, context_hidden, context_head = (
        integer_layer(layer.weight, layer.bias, layer.slope, layer.vision_bias, scaling)
        for layer, scaling in _integer_layers(networks)
    )
    spare = GAINS - len(gains[0])
    last = (
        np.concatenate([head[0], gains[0], np.zeros_like(head[0][:spare])]),
        np.hstack([head[1], gains[1], np.zeros_like(head[1][:, :spare])]),
    )
    for prefix, layers in (("", [*hidden, last]), ("context_", [context_hidden, context_head])):
        for number, (weight, affine) in enumerate(layers):
            entropy |= {f"{prefix}weight{number}": weight, f"{prefix}affine{number}": affine}
    frequencies, rounding = tables.fit(histograms.numpy())
    settings = {
        "architecture": ARCHITECTURE,
        "halo": networks.synthesis.halo,
        "analysis_halo": networks.analysis.halo,
        "canvas_rows": CANVAS_ROWS,
        "quality_steps": {tune: QUALITY_STEPS[tune] for tune in tunes},
        "analysis_leads": {tune: ANALYSIS_LEADS[tune] for tune in tunes},
        "skipped_tables": tables.skippable(frequencies),
    }
    graphs = export_graphs(networks.analysis, networks.hyper_analysis, networks.synthesis, LATENT_CHANNELS)
    return write_checkpoint(folder, graphs, entropy, frequencies, rounding, settings)


@torch.no_grad()
def restore(checkpoint: Checkpoint) -> Networks:
    """The networks that `export` wrote, in this version or the first, to within FP16 and 8-bit rounding."""
    if checkpoint.architecture not in TRAINABLE:
        raise InputError(
            f"{checkpoint.folder} is a {checkpoint.architecture} model, which Unspool runs but does not train. "
            "Train it with its own tools and convert it again."
        )
    weights: dict[str, Tensor] = {}
    for name in ("analysis", "hyper_analysis", "synthesis"):
        found = graph_weights(onnx.load(checkpoint.folder / f"{name}.onnx", load_external_data=False))
        weights |= {key.replace("network.", f"{name}.", 1): torch.tensor(values) for key, values in found.items()}
    entropy = checkpoint.entropy
    *hidden, last = entropy.layers
    networks = Networks(heavy=is_heavy(weights))
    ends = np.cumsum([0, len(networks.scales.head.weight), len(networks.scales.gains.weight)])
    head, gains = (Layer(last.weight[start:end], last.affine[:, start:end], 1) for start, end in pairwise(ends))
    stored = [*hidden, head, *((gains, *entropy.context[:2]) if entropy.context else ())]
    for (layer, scaling), arrays in zip(_integer_layers(networks), stored, strict=False):
        _read_layer(layer, arrays, scaling)
    gain, offset = _TO_TABLE
    bias, slope, vision = torch.tensor(entropy.hyper_affine / ONE)
    vectors = {
        "hyper_base": (bias - offset) / gain,
        "hyper_slope": slope / gain * STEP_OCTAVE,
        "vision_hyper": vision / gain,
    }
    vectors["vision_marks"] = torch.tensor(entropy.vision_marks)
    vectors |= zip(("step_base", "step_slope", "vision_step"), torch.tensor(entropy.channel_steps), strict=True)
    weights = networks.state_dict() | weights | {name: values.view(-1, 1, 1) for name, values in vectors.items()}
    return from_weights(
        {name: values for name, values in weights.items() if entropy.context or is_in_version_one(name)}
    )
