"""Building engine files with the TensorRT that will load them."""

import functools
import hashlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from unspool.codec.learned.synthesis import shapes
from unspool.common.cache import cached_file
from unspool.common.devices import Device, array_module, gpu_count
from unspool.common.errors import SetupError
from unspool.common.runtimes import Profile, cached_plan, tensorrt
from unspool.serving.onnx_graphs import graph_tensors

TRTEXEC_FOLDERS = "/usr/src/tensorrt/bin:/opt/tensorrt/bin"


def synthesis_profile(checkpoint: Any, native: bool) -> Profile:
    """The native backend reserves memory for the largest shape when it loads, so there that is one sheet."""
    profile = shapes.synthesis_profile(checkpoint)
    return {name: (least, sheet, sheet) for name, (least, sheet, _) in profile.items()} if native else profile


def synthesis_engine_file(checkpoint: Any, native: bool) -> Path:
    profile = synthesis_profile(checkpoint, native)
    if native or not gpu_count():
        return engine_file(checkpoint.synthesis_path, profile, native)
    from unspool.serving.launcher.engine_trials import right_synthesis_plan

    return right_synthesis_plan(checkpoint, profile)


def network_engine_file(graph: Path, config: Any, native: bool) -> Path:
    """For a network that `unspool add-model` described: only its batch may vary."""
    batches = [(1,), *[(config.max_batch_size,)] * 2] if config.max_batch_size else [()] * 3
    profile: Any = {tensor.name: tuple((*batch, *tensor.dims) for batch in batches) for tensor in config.input}
    try:
        plan = engine_file(graph, profile, native)
        if gpu_count() and not native:
            from unspool.serving.launcher.engine_trials import check_network

            check_network(graph, plan, {name: smallest for name, (smallest, _, _) in profile.items()})
        return plan
    except SetupError as error:
        remedy = f"To run it with ONNX Runtime instead, delete {graph.parents[1] / 'configs' / 'gpu.pbtxt'}."
        raise SetupError(f"{graph}: {error} {remedy}") from error


def engine_file(graph: Path, profile: Profile, native: bool) -> Path:
    """The native backend loads only engine files from its own TensorRT, the one that trtexec beside it links."""
    if native:
        if trtexec := shutil.which("trtexec") or shutil.which("trtexec", path=TRTEXEC_FOLDERS):
            # It refuses to be told the shape of an input that the graph fixes.
            inputs, _ = graph_tensors(onnx.load(graph, load_external_data=False))
            free = {name: sizes for name, sizes in profile.items() if -1 in inputs[name][1]}
            return built_by_trtexec(trtexec, graph, trtexec_arguments(free))
        if not importlib.util.find_spec("tensorrt"):
            raise SetupError(
                "Triton's TensorRT backend loads only its own TensorRT's engines. Put that trtexec on PATH."
            )
    return cached_plan(graph.read_bytes(), profile)


def built_by_trtexec(trtexec: str, graph: Path, arguments: list[str]) -> Path:
    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "model.plan")
            command = [trtexec, f"--onnx={graph}", f"--saveEngine={built}", *arguments]
            run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if run.returncode:
                raise SetupError(f"trtexec could not build an engine. Its last words:\n{run.stdout[-2000:]}")
            return built.read_bytes()

    # The first line of trtexec's help holds TensorRT's version and build number.
    banner = subprocess.run([trtexec, "--help"], capture_output=True, text=True).stdout.partition("\n")[0]
    gpu = array_module("gpu").cuda.runtime.getDeviceProperties(0)["name"].decode()
    digest = hashlib.sha256(graph.read_bytes()).hexdigest()
    return cached_file(["trtexec", digest, banner, gpu, *arguments], ".plan", build)


def trtexec_arguments(profile: Mapping[str, Sequence[Sequence[int]]]) -> list[str]:
    ranges = [
        f"--{kind}Shapes=" + ",".join(f"{name}:{'x'.join(map(str, sizes[index]))}" for name, sizes in profile.items())
        for index, kind in enumerate(("min", "opt", "max"))
    ]
    return ["--stronglyTyped", "--skipInference", *(ranges if profile else [])]


@functools.cache
def encoder_device(device: Device, native: bool) -> Device:
    """The encoder runs inside a Python model, so on the GPU it needs TensorRT's Python package."""
    if device == "gpu" and native:
        try:
            tensorrt()
        except SetupError as error:
            print(
                f"{error} Until then `compress` and `reconstruct` encode on the CPU, which is slow. The package must "
                "match this Triton's TensorRT.",
                file=sys.stderr,
            )
            return "cpu"
    return device
