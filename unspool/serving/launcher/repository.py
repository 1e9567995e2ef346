"""Turning the model repository into one that Triton can load on this machine."""

import re
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from unspool.common.devices import Device
from unspool.common.errors import InputError, SetupError
from unspool.common.limits import limit

PUBLIC_MODELS = ("reconstruct", "compress", "decompress", "tiff_to_tensor", "video_frames", "inspect")
# Marks a folder as ours, so that building again may replace it.
MARKER = ".unspool-build"


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    device: Device
    checkpoint: Path | None
    models: tuple[str, ...]
    instances: dict[str, int]
    native: bool  # for Triton's native backends, not the wheel's
    max_queue: int | None
    max_result: int | None


def source_repository() -> Path:
    """A wheel carries the repository inside the package; a checkout has it beside the package."""
    package = Path(__file__).parents[2]
    inside = package / "model_repository"
    return inside if inside.is_dir() else package.parent / "model_repository"


def read_config(name: str, device: Device) -> Any:
    folder = source_repository() / name
    special = folder / "configs" / f"{device}.pbtxt"
    return text_format.Parse((special if special.exists() else folder / "config.pbtxt").read_text(), ModelConfig())


def check_model_path(path: Path) -> None:
    """The DALI backend refuses other characters, and the Python backend hands the path to a shell."""
    if not re.fullmatch(r"[A-Za-z0-9_./-]+", str(path)) or ".." in str(path):
        raise SetupError(
            f"Triton cannot load from {path}: the path may hold only letters, digits and _ . - /. "
            "Choose another --output, or set TMPDIR."
        )


def with_members(models: tuple[str, ...], device: Device) -> list[str]:
    """The models and those that they call."""
    names = list(models)
    for model in models:
        config = read_config(model, device)
        names += [step.model_name for step in config.ensemble_scheduling.step]
        if "calls" in config.parameters:
            names.append(config.parameters["calls"].string_value)
    return list(dict.fromkeys(names))


def build_repository(output: Path, options: BuildOptions) -> None:
    output = output.resolve()
    if output.exists() and not (output / MARKER).exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} exists and was not made by `unspool build`. Choose a new or empty folder.")
    names = with_members(options.models, options.device)
    countable = [name for name in names if read_config(name, options.device).instance_group]
    if unknown := sorted(options.instances.keys() - countable):
        raise InputError(f"--instances names {unknown}; choose from {', '.join(countable)}.")
    check_model_path(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as scratch:
        staged = Path(scratch, "repository")
        if {"synthesis", "compress"} & set(names):
            options = replace(options, checkpoint=copy_checkpoint(options.checkpoint, Path(scratch, "codec")))
        for name in names:
            build_model(name, staged / name, options)
        (staged / MARKER).touch()
        if output.exists():
            output.rename(Path(scratch, "previous"))
        staged.rename(output)


def build_model(name: str, folder: Path, options: BuildOptions) -> None:
    config = read_config(name, options.device)
    version = folder / "1"
    version.mkdir(parents=True)
    tune(config, options)
    if config.backend == "python":
        shutil.copyfile(source_repository() / name / "1" / "model.py", version / "model.py")
    elif config.backend == "dali":
        shutil.copyfile(normalize_pipeline(options.device), version / "model.dali")
    if name == "synthesis" or "checkpoint" in config.parameters:
        add_codec(config, version, options)
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config, use_short_repeated_primitives=True))


def tune(config: Any, options: BuildOptions) -> None:
    for group in config.instance_group:
        # On the CPU, one instance already uses every core.
        group.count = options.instances.get(config.name, group.count if options.device == "gpu" else 1)
        # Left to choose, Triton would fall back to the CPU without a word.
        if group.kind == ModelInstanceGroup.KIND_AUTO:
            group.kind = ModelInstanceGroup.KIND_GPU if options.device == "gpu" else ModelInstanceGroup.KIND_CPU
    if config.backend == "tensorrt" and not options.native:
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"  # Its stand-in is a Python model.
    if config.max_batch_size > 1:
        config.max_batch_size = min(max(limit("batch"), 1), 2**31 - 1)
    for key, value in (("max_queue", options.max_queue), ("max_result_bytes", options.max_result)):
        if value and key in config.parameters:
            config.parameters[key].string_value = str(value)


def normalize_pipeline(device: Device) -> Path:
    import nvidia.dali

    from unspool.common.cache import cached_file
    from unspool.serving.launcher import dali_pipeline

    key = ["normalize", device, nvidia.dali.__version__, Path(dali_pipeline.__file__).read_text()]
    return cached_file(key, ".dali", lambda: dali_pipeline.serialize_normalize(device))


def copy_checkpoint(source: Path | None, target: Path) -> Path:
    """The models get copies, so that training into the same folder can never pair new tables with an old engine."""
    from unspool.codec.learned.checkpoint import FILES, load_checkpoint

    folder = load_checkpoint(source).folder
    target.mkdir()
    for name in FILES:
        shutil.copyfile(folder / name, target / name)
    return target


def add_codec(config: Any, version: Path, options: BuildOptions) -> None:
    from unspool.codec import load_checkpoint
    from unspool.serving.launcher import engine_files

    checkpoint = load_checkpoint(options.checkpoint)
    if config.backend == "python":
        shutil.copytree(checkpoint.folder, version / config.parameters["checkpoint"].string_value)
        if "encoder_device" in config.parameters:
            config.parameters["encoder_device"].string_value = engine_files.encoder_device(
                options.device, options.native
            )
        return
    next(tensor for tensor in config.input if tensor.name == "latents").dims[-1] = checkpoint.latent_channels
    if config.backend == "tensorrt":
        shutil.copyfile(engine_files.synthesis_engine_file(checkpoint, options.native), version / "model.plan")
    else:
        shutil.copyfile(checkpoint.synthesis_path, version / "model.onnx")
