"""Three huge 16-bit RGB TIFFs to one normalized tensor: `read_tiffs` beside stock DALI, fused and unfused.

    python -m benchmarks.tiff.large [inputs] [--height 5000 --width 10000]

The inputs are kept under $TMPDIR for the next run, and `inputs` only writes them. Each call is given one file three
times, as bytes in host memory. GPU peaks are NVML's used memory above an idle CUDA context, result included. CPU peaks
are the whole process's resident memory. Each reader has its own process, so that none inherits another's pools.
"""

import argparse
import gc
import importlib
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tifffile

import unspool
from benchmarks.measure import gpu_memory, sampling, save, seconds, spread
from unspool.common.cores import core_count
from unspool.common.devices import array_module, gpu_count, to_host

LAYOUTS: dict[str, dict[str, Any]] = {
    "uncompressed": {"rowsperstrip": 16},
    "one strip": {"rowsperstrip": 2**31},
    "LZW strips": {"compression": "lzw", "predictor": True, "rowsperstrip": 16},
    "Deflate tiles": {"compression": "zlib", "predictor": True, "tile": (256, 256)},
}
FILES, PREFETCHED_CALLS = 3, 6
CHECKED_ROWS = slice(None, None, 397)


def cached_inputs(height: int = 5000, width: int = 10000) -> Path:
    folder = Path(tempfile.gettempdir()) / f"unspool-tiff-benchmark-{height}x{width}"
    if not (folder / "complete").exists():
        folder.mkdir(exist_ok=True)
        write_inputs(folder, height, width)
        (folder / "complete").touch()
    return folder


