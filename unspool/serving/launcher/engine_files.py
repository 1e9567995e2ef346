"""Building the synthesis network's engine file with the TensorRT that will load it."""

import functools
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unspool.codec.learned.synthesis import shapes
from unspool.common.cache import cached_file
from unspool.common.devices import Device, array_module
from unspool.common.errors import SetupError


def synthesis_engine_file(checkpoint: Any, native: bool) -> Path:
    """The native backend loads only engine files from its own TensorRT, the one that trtexec beside it links."""
    if not native:
        return shapes.synthesis_plan(checkpoint)
    trtexec = shutil.which("trtexec") or shutil.which("trtexec", path="/usr/src/tensorrt/bin:/opt/tensorrt/bin")
    if trtexec is None:
        if importlib.util.find_spec("tensorrt") and not importlib.util.find_spec("tensorrt_rtx"):
            return shapes.synthesis_plan(checkpoint)
        raise SetupError("Triton's TensorRT backend loads only its own TensorRT's engines. Put that trtexec on PATH.")
    arguments = trtexec_arguments(shapes.synthesis_profile(checkpoint))

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            engine_file = Path(folder, "model.plan")
            command = [trtexec, f"--onnx={checkpoint.synthesis_path}", f"--saveEngine={engine_file}", *arguments]
            run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if run.returncode:
                raise SetupError(f"trtexec could not build the decoder. Its last words:\n{run.stdout[-2000:]}")
            return engine_file.read_bytes()

    # The first line of trtexec's help holds TensorRT's version and build number.
    banner = subprocess.run([trtexec, "--help"], capture_output=True, text=True).stdout.partition("\n")[0]
    gpu = array_module("gpu").cuda.runtime.getDeviceProperties(0)["name"].decode()
    return cached_file(["trtexec", checkpoint.identity, banner, gpu, *arguments], ".plan", build)


def trtexec_arguments(profile: Mapping[str, Sequence[Sequence[int]]]) -> list[str]:
    shapes = [
        f"--{kind}Shapes=" + ",".join(f"{name}:{'x'.join(map(str, sizes[index]))}" for name, sizes in profile.items())
        for index, kind in enumerate(("min", "opt", "max"))
    ]
    return ["--stronglyTyped", "--skipInference", *shapes]


@functools.cache
def encoder_device(device: Device, native: bool) -> Device:
    """The encoder runs inside a Python model, so on the GPU it needs TensorRT's Python package."""
    if device == "gpu" and native and not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        print(
            "This Triton has no TensorRT Python package, so `compress` and `reconstruct` will encode on the CPU. "
            "Decoding stays on the GPU. Add the package that matches its TensorRT to encode there too.",
            file=sys.stderr,
        )
        return "cpu"
    return device
