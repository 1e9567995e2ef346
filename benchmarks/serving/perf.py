"""Throughput against latency of every public model, measured by Triton's perf_analyzer with real files.

    python -m benchmarks.serving.perf [--install] [--models decompress compress] [--concurrency 1 4 16] [--seconds 1.5]

It starts its own server on loopback, and writes perf.json and perf.png. Images are 768x512, and the clip is one second
of 720p H.264, of which four frames are asked for.
"""

import argparse
import base64
import csv
import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc
from tritonclient.grpc.model_config_pb2 import ModelConfig

from benchmarks.inputs import deep_tiff, photograph
from benchmarks.measure import RESULTS, save, seconds, spread
from benchmarks.serving.analyzer import Analyzer, require
from benchmarks.serving.calls import infer, rows
from benchmarks.video.frames import make_clip
from unspool import Codec, SetupError
from unspool.common.devices import resolve_device
from unspool.serving.background import RunningServer, running_server
from unspool.serving.launcher.configs import PUBLIC_MODELS, read_config

TRANSPORTS = ("grpc", "http", "shared memory")


@functools.cache
def model_inputs() -> dict[str, dict[str, np.ndarray]]:
    image = photograph(512, 768)
    return dict.fromkeys(PUBLIC_MODELS, rows(deep_tiff(image))) | {
        "decompress": rows(Codec(device="cpu").encode(image)),
        "video_frames": rows(make_clip(0, 720, 2)) | {"indices": np.int64([[3, 11, 18, 26]])},
    }


def data_options(inputs: dict[str, np.ndarray], folder: Path) -> list[str]:
    """JSON, because with a folder of files perf_analyzer demands the optional inputs too."""
    step = {
        name: {"content": {"b64": base64.b64encode(array).decode()}, "shape": array.shape[1:]}
        for name, array in inputs.items()
    }
    (folder / "inputs.json").write_text(json.dumps({"data": [step]}))
    return [f"--input-data={folder}/inputs.json"]


def write_front(model: str, inputs: Iterable[str], repository: Path) -> None:
    """perf_analyzer refuses shared memory to a model with optional inputs, so it calls an ensemble that has none."""
    inner = read_config(model, "cpu")
    front = ModelConfig(name=f"{model}_front", platform="ensemble", max_batch_size=1)
    front.output.extend(tensor for tensor in inner.output if tensor.name != "image_i16")  # Only signed files have it.
    for tensor in inner.input:
        if tensor.name in inputs:
            front.input.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    input_map, output_map = ({tensor.name: tensor.name for tensor in side} for side in (front.input, front.output))
    front.ensemble_scheduling.step.add(model_name=model, model_version=-1, input_map=input_map, output_map=output_map)
    (repository / front.name / "1").mkdir(parents=True)
    (repository / front.name / "config.pbtxt").write_text(str(front))


def target_options(server: RunningServer, model: str, transport: str, output_bytes: int) -> list[str]:
    if transport == "http":
        return ["-m", model, "-i", "http", "-u", server.http.removeprefix("http://")]
    if transport == "grpc":
        return ["-m", model, "-i", "grpc", "-u", server.grpc]
    shared = ["--shared-memory=system", f"--output-shared-memory-size={2 * output_bytes}"]
    return ["-m", f"{model}_front", "-i", "grpc", "-u", server.grpc, *shared]


