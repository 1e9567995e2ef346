"""Converting a CompressAI checkpoint: its float entropy model becomes the format's integer one."""

import copy
import itertools
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unspool.codec.learned.analysis.planes import band_groups, unit_plane, value_ranges
from unspool.codec.learned.checkpoint import QUALITIES, Checkpoint
from unspool.codec.learned.entropy.model import CHANNEL_MULTIPLE, PROBABILITY_BITS
from unspool.common.errors import InputError
from unspool_export import bmshj2018
from unspool_export.bmshj2018 import HYPER_CONSTANT, State, pad_to, padded_channels
from unspool_export.checkpoints import Scaling, fixed_point, integer_layer, write_checkpoint
from unspool_export.folders import image_files, readable_image
from unspool_export.graphics import random_graphic, random_texture
from unspool_export.graphs import export_graphs
from unspool_export.layers import fold, quantize_weights, unfold
from unspool_export.runs import load_tensors
from unspool_export.tables import frequencies

SCALES = np.geomspace(0.11, 256, 64)  # CompressAI's own.
CHOICES_PER_SCALE = 128
LARGEST_SYMBOL = 1000
SAMPLES, SAMPLE_SIDE = 12, 256
CANVAS_ROWS = 192  # Its activations at half resolution are 16 times the size of the shipped codec's.

Arrays = dict[str, np.ndarray]


