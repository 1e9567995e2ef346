"""Users' networks for `targets`, added by the command and by hand."""

import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from nvidia.dali import fn, pipeline_def, types

import unspool
from examples import user_model
from unspool.common.devices import to_host
from unspool.common.runtimes import cpu_session
from unspool.serving.launcher.configs import read_folder_config
from unspool.serving.launcher.engine_files import network_engine_file

MEAN, STD = 0.45, 0.225
ENSEMBLE = """
platform: "ensemble"
max_batch_size: {batch}
input {{ name: "encoded" data_type: TYPE_UINT8 dims: [-1] }}
output {{ name: "logits" data_type: TYPE_FP32 dims: [1000] }}
ensemble_scheduling {{
  step {{
    model_name: "{decoder}" model_version: -1
    input_map {{ key: "encoded" value: "encoded" }} output_map {{ key: "image_u8" value: "pixels" }}
  }}
  step {{
    model_name: "raw_network" model_version: -1
    input_map {{ key: "x" value: "pixels" }} output_map {{ key: "logits" value: "logits" }}
  }}
}}
"""
DALI = """
backend: "dali"
max_batch_size: {batch}
input {{ name: "encoded" data_type: TYPE_UINT8 dims: [-1] allow_ragged_batch: true }}
output {{ name: "image_u8" data_type: TYPE_UINT8 dims: [-1, -1, 3] }}
dynamic_batching {{}}
instance_group {{ count: 1 kind: KIND_{device} }}
"""


def command(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", "unspool", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def write_band_means(scratch: Path, size: Sequence[int]) -> Path:
    onnx.save(onnx.parser.parse_model(user_model.GRAPH), scratch / "band_means.onnx")
    command("add-model", scratch / "band_means.onnx", f"--output={scratch}/large", "--size", *size)
    return scratch / "large"


def export_resnet(path: Path, device: str, side: int, takes_pixels: bool) -> Path:
    """With `takes_pixels`, it normalizes uint8 N,H,W,C for itself, as it must behind `decompress`."""
    import torch
    import torchvision

    dtype = torch.float16 if device == "gpu" else torch.float32

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            torch.manual_seed(0)
            self.body = torchvision.models.resnet18().to(dtype)

        def forward(self, x: Any) -> Any:
            return self.body((x.to(dtype).permute(0, 3, 1, 2) / 255 - MEAN) / STD if takes_pixels else x).float()

    example = (
        torch.zeros(1, side, side, 3, dtype=torch.uint8) if takes_pixels else torch.zeros(1, 3, side, side).to(dtype)
    )
    names = {"input_names": ["x"], "output_names": ["logits"], "dynamic_axes": {"x": [0], "logits": [0]}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Classifier().eval(), (example,), path, dynamo=False, **names)
    return path


def write_classifiers(scratch: Path, device: str, batch: int, side: int) -> tuple[Path, Path]:
    """A repository from `unspool add-model`, and one with ensembles behind `decompress` and behind stock DALI."""
    mine, raw, built, by_hand = (scratch / name for name in ("mine", "raw", "built", "by_hand"))
    graph = export_resnet(scratch / "classifier.onnx", device, side, takes_pixels=False)
    command("add-model", graph, f"--output={mine}", f"--max-batch={batch}", f"--mean={MEAN}", f"--std={STD}")
    graph = export_resnet(scratch / "raw.onnx", device, side, takes_pixels=True)
    command("add-model", graph, f"--output={raw}", f"--max-batch={batch}")
    command("build", f"--device={device}", "--models=inspect", f"--extra-models={raw}", f"--output={built}")
    config = shutil.copytree(built / "raw_network", by_hand / "raw_network") / "config.pbtxt"
    config.write_text(config.read_text().replace("made_by", "copied_from"))

    @pipeline_def(batch_size=batch, num_threads=4, device_id=0 if device == "gpu" else None)
    def decode() -> Any:
        file = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
        return fn.decoders.image(file, device="mixed" if device == "gpu" else "cpu")

    configs = {
        "behind_decompress": ENSEMBLE.format(batch=batch, decoder="decompress"),
        "behind_dali": ENSEMBLE.format(batch=batch, decoder="jpegs"),
        "jpegs": DALI.format(batch=batch, device=device.upper()),
    }
    for name, text in configs.items():
        (by_hand / name / "1").mkdir(parents=True)
        (by_hand / name / "config.pbtxt").write_text(f'name: "{name}"{text}')
    (by_hand / "jpegs/1/model.dali").write_bytes(decode().serialize())
    return mine, by_hand


def in_process(repository: Path, device: Any, side: int) -> Callable[[list[bytes]], np.ndarray]:
    """The served classifier's work, with the same engine."""
    folder, codec = repository / "classifier_network", unspool.Codec(device=device)
    options: dict[str, Any] = {"bands": "rgb", "mean": MEAN, "std": STD, "device": device, "codec": codec}
    if device == "cpu":
        session = cpu_session(folder / "1/model.onnx")
        return lambda files: session.run(None, {"x": unspool.read_images(files, (side, side), **options)})[0]
    from unspool.common.engines import Engine

    engine = Engine(network_engine_file(folder / "1/model.onnx", read_folder_config(folder, device), native=False))
    return lambda files: to_host(
        engine.run({"x": unspool.read_images(files, (side, side), dtype="float16", **options)})["logits"]
    )