def analyze(command: list[str], environment: dict[str, str], folder: Path) -> dict[str, Any]:
    report = folder / "report.csv"
    report.unlink(missing_ok=True)
    try:
        run = subprocess.run([*command, "-f", report], env=environment, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return {"error": "perf_analyzer did not finish in 60 seconds"}
    if run.returncode or not report.exists():
        return {"error": (run.stdout + run.stderr)[-400:]}
    (row,) = csv.DictReader(report.read_text().splitlines())
    latencies = {f"{rank}_ms": int(row[f"{rank} latency"]) / 1000 for rank in ("p50", "p90", "p99")}
    # Its report merges the windows that it measured, whose own rates are only printed.
    windows = [float(rate) for rate in re.findall(r"Pass \[\d+\] throughput: (\S+)", run.stdout)]
    return {"per_second": float(row["Inferences/Second"]), "windows_per_second": spread(windows)} | latencies


def sweep(
    server: RunningServer,
    analyzer: Analyzer,
    model: str,
    inputs: dict[str, np.ndarray],
    loads: Iterable[tuple[str, int]],
    duration: float,
) -> Iterator[dict[str, Any]]:
    """A point for each transport and concurrency in `loads`."""
    program, environment = analyzer
    with tempfile.TemporaryDirectory() as scratch, tritonclient.grpc.InferenceServerClient(server.grpc) as triton:
        call = functools.partial(infer, triton, model, inputs)
        output_bytes = max(array.nbytes for array in call().values())
        latency = min(seconds(call, runs=4, warmup=0))  # Each instance's first request is slow, and there may be four.
        common = [program, "-v", *data_options(inputs, Path(scratch)), "--stability-percentage=999"]
        for transport, concurrency in loads:
            window = round(1000 * max(duration / 3, latency * (concurrency + 0.5)))  # It takes three.
            load = [f"--concurrency-range={concurrency}", f"--measurement-interval={window}"]
            # Otherwise the first window includes connecting, and each instance's first request.
            load.append(f"--warmup-request-count={2 * concurrency}")
            command = common + target_options(server, model, transport, output_bytes) + load
            point = {"model": model, "transport": transport, "concurrency": concurrency}
            point |= analyze(command, environment, Path(scratch))
            print(point, flush=True)
            yield point


def draw(points: list[dict], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(point["model"] for point in points))
    figure = Figure(figsize=(4 * min(3, len(models)), 3.4 * -(-len(models) // 3)), layout="constrained")
    for place, model in enumerate(models, 1):
        axes = figure.add_subplot(-(-len(models) // 3), min(3, len(models)), place)
        for transport in TRANSPORTS:
            line = [p for p in points if (p["model"], p["transport"]) == (model, transport) and "error" not in p]
            latencies = [p["p50_ms"] for p in line]
            (drawn,) = axes.plot([p["per_second"] for p in line], latencies, "o-", label=transport)
            low, high = ([p["windows_per_second"][quartile] for p in line] for quartile in ("q1", "q3"))
            axes.hlines(latencies, low, high, drawn.get_color(), linewidth=1)
            for point in line:
                spot = point["per_second"], point["p50_ms"]
                axes.annotate(point["concurrency"], spot, (4, -4), textcoords="offset points", fontsize=7)
        axes.set(title=model, xlabel="requests a second", ylabel="median latency, ms", xlim=(0, None), ylim=(0, None))
    figure.axes[0].legend()
    figure.suptitle(f"{title}; labels give the concurrency, and bars the rate's quartiles")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--install", action="store_true", help="fetch perf_analyzer into the cache if it is missing")
    parser.add_argument("--models", nargs="+", choices=PUBLIC_MODELS, default=PUBLIC_MODELS)
    parser.add_argument("--concurrency", type=int, nargs="+", help="default: 1 4 16, or 1 2 on a CPU")
    parser.add_argument("--seconds", type=float, default=1.5, help="about how long to measure each point")
    args = parser.parse_args()
    analyzer, device, points = require(args.install), resolve_device(args.device), []
    loads = list(itertools.product(TRANSPORTS, args.concurrency or ([1, 4, 16] if device == "gpu" else [1, 2])))
    with tempfile.TemporaryDirectory() as fronts:
        for model in args.models:
            write_front(model, model_inputs()[model], Path(fronts))
        models = [f"--models={','.join(args.models)}", f"--extra-models={fronts}"]
        with running_server(f"--device={device}", *models) as server:
            for model in args.models:
                points += sweep(server, analyzer, model, model_inputs()[model], loads, args.seconds)
    save("perf", {"device": device, "points": points})
    draw(points, f"perf_analyzer on the {device.upper()}", RESULTS / "perf.png")
    print(f"Wrote perf.json and perf.png in {RESULTS}")
    if any("error" in point for point in points):
        sys.exit("Some points failed; see above.")


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
