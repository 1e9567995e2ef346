"""Time and memory through Triton: three huge TIFFs, a user's model behind them, and the codec.

    python -m benchmarks.serving.footprint [tiff] [reconstruct] [decompress] [--requests 50]
        [--height 5000 --width 10000]

A footprint is all the GPU memory that the server holds: every process's CUDA context, the pool and load-time buffers.
Without a GPU, memory is the host's. Each call is given one file three times.
"""

import argparse
import contextlib
import functools
import math
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc

from benchmarks.inputs import deep_tiff, photograph
from benchmarks.measure import check, gpu_memory, save, seconds, spread
from benchmarks.serving.calls import infer, rows
from benchmarks.serving.memory import gpu_gauge, host_bytes, shared_bytes
from benchmarks.tiff.large import result_and_peak
from examples import user_model
from unspool import Codec
from unspool.common.devices import resolve_device, to_host
from unspool.serving.background import RunningServer, running_server
from unspool_client import Client
from unspool_client.regions import Region
from unspool_client.transport import Call

GPU_POOL = 1_900_000_000
PARTS = ("tiff", "reconstruct", "decompress")
KODAK = (512, 768)
Case = tuple[str, Callable[[], dict[str, Any]]]


def gb(size: float) -> float:
    return round(size / 1e9, 3)


