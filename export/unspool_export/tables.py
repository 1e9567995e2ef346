"""Probability tables, fitted to the values that the trained encoder really produces."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unspool.codec.learned.entropy.model import PROBABILITY_BITS
from unspool_export.crops import Crops
from unspool_export.networks import SMALLEST_SCALE, Networks
from unspool_export.objective import random_settings

TABLES = 64  # for the latents, and as many again for the hyper-latents
LOWEST_LOG_SCALE = math.log(0.04)
LOG_SCALE_SPACING = 0.125
BINS_PER_STEP, LARGEST = 32, 400
# How much squared error, in steps, rounding a magnitude of 0, 1, 2, ... down may add to save a bit.
RATE_WEIGHTS = np.array([0.055, 0.025, 0.02, 0.02, 0.02, 0.02])
ROUNDING_COLUMNS = len(RATE_WEIGHTS)
PRIOR_SAMPLES = 300
SKIPPED_CHANCE = 0.015  # A symbol that is less likely than this to be other than zero is not coded.


def empty_histograms() -> Tensor:
    return torch.zeros(2 * TABLES, LARGEST * BINS_PER_STEP, dtype=torch.int64)


@torch.no_grad()
def measure(networks: Networks, crops: Crops, batches: int, batch_size: int, *, vision: bool) -> Tensor:
    """For each table, a fine histogram of the magnitudes that it will have to code."""
    histograms = empty_histograms().to(crops.pixels.device)
    for _ in range(batches):
        setting = random_settings(batch_size, histograms.device, vision=vision)
        coded = networks.encode(crops.sample(batch_size), setting)
        for first, values, log_scale in (
            (0, coded.residual, coded.log_scale),
            (TABLES, coded.hyper, coded.hyper_log_scale),
        ):
            table = first + ((log_scale - LOWEST_LOG_SCALE) / LOG_SCALE_SPACING).round().clamp(0, TABLES - 1).long()
            magnitude = (values.abs() * BINS_PER_STEP).long().clamp(0, histograms.shape[1] - 1)
            places = (table * histograms.shape[1] + magnitude).flatten()
            histograms += torch.bincount(places, minlength=histograms.numel()).view_as(histograms)
    return histograms.cpu()


def fit(histograms: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Each table's frequencies, and the rounding thresholds that go with them."""
    centres = (np.arange(histograms.shape[1]) + 0.5) / BINS_PER_STEP
    whole = centres.astype(int)
    tables, rounding = [], np.full((len(histograms), ROUNDING_COLUMNS), 0.5, np.float32)
    for number, (histogram, thresholds) in enumerate(zip(histograms, rounding, strict=True)):
        scale = max(SMALLEST_SCALE, math.exp(LOWEST_LOG_SCALE + number % TABLES * LOG_SCALE_SPACING))
        prior = (1 + (centres / scale) ** 2 / 8) ** -4.5
        counts = histogram + PRIOR_SAMPLES * prior / prior.sum()
        # Thresholds and probabilities depend on each other. Two rounds are close enough.
        for rounds_left in (2, 1, 0):
            magnitudes = whole + (centres - whole > thresholds[np.minimum(whole, ROUNDING_COLUMNS - 1)])
            mass = _smoothed(np.bincount(magnitudes, counts, LARGEST + 1), scale)
            mass[1:] /= 2
            if rounds_left and number < TABLES:
                extra_bits = -np.diff(np.log2(mass[: ROUNDING_COLUMNS + 1]))
                thresholds[:] = (0.5 + RATE_WEIGHTS / 2 * extra_bits).clip(0.5, 0.95)
        reach = min(LARGEST - 1, max(2, int(np.argmax(np.append(mass, 0) < 2.0**-PROBABILITY_BITS / 4))))
        signed = np.repeat(mass[: reach + 1], 2)[1:]
        tables.append(frequencies(np.append(signed, 2 * mass[reach + 1 :].sum())))
    return tables, rounding


def skippable(tables: Sequence[np.ndarray]) -> int:
    """How many of the first tables are all but certain of a zero."""
    return int(np.argmin([table[0] > (1 - SKIPPED_CHANCE) * 2**PROBABILITY_BITS for table in tables[:TABLES]]))


def _smoothed(counts: np.ndarray, scale: float) -> np.ndarray:
    """Wide tables get few samples a symbol, so neighbours are pooled."""
    radius = int(scale / 6)
    counts = np.concatenate([counts[:1] * 2, counts[1:]])
    mirrored = np.pad(counts, radius, "reflect")
    pooled = np.convolve(mirrored, np.ones(2 * radius + 1), "valid")
    pooled[0] /= 2
    return pooled / pooled.sum()


def frequencies(probabilities: Sequence[float] | np.ndarray) -> np.ndarray:
    """Whole numbers in proportion, none of them zero, that add up to 2^16."""
    spare = 2**PROBABILITY_BITS - len(probabilities)
    wanted = np.maximum(np.asarray(probabilities, float) / np.sum(probabilities) * 2**PROBABILITY_BITS - 1, 0)
    bounds = np.rint(np.concatenate([[0], wanted.cumsum()]) / wanted.sum() * spare)
    return (np.diff(bounds) + 1).astype(np.uint16)