@torch.no_grad()
def convert(weights: Path, output: Path, images: Path | None = None) -> Checkpoint:
    state = bmshj2018.checked_state(load_tensors(weights), str(weights))
    analysis, synthesis = bmshj2018.Analysis(state), bmshj2018.Synthesis(state)
    blocks = _samples(images)
    inside = torch.ones(len(blocks), 1, SAMPLE_SIDE // 16, SAMPLE_SIDE // 16)
    latents = analysis(blocks, None, None, inside)
    _check_half_precision(analysis, synthesis, blocks[:2], inside[:2], weights)

    hyper_analysis: nn.Module
    if "h_s.4.weight" in state:
        architecture, hyper_analysis = "bmshj2018-hyperprior", bmshj2018.HyperAnalysis(state)
        entropy, tables = _hyperprior(state, hyper_analysis(latents, None, None, inside).round(), latents.shape[1])
    else:
        architecture, hyper_analysis = "bmshj2018-factorized", bmshj2018.NoHyperAnalysis()
        entropy, tables = _factorized(state, latents.shape[1])
    entropy["channel_steps"] = np.zeros((2, latents.shape[1]), np.float32)
    settings = {
        "architecture": architecture,
        "halo": synthesis.halo,
        "analysis_halo": analysis.halo,
        "canvas_rows": CANVAS_ROWS,
        "quality_steps": {"psnr": [0] * len(QUALITIES)},
    }
    graphs = export_graphs(analysis, hyper_analysis, synthesis, latents.shape[1])
    return write_checkpoint(output, graphs, entropy, tables, np.full((len(tables), 1), 0.5, np.float32), settings)


def _samples(folder: Path | None) -> Tensor:
    if folder is None:
        random = np.random.default_rng(0)
        makers = [random_texture] * (SAMPLES - 2) + [random_graphic] * 2
        planes = [make(random, SAMPLE_SIDE) / 255 - 0.5 for make in makers]
    else:
        readable = (np.atleast_3d(image) for image in map(readable_image, image_files(folder)) if image is not None)
        planes = [_middle(image) for image in itertools.islice(readable, 2 * SAMPLES)]
        if not planes:
            raise InputError(f"{folder} holds no readable image. Give a folder of PNG, JPEG or TIFF files.")
    return fold(torch.from_numpy(np.stack(planes)).float().permute(0, 3, 1, 2), 8)


def _middle(image: np.ndarray) -> np.ndarray:
    top, left = (max(0, side - SAMPLE_SIDE) // 2 for side in image.shape[:2])
    crop = image[top : top + SAMPLE_SIDE, left : left + SAMPLE_SIDE]
    plane = unit_plane(crop, band_groups(image.shape[2])[0], value_ranges(image))
    return np.pad(plane, [(0, SAMPLE_SIDE - side) for side in plane.shape[:2]] + [(0, 0)], "symmetric")


def _check_half_precision(
    analysis: nn.Module, synthesis: nn.Module, blocks: Tensor, inside: Tensor, path: Path
) -> None:
    blocks, inside = blocks[..., :8, :8].half(), inside[..., :4, :4].half()
    latents = copy.deepcopy(analysis).half()(blocks, None, None, inside)
    if not copy.deepcopy(synthesis).half()(latents.round(), inside).isfinite().all():
        raise InputError(f"{path} cannot be converted: its activations overflow FP16. Train it further.")


def _table(cumulative: np.ndarray) -> np.ndarray:
    """Frequencies, from a distribution function at the borders between the symbols from -n to n."""
    mass = np.diff(cumulative)
    distance = np.abs(np.arange(len(mass)) - len(mass) // 2)
    # The margin is cheap, and spares near misses the two bytes of an escape.
    reach = min(distance.max(), distance[mass > 2.0**-PROBABILITY_BITS / 4].max(initial=0) + 6)
    symbols = np.stack([np.arange(reach + 1), -np.arange(reach + 1)], 1).ravel()[1:]
    kept = mass[symbols + len(mass) // 2]
    return frequencies(np.append(kept, max(0, 1 - kept.sum())))


def _borders() -> Tensor:
    return torch.arange(-LARGEST_SYMBOL, LARGEST_SYMBOL + 2, dtype=torch.float64) - 0.5


def _bottleneck_tables(state: State, constants: list[int]) -> list[np.ndarray]:
    """One for each channel of the bottleneck, then one for each channel that is added to it and never varies."""
    learned = [_table(row) for row in bmshj2018.cumulative(state, _borders()).numpy()]
    return learned + [frequencies(np.eye(2 * value + 2)[max(0, 2 * value - 1)]) for value in constants]


def _choosing(numbers: Tensor) -> np.ndarray:
    return fixed_point(numbers + 0.5, torch.zeros(len(numbers)))


def _plain_layer(number: int, weight: Tensor, bias: Tensor, gain: Tensor | float, offset: Tensor | float) -> Arrays:
    scaling = Scaling(1.0, torch.as_tensor(gain), torch.as_tensor(offset))
    levels, affine = integer_layer(weight, bias, torch.zeros_like(bias), torch.zeros_like(bias), scaling)
    return {f"weight{number}": levels, f"affine{number}": affine}


def _factorized(state: State, channels: int) -> tuple[Arrays, list[np.ndarray]]:
    """The scale network has no weights. Its last biases give each channel its own table and its median."""
    medians = bmshj2018.medians(state)
    tables = _bottleneck_tables(state, [0])
    entropy = {
        "latent_tables": np.arange(len(tables), dtype=np.int16),
        "hyper_tables": np.array([len(medians)], np.int16),
        "hyper_affine": _choosing(torch.zeros(CHANNEL_MULTIPLE)),
    }
    last = torch.cat([torch.arange(channels) + 0.5, pad_to(medians, channels)])
    for number, bias in enumerate([torch.zeros(4 * CHANNEL_MULTIPLE)] * 2 + [last]):
        entropy |= _plain_layer(number, torch.zeros(len(bias), CHANNEL_MULTIPLE, 1, 1), bias, 1.0, 0.0)
    return entropy, tables


def _hyperprior(state: State, features: Tensor, channels: int) -> tuple[Arrays, list[np.ndarray]]:
    """`features` are sample hyper-latents, which set the range of each 8-bit activation."""
    gaussians = [_table(torch.special.ndtr(_borders() / scale).numpy()) for scale in SCALES]
    tables = gaussians + _bottleneck_tables(state, [HYPER_CONSTANT, 0])
    scales = np.arange(1, SCALES[-1] * CHOICES_PER_SCALE) / CHOICES_PER_SCALE
    entropy = {
        "latent_tables": np.searchsorted(SCALES, scales).astype(np.int16),
        "hyper_tables": np.arange(len(SCALES), len(tables), dtype=np.int16),
        "hyper_affine": _choosing(torch.arange(features.shape[1])),
    }
    *hidden, (head_weight, head_bias) = bmshj2018.scale_layers(state)
    units = torch.ones(features.shape[1])
    for number, (weight, bias) in enumerate(hidden):
        width = padded_channels(len(weight) // 4)
        weight = pad_to(weight.unflatten(0, (4, -1)), 4, width, len(units)).flatten(0, 1)
        bias = pad_to(bias.view(4, -1), 4, width).flatten()
        features = unfold(functional.conv2d(features, weight, bias, padding=1), 2).relu()
        weight = weight * units[:, None, None]
        peaks = features.amax((0, 2, 3)) * math.sqrt(2)
        # No finer than one unit of the sums, or the fixed-point multiplier would overflow.
        units = torch.maximum(peaks.clamp_min(peaks.mean() / 4) / 255, quantize_weights(weight)[1].view(4, -1).amax(0))
        entropy |= _plain_layer(number, weight, bias, 1 / units.repeat(4), 0.5)
    weight = pad_to(head_weight, 2 * channels, len(units)) * units[:, None, None]
    gain = pad_to(torch.full((channels,), float(CHOICES_PER_SCALE)), 2 * channels)
    entropy |= _plain_layer(len(hidden), weight, pad_to(head_bias, 2 * channels), gain, -0.5 * gain.sign())
    return entropy, tables
