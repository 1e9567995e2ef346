"""Time and memory through Triton: three huge TIFFs, a user's model behind them, and the codec.

    python -m benchmarks.serving [tiff] [codec] [--requests 50] [--height 5000 --width 10000]

GPU memory is NVML's reading for the whole device, so nothing else may use it meanwhile. A footprint is all that the
server holds: every process's CUDA context, the pool and load-time buffers. Without a GPU, memory is the host's.
"""

import argparse
import functools
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc

from benchmarks.measure import save, seconds, spread
from benchmarks.serving_inputs import deep_tiff, photograph
from benchmarks.serving_memory import gpu_bytes, host_bytes, shared_bytes
from benchmarks.tiff import result_and_peak
from examples import user_model
from unspool import Codec
from unspool.devices import resolve_device, to_host
from unspool.serving.background import RunningServer, running_server
from unspool_client import Client

GPU_POOL = 1_900_000_000
KODAK = (512, 768)
Case = tuple[str, Callable[[], dict[str, Any]]]


def gb(size: float) -> float:
    return round(size / 1e9, 3)


def check(right: Any, what: str) -> None:
    if not right:
        raise ValueError(f"{what} is wrong")


def plain_call(triton: Any, model: str, name: str, file: bytes, output: str) -> np.ndarray:
    data = np.frombuffer(file, np.uint8)[None]
    tensor = tritonclient.grpc.InferInput(name, data.shape, "UINT8").set_data_from_numpy(data)
    return triton.infer(model, [tensor], outputs=[tritonclient.grpc.InferRequestedOutput(output)]).as_numpy(output)


class Bench:
    def __init__(self, server: RunningServer, device: str, empty_gpu: int, images: list[np.ndarray]) -> None:
        self.server, self.device, self.empty_gpu, self.images = server, device, empty_gpu, images
        self.triton = tritonclient.grpc.InferenceServerClient(server.grpc)
        self.idle = self.footprint()

    @functools.cached_property
    def tiffs(self) -> list[bytes]:
        return [deep_tiff(image) for image in self.images]

    def footprint(self) -> int:
        if self.device == "gpu":
            return gpu_bytes() - self.empty_gpu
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

    def at_rest(self) -> dict[str, Any]:
        pool = GPU_POOL * (self.device == "gpu")
        return {"footprint_gb": gb(self.idle), "pool_gb": gb(pool), "host_gb": gb(host_bytes(self.server))}

    def read_tiffs(self, requests: int) -> dict[str, Any]:
        with Client(self.server.grpc) as client:
            read = functools.partial(client.read_tiffs, self.tiffs)
            out, memory = self.watched(read, self.idle)
            first, before = self.footprint(), self.totals("tiff_to_tensor")
            out[:] = 0
            times = seconds(lambda: read(out=out), runs=requests - 1, warmup=0)
            count, _, *stages = self.totals("tiff_to_tensor") - before
            for tensor, image in zip(out, self.images, strict=True):
                check(np.abs(tensor[:, ::97].transpose(1, 2, 0) - image[::97] / 255).max() < 1e-6, "the tensor")
            return memory | {
                "requests": requests,
                "growth_gb": gb(self.footprint() - first),
                "warm_seconds": spread(times),
                "seconds_in_triton": dict(
                    zip(("input", "model", "output"), (np.round(stages / count / 1e9, 3)).tolist(), strict=True)
                ),
                "host_gb": gb(host_bytes(self.server)),
                "shared_memory_gb": gb(shared_bytes(self.server)),
            }

    def ensemble(self) -> dict[str, Any]:
        start = time.perf_counter()
        means, memory = self.watched(lambda: user_model.band_means(self.server.grpc, self.tiffs), self.idle)
        took = time.perf_counter() - start
        check(np.abs(means - [image.mean(0).mean(0) / 255 for image in self.images]).max() < 1e-3, "the answer")
        with_pool = round(memory["added_gb"] + self.at_rest()["pool_gb"], 3)
        return memory | {"added_and_pool_gb": with_pool, "seconds": round(took, 2), "answer_bytes": means.nbytes}

    def dali_model(self) -> dict[str, Any]:
        def decode_in_turn() -> None:
            for file, image in zip(self.tiffs, self.images, strict=True):
                (pixels,) = plain_call(self.triton, "normalize", "file", file, "pixels")
                check(np.abs(pixels[::97] - image[::97] / 255).max() < 1e-6, "the DALI model's output")

        return self.watched(decode_in_turn)[1]

    def reconstruct(self) -> dict[str, Any]:
        with Client(self.server.grpc) as client:
            result, memory = self.watched(lambda: client.reconstruct(self.tiffs[0]))
            times = seconds(lambda: client.reconstruct(self.tiffs[0]), runs=2, warmup=0)
        psnr = -10 * np.log10(np.mean((result.image[::7] - self.images[0][::7] / 255) ** 2))
        return memory | {"warm_seconds": spread(times), "psnr": round(float(psnr), 2)}

    def decompress(self) -> dict[str, Any]:
        codec, count = Codec(device=self.device), 256 if self.device == "gpu" else 8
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
            return plain_call(self.triton, "decompress", "encoded", file, "image_u8")[0]

        quarters = [files[start : start + count // 4] for start in range(0, count, count // 4)]
        with Client(self.server.grpc) as client, ThreadPoolExecutor(32) as threads:
            return {
                "in process, pixels left on the device": rate(lambda: codec.decode_batch(files)),
                "one file a request, in turn": rate(lambda: list(map(singly, files))),
                "one file a request, 32 at once": rate(lambda: list(threads.map(singly, files))),
                "Client, four batches at once": rate(lambda: list(threads.map(client.decompress, quarters))[-1]),
            }


def cases(args: argparse.Namespace) -> Iterator[Case]:
    device = resolve_device(args.device)
    empty_gpu = gpu_bytes() if device == "gpu" else 0
    images = [photograph(args.height, args.width, seed) for seed in range(3)]
    serve = functools.partial(running_server, f"--device={device}", f"--gpu-pool={GPU_POOL}")
    if "tiff" in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            user_model.write_repository(Path(scratch, "models"))
            with serve("--models=tiff_to_tensor", f"--extra-models={scratch}/models") as server:
                bench = Bench(server, device, empty_gpu, images)
                yield "server for TIFFs, at rest", bench.at_rest
                yield "tiff_to_tensor", lambda: bench.read_tiffs(args.requests)
                yield "user's model in an ensemble", bench.ensemble
    if "codec" in args.parts:
        with serve() as server:
            bench = Bench(server, device, empty_gpu, images)
            yield "server with every model, at rest", bench.at_rest
            yield "reconstruct's DALI model", bench.dali_model
            yield "reconstruct", bench.reconstruct
            yield "decompress", bench.decompress  # last, because it gives this process a CUDA context


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["tiff", "codec"])
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--requests", type=int, default=8, help="of tiff_to_tensor, to show any growth")
    parser.add_argument("--height", type=int, default=5000)
    parser.add_argument("--width", type=int, default=10000)
    args = parser.parse_args()
    if not set(args.parts) <= {"tiff", "codec"} or args.requests < 2:
        parser.error("the parts are tiff and codec, and --requests is at least 2")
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
