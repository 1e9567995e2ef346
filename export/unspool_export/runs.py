"""A training run: where it starts from, and the state that lets it resume."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unspool.codec import load_checkpoint
from unspool.codec.format.header import TUNES
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool_export import checkpoints, held_out, starting, tables
from unspool_export.crops import Crops
from unspool_export.features import FeatureDistance
from unspool_export.networks import Networks
from unspool_export.soap import Soap
from unspool_export.training import Progress, TrainingSchedule, train

STATE_FILE = "training.pt"
STATE_VERSION = 2
GRAPHICS = 500


def load_tensors(path: Path) -> Any:
    """Load a PyTorch file that holds only tensors and plain values. Other pickles can run code."""
    try:
        return torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise InputError(
            f"{path} is not a PyTorch file of weights only. It is damaged, or it holds pickled objects, which are "
            "never loaded. Save a state_dict() instead."
        ) from error


def load_state(path: Path) -> tuple[Networks, dict[str, Any]]:
    state = load_tensors(path / STATE_FILE if path.is_dir() else path)
    if not isinstance(state, dict) or state.get("version") not in (1, STATE_VERSION):
        raise InputError(f"{path} is not a training state of this version. Give the {STATE_FILE} that train wrote.")
    return starting.from_weights(state["weights"]), {"tunes": list(TUNES[:1])} | state


def _starting_networks(start: str, crops: Crops) -> Networks:
    if start == "scratch":
        return starting.from_principal_components(crops.sample(2**24 // crops.size**2).cpu())
    if start != "shipped" and Path(start).is_file():
        return load_state(Path(start))[0]
    return checkpoints.restore(load_checkpoint(None if start == "shipped" else start))


def _resumed_optimizer(networks: Networks, state: dict[str, Any]) -> Soap:
    optimizer = Soap(networks.parameters())
    saved = Soap(networks.get_parameter(name) for name in state["weights"])  # Version 1 had fewer.
    torch._foreach_copy_(saved.state(), [tensor.to(saved.mean.device) for tensor in state["optimizer"]])
    optimizer.take_over(saved)
    return optimizer


def check_output(folder: Path, *, resume: bool) -> None:
    """Files made with a checkpoint can only be decoded with it, so one is never replaced."""
    if (folder / "codec.json").exists():
        raise InputError(f"{folder} already holds a checkpoint. Choose a new folder; to train it on, use --start.")
    if (folder / STATE_FILE).exists() != resume:
        found, remedy = ("no run to resume", "Drop") if resume else ("an unfinished run", "Choose a new folder or add")
        raise InputError(f"{folder} holds {found}. {remedy} --resume.")


@dataclass(frozen=True)
class RunOptions:
    start: str
    resume: bool
    lighten: bool
    feature_loss: bool
    crop: int
    device: torch.device
    compiled: bool


def run(images: list[list[Tensor]], folder: Path, schedule: TrainingSchedule, options: RunOptions) -> None:
    """Train, and leave the state in `folder`, ready to export."""
    features = FeatureDistance(options.device) if options.feature_loss else None
    tunes = list(TUNES[: 1 + options.feature_loss])
    trained, unseen = held_out.split(images)
    crops = Crops(trained, options.crop, options.device, graphics=min(GRAPHICS, 20 * len(images)))
    trial = Crops(unseen, options.crop, options.device, graphics=0) if unseen else None
    networks, state = load_state(folder) if options.resume else (_starting_networks(options.start, crops), {})
    if state.get("tunes", tunes) != tunes:
        raise InputError(f"The run in {folder} began with{'out' * options.feature_loss} --feature-loss. Resume it so.")
    before = state.get("held_out")
    if trial and before is None:
        before = held_out.score(networks.to(options.device), trial, features)
    if options.lighten and not options.resume:
        networks = starting.lightened(networks.cpu())
    networks.to(options.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if "optimizer" in state:
        optimizer, progress = _resumed_optimizer(networks, state), Progress(state["steps"], state["seconds"])
    else:
        optimizer, progress = Soap(networks.parameters()), Progress()
    torch.manual_seed(progress.steps)
    histograms = tables.empty_histograms()
    folder.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        saved = {"version": STATE_VERSION, "weights": networks.state_dict(), "optimizer": optimizer.state()}
        saved |= vars(progress) | {"histograms": histograms, "tunes": tunes, "held_out": before}
        torch.save(saved, file := io.BytesIO())
        with atomic_output(folder / STATE_FILE) as temporary:
            temporary.write_bytes(file.getbuffer())

    try:
        train(networks, optimizer, crops, schedule, progress, features, compiled=options.compiled, save=save)
        batches = min(100, progress.steps // 10 + 1)
        histograms += tables.measure(networks, crops, batches, schedule.batch_size, vision=options.feature_loss)
    finally:
        save()
    if trial and before is not None:
        held_out.report(before, held_out.score(networks, trial, features), len(unseen))
    else:
        print("There is one image, so none was held out to compare the new weights with the starting ones.")
