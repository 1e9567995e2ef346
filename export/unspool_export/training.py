"""The training loop."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from unspool.common.errors import InputError
from unspool_export.crops import Crops
from unspool_export.features import FeatureDistance
from unspool_export.networks import Networks
from unspool_export.objective import code, costs, loss, random_settings
from unspool_export.soap import Soap

LOSS_SCALE = 1024.0  # Keeps FP16 gradients above underflow. The optimizer is blind to scale.
WARMUP_STEPS = 300
SAVE_SECONDS = 300


@dataclass(frozen=True)
class TrainingSchedule:
    """A run ends after `steps` or `minutes`, whichever comes first. Its learning rate reaches zero there."""

    steps: int | None
    minutes: float | None
    learning_rate: float
    batch_size: int

    def fraction_done(self, steps: int, seconds: float) -> float:
        return max(steps / self.steps if self.steps else 0, seconds / 60 / self.minutes if self.minutes else 0)

    def rate(self, steps: int, seconds: float) -> float:
        warmup = min(WARMUP_STEPS, (self.steps or 10 * WARMUP_STEPS) // 10) + 1
        decay = min(1.0, (1 - self.fraction_done(steps, seconds)) / 0.8)
        return self.learning_rate * min(1.0, (steps + 1) / warmup) * decay


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0


def _replayable(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """On a GPU, capture `work` in a CUDA graph: launching its small kernels takes longer than running them."""
    if device.type != "cuda":
        return work
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with stream:
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def train(
    networks: Networks,
    optimizer: Soap,
    crops: Crops,
    schedule: TrainingSchedule,
    progress: Progress,
    features: FeatureDistance | None,
    *,
    compiled: bool,
    save: Callable[[], None],
) -> None:
    """With `features`, a quarter of each batch trains tune="vision"."""
    device = crops.pixels.device
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True
    totals = torch.zeros(4, device=device)

    sample = torch.compile(crops.sample) if compiled else crops.sample
    coded = torch.compile(code) if compiled else code
    if compiled and features is not None:
        features = torch.compile(features)  # type: ignore[assignment]

    def update() -> None:
        blocks = sample(schedule.batch_size)
        setting = random_settings(schedule.batch_size, device, vision=features is not None)
        outcome = coded(networks, blocks, setting)
        total = loss(costs(outcome, blocks, setting, features), setting)
        optimizer.step(torch.autograd.grad(total * LOSS_SCALE, optimizer.parameters))
        figures = torch.stack([total, outcome.rate.mean(), -10 * (outcome.error + 1e-6).log10().mean()]).detach()
        totals[:3] += figures.nan_to_num(0, 0, 0)
        totals[3] += figures.isfinite().all()

    step, observe = _replayable(update, device), _replayable(optimizer.observe, device)
    began = time.monotonic() - progress.seconds
    saved = shown = time.monotonic()
    with tqdm(total=100, bar_format="{percentage:3.0f}%|{bar}| {elapsed}{postfix}", mininterval=0) as bar:
        for fresh_steps in itertools.count():
            if schedule.fraction_done(progress.steps, progress.seconds) >= 1:
                break
            optimizer.rate.fill_(schedule.rate(progress.steps, progress.seconds))
            step()
            if fresh_steps < 64 or fresh_steps % 8 == 0:
                observe()
            if fresh_steps % (32 if progress.steps < 2000 else 64) == 16 or progress.steps == 4:
                optimizer.refresh(wait=progress.steps < 100)
            progress.steps, progress.seconds = progress.steps + 1, time.monotonic() - began
            done = min(1.0, schedule.fraction_done(progress.steps, progress.seconds))
            if time.monotonic() - shown > 5 or done == 1:
                bar.set_postfix_str(_summary(totals, progress), refresh=False)
                bar.update(100 * done - bar.n)
                totals.zero_()
                shown = time.monotonic()
            if time.monotonic() - saved > SAVE_SECONDS:
                save()
                saved = time.monotonic()


def _summary(totals: Tensor, progress: Progress) -> str:
    total, rate, psnr, count = totals.tolist()
    if not count:
        raise InputError(f"Training diverged by step {progress.steps}. Lower --learning-rate.")
    return f"step {progress.steps}, loss {total / count:.4f}, {rate / count:.3f} bpp, {psnr / count:.2f} dB"
