"""Three huge 16-bit RGB TIFFs to one normalized tensor: `read_tiffs` beside the stock DALI pipeline.

    python -m benchmarks.tiff [--height 5000 --width 10000]

Each call is given one file three times, as bytes in host memory. GPU peaks are NVML's used memory above an idle CUDA
context, result included, so nothing else may use the GPU meanwhile. CPU peaks are the whole process's resident memory.
Each reader has its own process, so that none inherits another's pools. "DALI bands" streams `read_tiffs`' bands through
DALI's decoder, with no check for damage.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tifffile

import unspool
from benchmarks.measure import save, seconds, spread
from benchmarks.tiff_dali_bands import DaliBands
from unspool.devices import array_module, gpu_count, to_host

LAYOUTS: dict[str, dict[str, Any]] = {
    "uncompressed": {"rowsperstrip": 16},
    "one strip": {"rowsperstrip": 2**31},
    "LZW strips": {"compression": "lzw", "predictor": True, "rowsperstrip": 16},
    "Deflate tiles": {"compression": "zlib", "predictor": True, "tile": (256, 256)},
}
FILES = 3
CHECKED_ROWS = slice(None, None, 97)


def write_inputs(folder: Path, height: int, width: int) -> None:
    """A photograph, repeated, with sensor-like noise in the low byte."""
    from skimage.data import astronaut

    image = np.tile(astronaut().astype(np.uint16) << 8, (-(-height // 512), -(-width // 512), 1))[:height, :width]
    image = image + np.random.default_rng(0).integers(0, 256, image.shape, np.uint8)
    np.save(folder / "expected.npy", image[CHECKED_ROWS].transpose(2, 0, 1) / 65535)
    for layout, options in LAYOUTS.items():
        tifffile.imwrite(folder / layout, image, photometric="rgb", maxworkers=os.cpu_count(), **options)


def stock_reader(device: str, dynamic: bool) -> Callable[[list[np.ndarray]], Any]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(
        batch_size=1,
        num_threads=len(os.sched_getaffinity(0)),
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


def memory_gauge(device: str) -> Callable[[], int]:
    if device == "cpu":
        process = psutil.Process()
        return lambda: process.memory_info().rss
    import cupy
    import pynvml

    cupy.cuda.runtime.free(0)  # creates the context
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    return lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used - idle


def result_and_peak(work: Callable[[], Any], gauge: Callable[[], int]) -> tuple[Any, int]:
    readings, done = [gauge()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            readings.append(gauge())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return work(), max(*readings, gauge())
    finally:
        done.set()
        watcher.join()


def release_pools(device: str, reader: str) -> None:
    gc.collect()
    if device == "gpu":
        array_module("gpu").get_default_memory_pool().free_all_blocks()
        if reader != "unspool":
            from nvidia.dali import backend

            backend.ReleaseUnusedMemory()


def measure_case(
    folder: Path, device: str, reader: str, variant: str, layout: str, gauge: Callable[[], int], runs: int
) -> dict[str, Any]:
    dtype = variant.split()[0]
    files = [folder / layout if "paths" in variant else np.fromfile(folder / layout, np.uint8)] * FILES
    read: Callable[[Any], Any]
    if reader == "unspool":
        read = partial(unspool.read_tiffs, dtype=dtype, device=device)
    elif reader == "DALI bands":
        read = DaliBands(device)
    else:
        read = stock_reader(device, dynamic=reader == "stock dynamic")

    def work() -> Any:
        result = read(files)
        if device == "gpu":
            array_module("gpu").cuda.Device().synchronize()
        return result

    result, peak = result_and_peak(work, gauge)
    batch = array_module("gpu" if device == "gpu" else "cpu").asarray(result)
    error = np.abs(to_host(batch[:, :, CHECKED_ROWS]) - np.load(folder / "expected.npy")).max()
    result_bytes = batch.nbytes
    del result, batch
    times = seconds(work, runs=runs, warmup=0)
    peak = max(peak, gauge())  # GPU pools keep whatever the later calls added
    if device == "gpu" and peak < result_bytes:
        raise ValueError("the peak is below the result's size, so NVML's first GPU is not the one in use")
    if not error < (1e-3 if dtype == "float16" else 1e-6):
        raise ValueError(f"the result is wrong by {error}")
    return {
        "peak_gb": round(peak / 1e9, 3),
        "inputs_in_memory_gb": 0 if "paths" in variant else round((folder / layout).stat().st_size / 1e9, 3),
        "result_gb": round(result_bytes / 1e9, 3),
        "ms": spread([1000 * time for time in times]),
    }


def measure_reader(folder: Path, device: str, reader: str, cases: list[tuple[str, str]], runs: int) -> list[dict]:
    gauge = memory_gauge(device)
    rows = []
    for variant, layout in cases:
        row = {"device": device, "reader": reader, "variant": variant, "layout": layout}
        try:
            rows.append(row | measure_case(folder, device, reader, variant, layout, gauge, runs))
        except Exception as error:
            rows.append(row | {"error": repr(error)[:300]})
        print(rows[-1], flush=True)
        release_pools(device, reader)
    return rows


def jobs() -> list[tuple[str, str, list[tuple[str, str]], int]]:
    """Device, reader, cases and timed runs. With a GPU, the CPU is measured only for its memory."""
    device = "gpu" if gpu_count() else "cpu"
    every = [(variant, layout) for variant in ("float32", "float16", "float32 from paths") for layout in LAYOUTS]
    float32 = every[: len(LAYOUTS)]
    listed = [
        (device, "unspool", every, 5),
        (device, "stock dynamic", float32, 3),
        (device, "stock legacy", float32[:1], 3),
        (device, "DALI bands", float32, 3),
    ]
    return [*listed, ("cpu", "unspool", float32, 1)] if device == "gpu" else listed


def print_table(rows: list[dict]) -> None:
    stock = {
        (r["device"], r["layout"]): r["ms"]["median"] for r in rows if r["reader"] == "stock dynamic" and "ms" in r
    }
    print(f"{'':42}{'layout':15}{'peak GB':>8}{'beyond':>8}{'ms':>8}{'x stock':>9}")
    for row in rows:
        label = f"{row['device']} {row['reader']} {row['variant']}"
        if "error" in row:
            print(f"{label:42}{row['layout']:15}{row['error']}")
            continue
        beyond = row["peak_gb"] - row["result_gb"] - row["inputs_in_memory_gb"] * (row["device"] == "cpu")
        time = row["ms"]["median"]
        ratio = f"{stock[key] / time:.1f}" if (key := (row["device"], row["layout"])) in stock else ""
        print(f"{label:42}{row['layout']:15}{row['peak_gb']:8.2f}{beyond:8.2f}{time:8.0f}{ratio:>9}")
    print("beyond: the peak less the result and, on the CPU, the inputs held in memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--height", type=int, default=5000)
    parser.add_argument("--width", type=int, default=10000)
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), args.height, args.width)
        for device, reader, cases, runs in jobs():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    rows += process.submit(measure_reader, Path(folder), device, reader, cases, runs).result()
                except Exception as error:
                    rows.append({"device": device, "reader": reader, "variant": "", "layout": "", "error": repr(error)})
    save("tiff", {"files": FILES, "height": args.height, "width": args.width, "layouts": LAYOUTS, "cases": rows})
    print_table(rows)


if __name__ == "__main__":
    main()