def write_inputs(folder: Path, height: int, width: int) -> None:
    """A photograph, repeated, with sensor-like noise in the low byte."""
    from skimage.data import astronaut

    image = np.tile(astronaut().astype(np.uint16) << 8, (-(-height // 512), -(-width // 512), 1))[:height, :width]
    image = image + np.random.default_rng(0).integers(0, 256, image.shape, np.uint8)
    np.save(folder / "expected.npy", image[CHECKED_ROWS].transpose(2, 0, 1) / np.float32(65535))
    for layout, options in LAYOUTS.items():
        tifffile.imwrite(folder / layout, image, photometric="rgb", maxworkers=core_count(), **options)


def stock_reader(device: str, dynamic: bool) -> Callable[[list[np.ndarray]], Any]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(
        batch_size=1,
        num_threads=core_count(),
        device_id=0 if device == "gpu" else None,
        prefetch_queue_depth=1,
        exec_dynamic=dynamic,
    )
    def stock() -> Any:
        images = []
        for index in range(FILES):
            encoded = fn.external_source(name=f"file{index}", no_copy=True)
            image = fn.decoders.image(encoded, device="mixed" if device == "gpu" else "cpu", dtype=types.UINT16)
            images.append(fn.cast(fn.transpose(image, perm=[2, 0, 1]), dtype=types.FLOAT) / 65535)
        return fn.stack(*images)

    pipeline = stock()
    return lambda files: pipeline.run(**{f"file{index}": [file] for index, file in enumerate(files)})[0][0]


def fused_reader(device: str, prefetched: list[np.ndarray] | None) -> Callable[[list[np.ndarray]], Any]:
    """DALI at its best: the files as one batch, and one operator for the transposing, casting and scaling.

    Given the files beforehand, it decodes them for the next call during this one.
    """
    from nvidia.dali import fn, pipeline_def, types

    gpu, depth = 0 if device == "gpu" else None, 2 if prefetched else 1

    @pipeline_def(
        batch_size=FILES, num_threads=core_count(), device_id=gpu, prefetch_queue_depth=depth, exec_dynamic=True
    )
    def fused() -> Any:
        encoded = fn.external_source((lambda: prefetched) if prefetched else None, name="files", no_copy=True)
        images = fn.decoders.image(encoded, device="mixed" if device == "gpu" else "cpu", dtype=types.UINT16)
        return fn.crop_mirror_normalize(images, std=65535.0, dtype=types.FLOAT, output_layout="CHW")

    pipeline = fused()
    return lambda files: (pipeline.run() if prefetched else pipeline.run(files=files))[0]


def memory_gauge(device: str) -> Callable[[], int]:
    if device == "cpu":
        process = psutil.Process()
        return lambda: process.memory_info().rss
    import cupy

    cupy.cuda.runtime.free(0)  # creates the context
    idle = gpu_memory()
    return lambda: gpu_memory() - idle


def result_and_peak(work: Callable[[], Any], gauge: Callable[[], int]) -> tuple[Any, int]:
    with sampling(gauge, 0.005) as readings:
        return work(), max(*readings, gauge())


def release_pools(device: str, reader: str) -> None:
    gc.collect()
    if device == "gpu":
        array_module("gpu").get_default_memory_pool().free_all_blocks()
        if reader != "unspool":
            from nvidia.dali import backend

            backend.ReleaseUnusedMemory()


@cache
def file_bytes(path: Path) -> np.ndarray:
    return np.fromfile(path, np.uint8)


def measure_case(
    folder: Path, device: str, reader: str, variant: str, layout: str, gauge: Callable[[], int], runs: int
) -> dict[str, Any]:
    dtype: Any = variant.split()[0]
    files: list[Any] = [folder / layout if "paths" in variant else file_bytes(folder / layout)] * FILES
    read: Callable[[Any], Any]
    if reader == "unspool":
        read = partial(unspool.read_tiffs, dtype=dtype, device=device)
    elif "fused" in reader:
        read = fused_reader(device, files if "prefetching" in reader else None)
    else:
        read = stock_reader(device, dynamic=reader == "stock dynamic")

    def work() -> Any:
        result = read(files)
        if device == "gpu":
            array_module("gpu").cuda.Device().synchronize()
        return result

    start = time.perf_counter()
    result, peak = result_and_peak(work, gauge)
    first = time.perf_counter() - start
    xp, expected = array_module("gpu" if device == "gpu" else "cpu"), np.load(folder / "expected.npy")
    images = [xp.asarray(result[index]) for index in range(FILES)] if "fused" in reader else xp.asarray(result)
    error = max(np.abs(to_host(image[:, CHECKED_ROWS]) - expected).max() for image in images)
    result_bytes = sum(image.nbytes for image in images)
    del result, images
    # A pipeline that prefetches answers in bursts, so it is timed on what it sustains.
    calls = PREFETCHED_CALLS if "prefetching" in reader else 1
    warmup = 2 * calls if runs else 0  # A pool goes on growing after the first call.
    times = np.reshape(seconds(work, runs=runs * calls, warmup=warmup), (runs, calls)).mean(1).tolist() or [first]
    peak = max(peak, gauge())  # GPU pools keep whatever the later calls added
    if device == "gpu" and peak < result_bytes:
        raise ValueError("the peak is below the result's size, so NVML's first GPU is not the one in use")
    if not error < (1e-3 if dtype == "float16" else 1e-6):
        raise ValueError(f"the result is wrong by {error}")
    return {
        "peak_gb": round(peak / 1e9, 3),
        "inputs_in_memory_gb": 0 if "paths" in variant else round((folder / layout).stat().st_size / 1e9, 3),
        "result_gb": round(result_bytes / 1e9, 3),
        "ms": spread([1000 * each for each in times]),
    }


def import_libraries(device: str, reader: str) -> None:
    importlib.import_module("unspool.tiff" if reader == "unspool" else "nvidia.dali")
    importlib.import_module("cupy" if device == "gpu" else "numpy")


def measure_reader(folder: Path, device: str, reader: str, cases: list[tuple[str, str]], runs: int) -> list[dict]:
    gauge = memory_gauge(device)
    rows: list[dict] = []
    for variant, layout in cases:
        if rows and rows[-1]["layout"] != layout:
            file_bytes.cache_clear()
        row = {"device": device, "reader": reader, "variant": variant, "layout": layout}
        try:
            rows.append(row | measure_case(folder, device, reader, variant, layout, gauge, runs))
        except Exception as error:
            rows.append(row | {"error": repr(error)[:300]})
        print(rows[-1], flush=True)
        release_pools(device, reader)
    return rows


def jobs() -> list[tuple[str, str, list[tuple[str, str]], int]]:
    """Device, reader, cases and timed runs. With a GPU, the CPU gets one cold call, for its memory."""
    device = "gpu" if gpu_count() else "cpu"
    float32 = [("float32", layout) for layout in LAYOUTS]
    both = [(variant, layout) for layout in LAYOUTS for variant in ("float32", "float16")]
    compared = [case for case in float32 if case[1] != "one strip"]
    listed = [
        (device, "stock dynamic", compared, 5),
        (device, "stock fused", compared, 5),
        (device, "stock fused, prefetching", compared, 5),
        (device, "unspool", [*both, ("float32 from paths", "uncompressed")], 5),
        (device, "stock legacy", float32[:1], 3),
    ]
    return [*listed, ("cpu", "unspool", float32[1::2], 0)] if device == "gpu" else listed


def print_table(rows: list[dict]) -> None:
    stock = {(r["device"], r["layout"]): r["ms"]["median"] for r in rows if r["reader"] == "stock fused" and "ms" in r}
    print(f"{'':42}{'layout':15}{'peak GB':>8}{'beyond':>8}{'ms':>8}{'x fused':>9}")
    for row in rows:
        label = f"{row['device']} {row['reader']} {row['variant']}"
        if "error" in row:
            print(f"{label:42}{row['layout']:15}{row['error']}")
            continue
        beyond = row["peak_gb"] - row["result_gb"] - row["inputs_in_memory_gb"] * (row["device"] == "cpu")
        ms = row["ms"]["median"]
        ratio = f"{stock[key] / ms:.1f}" if (key := (row["device"], row["layout"])) in stock else ""
        print(f"{label:42}{row['layout']:15}{row['peak_gb']:8.2f}{beyond:8.2f}{ms:8.0f}{ratio:>9}")
    print("beyond: the peak less the result and, on the CPU, the inputs held in memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--height", type=int, default=5000)
    parser.add_argument("--width", type=int, default=10000)
    parser.add_argument("only", nargs="?", choices=["inputs"])
    args = parser.parse_args()
    folder = cached_inputs(args.height, args.width)
    if args.only:
        return
    rows = []
    listed = jobs()
    processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in listed]
    # They import side by side, and then run one at a time.
    wait([process.submit(import_libraries, *job[:2]) for process, job in zip(processes, listed, strict=True)])
    for process, (device, reader, cases, runs) in zip(processes, listed, strict=True):
        with process:
            try:
                rows += process.submit(measure_reader, folder, device, reader, cases, runs).result()
            except Exception as error:
                rows.append({"device": device, "reader": reader, "variant": "", "layout": "", "error": repr(error)})
    save("tiff", {"files": FILES, "height": args.height, "width": args.width, "layouts": LAYOUTS, "cases": rows})
    print_table(rows)


if __name__ == "__main__":
    main()
