"""A training run: where it starts from, and the state that lets it resume."""

import io
from pathlib import Path
from typing import Any

import torch

from unspool.codec import load_checkpoint
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool_export import checkpoints, tables
from unspool_export.crops import Crops
from unspool_export.networks import Networks
from unspool_export.soap import Soap
from unspool_export.training import Progress, Schedule, train

STATE_FILE = "training.pt"
STATE_VERSION = 1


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
    if not isinstance(state, dict) or state.get("version") != STATE_VERSION:
        raise InputError(f"{path} is not a training state of this version. Give the {STATE_FILE} that train wrote.")
    networks = Networks()
    networks.load_state_dict(state["weights"])
    return networks, state


def _starting_networks(start: str, crops: Crops) -> Networks:
    if start == "scratch":
        networks = Networks()
        networks.start_from_principal_components(crops.sample(2**24 // crops.size**2).cpu())
        return networks
    if start != "shipped" and Path(start).is_file():
        return load_state(Path(start))[0]
    return checkpoints.restore(load_checkpoint(None if start == "shipped" else start))


def check_output(folder: Path, *, resume: bool) -> None:
    """Files made with a checkpoint can only be decoded with it, so one is never replaced."""
    if (folder / "codec.json").exists():
        raise InputError(f"{folder} already holds a checkpoint. Choose a new folder; to train it on, use --start.")
    if (folder / STATE_FILE).exists() != resume:
        found, remedy = ("no run to resume", "Drop") if resume else ("an unfinished run", "Choose a new folder or add")
        raise InputError(f"{folder} holds {found}. {remedy} --resume.")


def run(crops: Crops, folder: Path, schedule: Schedule, *, start: str, resume: bool, compiled: bool) -> None:
    """Train, and leave the state in `folder`, ready to export."""
    networks, state = load_state(folder) if resume else (_starting_networks(start, crops), {})
    networks.to(crops.pixels.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer, progress = Soap(networks.parameters()), Progress()
    if "optimizer" in state:
        torch._foreach_copy_(optimizer.state(), [tensor.to(crops.pixels.device) for tensor in state["optimizer"]])
        progress = Progress(state["steps"], state["seconds"])
    torch.manual_seed(progress.steps)
    histograms = tables.empty_histograms()
    folder.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        saved = {"version": STATE_VERSION, "weights": networks.state_dict(), "optimizer": optimizer.state()}
        torch.save(saved | vars(progress) | {"histograms": histograms}, file := io.BytesIO())
        with atomic_output(folder / STATE_FILE) as temporary:
            temporary.write_bytes(file.getbuffer())

    try:
        train(networks, optimizer, crops, schedule, progress, compiled=compiled, save=save)
        batches = min(200, progress.steps // 10 + 1)
        histograms += tables.measure(networks, crops, batches, schedule.batch_size)
    finally:
        save()
