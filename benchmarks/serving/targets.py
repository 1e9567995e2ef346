"""The server's memory, and its speed in front of a user's network, beside version 0.1.0 and the in-process rate.

    python -m benchmarks.serving.targets [server] [classifier] [large] [--release DIR] [--install]

DIR is a checkout of version 0.1.0: `git worktree add DIR 47d7d31`. Its server and client are measured by running this
same file on its code. A footprint is all the server's GPU memory, or without a GPU its host and shared memory. The
classifier is a ResNet-18 with random weights, in FP16 on a GPU.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.inputs import deep_tiff, photograph
from benchmarks.measure import check, gpu_memory, sampling, save, seconds, spread
from benchmarks.serving import perf
from benchmarks.serving.analyzer import require
from benchmarks.serving.memory import gpu_gauge, host_bytes, shared_bytes
from benchmarks.video.frames import make_clip
from unspool import Codec
from unspool.serving.background import RunningServer, running_server
from unspool_client import Client

PARTS = ("server", "classifier", "large")
IDLE_SECONDS, CALLERS, CALLS_A_RUN = 10, 64, 12
RELEASE_RUNNER = Path(__file__).with_name("on_release.py")


def gb(size: float) -> float:
    return round(size / 1e9, 3)


def gauge(server: RunningServer, device: str, before: int) -> Callable[[], int]:
    return gpu_gauge(server, before) if device == "gpu" else lambda: host_bytes(server) + shared_bytes(server)


def serve(args: argparse.Namespace, *flags: str) -> Any:
    return running_server(f"--device={args.device}", "--drain-seconds=0", *flags, timeout=900)


def encoded(images: list[np.ndarray]) -> list[bytes]:
    codec = Codec(device="cpu")  # A context of this process could be counted as the server's.
    return [codec.encode(image) for image in images]


def whole_server(args: argparse.Namespace) -> dict[str, Any]:
    image, small = photograph(*args.size), [photograph(512, 768, seed) for seed in range(4)]
    tiff, files = deep_tiff(image), encoded(small) * (args.batch // 4)
    before = gpu_memory() if args.device == "gpu" else 0
    with serve(args) as server, Client(server.grpc) as client:
        footprint = gauge(server, args.device, before)
        time.sleep(IDLE_SECONDS)
        results: dict[str, Any] = {"at_rest_gb": gb(footprint())}
        check(np.abs(client.reconstruct(tiff).image[::97] * 255 - image[::97]).mean() < 10, "the reconstruction")
        check(np.abs(client.decompress(files)[-1] - small[-1].astype(int)).mean() < 10, "a decoded image")
        results["reconstruct_seconds"] = spread(seconds(lambda: client.reconstruct(tiff), runs=args.runs))
        results["decompress_seconds"] = spread(seconds(lambda: client.decompress(files), runs=args.runs))
        client.compress(tiff)
        client.read_tiffs([tiff] * 3)
        client.read_frames([make_clip(0, 720, 2)], [[3, 11]])
        if hasattr(client, "read_images"):  # Version 0.1.0 has no such model.
            client.read_images([tiff, *files], (224, 224))
        results["after_requests_gb"] = gb(footprint())
        time.sleep(IDLE_SECONDS)
        return results | {"idle_again_gb": gb(footprint())}


def single_files(args: argparse.Namespace, server: RunningServer, model: str, file: bytes) -> dict[str, Any]:
    inputs, loads = {"encoded": np.frombuffer(file, np.uint8)[None]}, [("grpc", CALLERS)]
    return next(perf.sweep(server, require(args.install), model, inputs, loads, 6))


def behind_decompress(args: argparse.Namespace) -> dict[str, Any]:
    with serve(args, "--models=decompress", f"--extra-models={args.repository}") as server:
        return single_files(args, server, "behind_decompress", *encoded([photograph(args.side, args.side)]))


def on_release(args: argparse.Namespace, measure: Callable[..., Any], *flags: str) -> Any:
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [sys.executable, "-P", RELEASE_RUNNER, *sys.argv[1:], *flags, "--only", measure.__name__, answer.name]
        paths = os.pathsep.join([str(args.release), str(args.release / "client"), os.environ.get("PYTHONPATH", "")])
        subprocess.run(command, cwd=args.release, env=os.environ | {"PYTHONPATH": paths}, check=True)
        return json.load(answer)


def classifier(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    from benchmarks.serving import networks

    images = [photograph(args.side, args.side, seed) for seed in range(4)]
    files = encoded(images) * (args.batch // 4)
    Image.fromarray(images[0]).save(jpeg := io.BytesIO(), "JPEG", quality=75)
    mine, by_hand = networks.write_classifiers(scratch, args.device, args.batch, args.side)

    def rate(work: Callable[[], object], callers: int = 1) -> dict[str, float]:
        with ThreadPoolExecutor(callers) as pool:
            times = seconds(lambda: list(pool.map(lambda _: work(), range(CALLS_A_RUN))), runs=args.runs)
        return spread([CALLS_A_RUN * len(files) / took for took in times])

    flags = ("--models=decompress", f"--extra-models={mine}", f"--extra-models={by_hand}")
    with serve(args, *flags) as server, Client(server.grpc) as client:
        served = client.predict("classifier", files)["logits"]
        results = {
            "batches, images a second": rate(lambda: client.predict("classifier", files)),
            "batches from three callers": rate(lambda: client.predict("classifier", files), 3),
            "single files": single_files(args, server, "classifier", files[0]),
            "single files behind decompress": single_files(args, server, "behind_decompress", files[0]),
            "single JPEGs behind stock DALI": single_files(args, server, "behind_dali", jpeg.getvalue()),
        }
    if args.release:
        shutil.rmtree(by_hand / "behind_dali")
        results["single files, 0.1.0"] = on_release(args, behind_decompress, f"--repository={by_hand}")
    in_process = networks.in_process(mine, args.device, args.side)
    check(np.abs(in_process(files) - served).max() <= 0.02 * np.abs(served).max(), "the served answer")
    return results | {"batches in process, images a second": rate(lambda: in_process(files))}


def large_images(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    from benchmarks.serving import networks

    image, before = photograph(*args.size), gpu_memory() if args.device == "gpu" else 0
    files, models = [deep_tiff(image)] * 3, networks.write_band_means(scratch, args.size)
    with (
        serve(args, "--models=inspect", f"--extra-models={models}") as server,
        Client(server.grpc) as client,
        sampling(gauge(server, args.device, before), 0.005) as footprints,
    ):
        means = client.predict("band_means", files)["means"]
        times = seconds(lambda: client.predict("band_means", files), runs=args.runs, warmup=0)
    check(np.abs(means - image[::7, ::7].mean((0, 1)) / 255).max() < 1e-2, "the answer")
    return {"peak_gb": gb(max(footprints)), "seconds": spread(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="gpu")
    parser.add_argument("--release", type=lambda text: Path(text).resolve(), metavar="DIR")
    parser.add_argument("--install", action="store_true", help="fetch perf_analyzer if none runs here")
    parser.add_argument("--size", type=int, nargs=2, default=(5000, 10000), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--side", type=int, default=224, help="of the classifier's images")
    parser.add_argument("--batch", type=int, default=256, help="a multiple of 4")
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--repository", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        measure = {each.__name__: each for each in (whole_server, behind_decompress)}[args.only[0]]
        Path(args.only[1]).write_text(json.dumps(measure(args)))
        return
    if not set(args.parts) <= set(PARTS):
        parser.error(f"the parts are {PARTS}")
    results = {part: {"device": args.device, "size": args.size, "batch": args.batch} for part in args.parts}
    with tempfile.TemporaryDirectory() as scratch:
        cases = [
            ("server", "server", lambda: whole_server(args)),
            *[("server", "server, 0.1.0", lambda: on_release(args, whole_server))] * bool(args.release),
            ("large", "three large TIFFs into a user's model", lambda: large_images(args, Path(scratch))),
            ("classifier", "classifier", lambda: classifier(args, Path(scratch))),  # last: it starts CUDA here
        ]
        for part, name, measure in cases:
            if part in args.parts:
                results[part][name] = measure()
                print(f"{name}: {results[part][name]}", flush=True)
                save(f"serving-{part}", results[part])


if __name__ == "__main__":
    main()
