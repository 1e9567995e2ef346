"""Turning the model repository into one that Triton can load on this machine."""

import shutil
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from unspool.common.devices import Device
from unspool.common.errors import InputError
from unspool.common.limits import limit
from unspool.serving.launcher import wheel
from unspool.serving.launcher.configs import read_config, source_repository, write_config
from unspool.serving.launcher.extra_models import ExtraModels
from unspool.serving.launcher.installing import check_output, install
from unspool.serving.model_paths import check_model_path

# One of our models gets this before its name if a user's model has that name. The client looks there first.
ASIDE = "unspool_"


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    device: Device
    checkpoint: Path | None
    models: tuple[str, ...]
    instances: dict[str, int]
    native: bool  # for Triton's native backends, not the wheel's
    max_queue: int | None
    max_result: int | None
    prefix: str = ""
    extra_repositories: tuple[Path, ...] = ()
    force: bool = False
    pin_imports: bool = False  # to the packages that this process sees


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
    check_output(output)
    check_model_path(output)
    if output in options.extra_repositories:
        raise InputError(f"{output} is both --output and --extra-models. Keep what is built in another folder.")
    extra = ExtraModels(options.extra_repositories, options.device)
    own = with_members(options.models, options.device)
    sources = [(source_repository() / name, read_config(name, options.device)) for name in own]
    added = [(extra.folders[name], extra.configs[name]) for name in extra.added]
    countable = [config.name for _, config in sources + added if config.instance_group]
    if unknown := sorted(options.instances.keys() - countable):
        raise InputError(f"--instances names {unknown}; choose from {', '.join(countable)}.")
    names = served_names(own, options.prefix, extra.folders)
    with tempfile.TemporaryDirectory(prefix="unspool-") as scratch:
        staged = Path(scratch, "repository")
        if any("checkpoint" in config.parameters or config.name == "synthesis" for _, config in sources + added):
            options = replace(options, checkpoint=copy_checkpoint(options.checkpoint, Path(scratch, "codec")))
        for source, config in sources:
            build_own_model(source, config, staged / names[source.name], names, options)
        for source, config in added:
            build_added_model(source, config, staged / source.name, options)
        if options.pin_imports:
            wheel.pin_imports(staged)
        renaming = "Give Unspool's models other names with --prefix, such as --prefix unspool_."
        install(staged, output, options.prefix, options.force, renaming)


def served_names(models: list[str], prefix: str, taken: Collection[str]) -> dict[str, str]:
    names = {model: prefix + model for model in models}
    for model, name in names.items():
        if name in taken:
            names[model] = ASIDE + name
            if names[model] in taken:
                raise InputError(f"--extra-models has both {name} and {names[model]}. Choose another --prefix.")
            print(f"--extra-models has a model called {name}, so Unspool's is {names[model]}.", file=sys.stderr)
    return names


def build_own_model(source: Path, config: Any, folder: Path, names: dict[str, str], options: BuildOptions) -> None:
    version = folder / "1"
    version.mkdir(parents=True)
    tune(config, options)
    if config.max_batch_size > 1:
        config.max_batch_size = min(max(limit("batch"), 1), 2**31 - 1)
    if config.backend == "python":
        shutil.copyfile(source / "1" / "model.py", version / "model.py")
        add_checkpoint(config, version, options)
    elif config.backend == "dali":
        shutil.copyfile(normalize_pipeline(options.device), version / "model.dali")
    elif source.name == "synthesis":
        add_synthesis(config, version, options)
    rename(config, names)
    write_config(folder, config)


def build_added_model(source: Path, config: Any, folder: Path, options: BuildOptions) -> None:
    version = folder / "1"
    version.mkdir(parents=True)
    tune(config, options)
    if config.backend == "tensorrt":
        from unspool.serving.launcher import engine_files

        built = engine_files.network_engine_file(source / "1" / "model.onnx", config, options.native)
        shutil.copyfile(built, version / "model.plan")
    else:
        # Without their permissions: the source may be read-only.
        for file in filter(Path.is_file, (source / "1").glob("*")):
            shutil.copyfile(file, version / file.name)
        add_checkpoint(config, version, options)
    for labels in filter(None, (tensor.label_filename for tensor in config.output)):
        shutil.copyfile(source / labels, folder / labels)
    write_config(folder, config)


def rename(config: Any, names: dict[str, str]) -> None:
    config.name = names[config.name]
    for step in config.ensemble_scheduling.step:
        step.model_name = names[step.model_name]
    for key in {"calls", "later_steps"} & set(config.parameters):
        mentioned = config.parameters[key].string_value.split()
        config.parameters[key].string_value = " ".join(names.get(name, name) for name in mentioned)


def tune(config: Any, options: BuildOptions) -> None:
    for group in config.instance_group:
        # On the CPU, one instance already uses every core.
        group.count = options.instances.get(config.name, group.count if options.device == "gpu" else 1)
        # Left to choose, Triton would fall back to the CPU without a word.
        if group.kind == ModelInstanceGroup.KIND_AUTO:
            group.kind = ModelInstanceGroup.KIND_GPU if options.device == "gpu" else ModelInstanceGroup.KIND_CPU
    if config.backend == "tensorrt" and not options.native:
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"  # Its stand-in is a Python model.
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
    from unspool.codec.learned.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(source)
    target.mkdir()
    for name in checkpoint.files:
        shutil.copyfile(checkpoint.folder / name, target / name)
    return target


def add_checkpoint(config: Any, version: Path, options: BuildOptions) -> None:
    if "checkpoint" in config.parameters:
        config.parameters["checkpoint"].string_value = "codec"
        shutil.copytree(str(options.checkpoint), version / "codec")
    if "encoder_device" in config.parameters:
        from unspool.serving.launcher.engine_files import encoder_device

        config.parameters["encoder_device"].string_value = encoder_device(options.device, options.native)
    if "canvas_rows" in config.parameters and options.device == "gpu":
        from unspool.codec import load_checkpoint
        from unspool.codec.learned.synthesis.shapes import synthesis_profile

        # A taller canvas goes sheet by sheet, so that Triton's pool never holds its blocks beside its pixels.
        _, sheet, _ = synthesis_profile(load_checkpoint(options.checkpoint))["latents"]
        config.parameters["canvas_rows"].string_value = str(sheet[1])


def add_synthesis(config: Any, version: Path, options: BuildOptions) -> None:
    from unspool.codec import load_checkpoint
    from unspool.serving.launcher import engine_files

    checkpoint = load_checkpoint(options.checkpoint)
    next(tensor for tensor in config.input if tensor.name == "latents").dims[-1] = checkpoint.latent_channels
    if config.backend == "tensorrt":
        shutil.copyfile(engine_files.synthesis_engine_file(checkpoint, options.native), version / "model.plan")
    else:
        shutil.copyfile(checkpoint.synthesis_path, version / "model.onnx")