class Bench:
    def __init__(self, server: RunningServer, device: str, empty_gpu: int, image: np.ndarray, file: bytes) -> None:
        self.server, self.device, self.image, self.tiffs = server, device, image, [file] * 3
        self.footprint = gpu_gauge(server, empty_gpu) if device == "gpu" else self.host_footprint
        self.triton = tritonclient.grpc.InferenceServerClient(server.grpc)
        self.idle = self.footprint()

    def host_footprint(self) -> int:
        return host_bytes(self.server) + shared_bytes(self.server)

    def watched(self, work: Callable[[], Any], before: int | None = None) -> tuple[Any, dict[str, float]]:
        before = self.footprint() if before is None else before
        result, peak = result_and_peak(work, self.footprint)
        return result, {"added_gb": gb(peak - before), "peak_footprint_gb": gb(peak)}

    def totals(self, model: str) -> np.ndarray:
        """Requests, batches, and the nanoseconds that Triton spent taking inputs, running and returning outputs."""
        time.sleep(0.2)  # Triton counts a request after answering it.
        (found,) = self.triton.get_inference_statistics(model).model_stats
        stages = [getattr(found.inference_stats, f"compute_{stage}").ns for stage in ("input", "infer", "output")]
        return np.array([found.inference_stats.success.count, found.execution_count, *stages])

    @contextlib.contextmanager
    def shared_call(
        self, model: str, inputs: dict[str, Any], output: str, shape: tuple[int, ...]
    ) -> Iterator[Callable[[], np.ndarray]]:
        """A call to a model that `Client` has no method for. The first input is a list of files."""
        name, files = next(iter(inputs.items()))
        regions = {name: Region(sum(map(len, files))), output: Region(4 * math.prod(shape))}
        for file in files:
            regions[name].memory.write(file)
        for region in regions.values():
            self.triton.register_system_shared_memory(region.name, region.key, region.size)
            region.unlink()
        call = Call(
            model, inputs | {name: regions[name].view((len(files), len(files[0])), np.uint8)}, [output], regions, {}
        )

        def send() -> np.ndarray:
            self.triton.infer(model, **call.tensors(tritonclient.grpc))
            return regions[output].view(shape, np.float32)

        yield send
        self.triton.unregister_system_shared_memory()

    def at_rest(self) -> dict[str, Any]:
        pool = GPU_POOL * (self.device == "gpu")
        return {"footprint_gb": gb(self.idle), "pool_gb": gb(pool), "host_gb": gb(host_bytes(self.server))}

    def read_tiffs(self, requests: int) -> dict[str, Any]:
        with Client(self.server.grpc) as client:
            read = functools.partial(client.read_tiffs, self.tiffs)
            out, memory = self.watched(read, self.idle)
            first, before = self.footprint(), self.totals("tiff_to_tensor")
            out[:, :, ::97] = 0
            times = seconds(lambda: read(out=out), runs=requests - 1, warmup=0)
            count, _, *stages = self.totals("tiff_to_tensor") - before
            check(np.abs(out[:, :, ::97].transpose(0, 2, 3, 1) - self.image[::97] / 255).max() < 1e-6, "the tensor")
            return memory | {
                "requests": requests,
                "growth_gb": gb(self.footprint() - first),
                "warm_seconds": spread(times),
                "first_warm_seconds": round(times[0], 2),
                "seconds_in_triton": dict(
                    zip(("input", "model", "output"), (np.round(stages / count / 1e9, 3)).tolist(), strict=True)
                ),
                "host_gb": gb(host_bytes(self.server)),
                "shared_memory_gb": gb(shared_bytes(self.server)),
            }

    def ensemble(self) -> dict[str, Any]:
        start = time.perf_counter()
        inputs = {"encoded": self.tiffs, "length": np.full((3, 1), len(self.tiffs[0]), np.int64)}
        with self.shared_call("tiff_band_means", inputs, "means", (3, 3)) as call:
            means, memory = self.watched(call, self.idle)
        took = time.perf_counter() - start
        check(np.abs(means - self.image[::7, ::7].mean((0, 1)) / 255).max() < 1e-2, "the answer")
        with_pool = round(memory["added_gb"] + self.at_rest()["pool_gb"], 3)
        return memory | {"added_and_pool_gb": with_pool, "seconds": round(took, 2), "answer_bytes": means.nbytes}

    def dali_model(self) -> dict[str, Any]:
        with self.shared_call("normalize", {"file": self.tiffs[:1]}, "pixels", self.image.shape) as call:
            (*_, pixels), memory = self.watched(lambda: [call() for _ in self.tiffs])
        check(np.abs(pixels[::97] - self.image[::97] / 255).max() < 1e-6, "the DALI model's output")
        return memory

    def reconstruct(self) -> dict[str, Any]:
        with Client(self.server.grpc) as client:
            result, memory = self.watched(lambda: client.reconstruct(self.tiffs[0]))
            times = seconds(lambda: client.reconstruct(self.tiffs[0]), runs=1, warmup=0)
        psnr = -10 * np.log10(np.mean((result.image[::97] - self.image[::97] / 255) ** 2))
        return memory | {"warm_seconds": spread(times), "psnr": round(float(psnr), 2)}

    def decompress(self) -> Iterator[Case]:
        codec, count = Codec(device=self.device), 128 if self.device == "gpu" else 8
        files = [codec.encode(photograph(*KODAK, seed)) for seed in range(count)]
        expected = to_host(codec.decode(files[-1])).astype(int)

        def rate(work: Callable[[], list[Any]]) -> dict[str, Any]:
            check(np.abs(to_host(work()[-1]) - expected).max() <= 1, "a decoded image")
            before = self.totals("decompress")
            times = seconds(work, runs=3)
            requests, batches, *_ = self.totals("decompress") - before
            merged = {"requests_a_batch": round(requests / batches, 1)} if batches else {}
            return {"mp_per_second": spread([count * np.prod(KODAK) / 1e6 / time for time in times])} | merged

        def singly(file: bytes) -> np.ndarray:
            return infer(self.triton, "decompress", rows(file), "image_u8")["image_u8"][0]

        quarters = [files[start : start + count // 4] for start in range(0, count, count // 4)]
        with Client(self.server.grpc) as client, ThreadPoolExecutor(32) as threads:
            ways: dict[str, Callable[[], list[Any]]] = {
                "in process, pixels left on the device": lambda: codec.decode_batch(files),
                "one file a request, in turn": lambda: list(map(singly, files)),
                "one file a request, 32 at once": lambda: list(threads.map(singly, files)),
                "Client, four batches at once": lambda: list(threads.map(client.decompress, quarters))[-1],
            }
            for name, work in ways.items():
                yield f"decompress: {name}", functools.partial(rate, work)


def cases(args: argparse.Namespace) -> Iterator[Case]:
    device = resolve_device(args.device)
    empty_gpu = gpu_memory() if device == "gpu" else 0
    image = photograph(*((args.height, args.width) if set(args.parts) != {"decompress"} else KODAK))
    file = deep_tiff(image)
    serve = functools.partial(running_server, f"--device={device}", f"--gpu-pool={GPU_POOL}", "--drain-seconds=0")
    if "tiff" in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            user_model.write_repository(Path(scratch, "models"))
            with serve("--models=tiff_to_tensor", f"--extra-models={scratch}/models") as server:
                bench = Bench(server, device, empty_gpu, image, file)
                yield "server for TIFFs, at rest", bench.at_rest
                yield "tiff_to_tensor", lambda: bench.read_tiffs(args.requests)
                yield "user's model in an ensemble", bench.ensemble
    if "reconstruct" in args.parts:
        with serve() as server:
            bench = Bench(server, device, empty_gpu, image, file)
            yield "server with every model, at rest", bench.at_rest
            yield "reconstruct's DALI model", bench.dali_model
            yield "reconstruct", bench.reconstruct
    if "decompress" in args.parts:  # last, because it gives this process a CUDA context
        with serve("--models=decompress") as server:
            yield from Bench(server, device, empty_gpu, image, file).decompress()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--requests", type=int, default=6, help="of tiff_to_tensor, to show any growth")
    parser.add_argument("--height", type=int, default=5000)
    parser.add_argument("--width", type=int, default=10000)
    args = parser.parse_args()
    if not set(args.parts) <= set(PARTS) or args.requests < 2:
        parser.error(f"the parts are {PARTS}, and --requests is at least 2")
    results: dict[str, Any] = {"device": resolve_device(args.device), "height": args.height, "width": args.width}
    for name, measure in cases(args):
        try:
            results[name] = measure()
        except Exception as error:
            traceback.print_exc()
            results[name] = {"error": repr(error)[:300]}
        print(f"{name}: {results[name]}", flush=True)
        save("-".join(["serving", *args.parts * (len(args.parts) == 1)]), results)


if __name__ == "__main__":
    main()
