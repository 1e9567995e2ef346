"""What other instance counts, batching and pools would do, measured as in `benchmarks.serving.perf`, over gRPC.

    python -m benchmarks.serving.tuning [--install] [--models decompress] [--concurrency 1 16]

A changed config is served as a copy of the model under another name. A changed pool needs a server of its own.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from benchmarks.measure import save
from benchmarks.serving import perf
from benchmarks.serving.analyzer import require
from unspool.common.devices import resolve_device
from unspool.serving.background import RunningServer, running_server

Edit = Callable[[Any], None]


def instances(count: int) -> dict[str, Edit]:
    return {f"instances_{count}": lambda config: setattr(config.instance_group[0], "count", count)}


BATCHING: dict[str, Edit] = {
    "no_batching": lambda config: config.ClearField("dynamic_batching"),
    "wait_5_ms": lambda config: setattr(config.dynamic_batching, "max_queue_delay_microseconds", 5000),
}
EDITS = {
    "compress": instances(2) | instances(4),
    "decompress": instances(2) | instances(4) | BATCHING,
    "tiff_to_tensor": instances(2),
    "video_frames": instances(2) | BATCHING,
}
POOLS = {"reconstruct": ["--gpu-pool=16MB", "--pinned-pool=256MiB"]}


def write_copies(model: str, device: str, folder: Path) -> Path:
    build = ["build", f"--device={device}", f"--models={model}", f"--output={folder / 'built'}"]
    subprocess.run([sys.executable, "-m", "unspool", *build], check=True, stdout=subprocess.DEVNULL)
    for setting, edit in EDITS[model].items():
        copy = shutil.copytree(folder / "built" / model, folder / "copies" / f"{model}_{setting}")
        config = text_format.Parse((copy / "config.pbtxt").read_text(), ModelConfig())
        config.name = copy.name
        edit(config)
        (copy / "config.pbtxt").write_text(str(config))
    return folder / "copies"


def settings(model: str, device: str) -> Iterator[tuple[str, RunningServer, str]]:
    """Each setting's name, with the server and the model that have it."""
    options = f"--device={device}", f"--models={model}", "--drain-seconds=0"
    with tempfile.TemporaryDirectory() as folder:
        copies = [f"--extra-models={write_copies(model, device, Path(folder))}"] if model in EDITS else []
        with running_server(*options, *copies) as server:
            yield "default", server, model
            for setting in EDITS.get(model, ()):
                yield setting, server, f"{model}_{setting}"
    for option in POOLS.get(model, ()):
        with running_server(*options, option) as server:
            yield option, server, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", type=resolve_device)
    parser.add_argument("--install", action="store_true", help="fetch perf_analyzer into the cache if it is missing")
    parser.add_argument("--models", nargs="+", choices=[*EDITS, *POOLS], default=[*EDITS, *POOLS])
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=1.5, help="about how long to measure each point")
    args = parser.parse_args()
    analyzer, loads, points = require(args.install), [("grpc", n) for n in args.concurrency], []
    for model in args.models:
        for setting, server, name in settings(model, args.device):
            measured = perf.sweep(server, analyzer, name, perf.model_inputs()[model], loads, args.seconds)
            points += [point | {"model": model, "setting": setting} for point in measured]
        save("tuning", {"device": args.device, "points": points})
    if any("error" in point for point in points):
        sys.exit("Some points failed; see above.")


if __name__ == "__main__":
    main()
