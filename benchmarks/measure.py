"""Timing, memory and result files, shared by the benchmarks."""

import datetime
import functools
import importlib.metadata
import json
import os
import platform
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from unspool.common.cores import core_count
from unspool.common.devices import gpu_count

RESULTS = Path(os.environ.get("UNSPOOL_BENCH_RESULTS", Path(__file__).parent / "results"))
LIBRARIES = (
    "numpy",
    "numba",
    "onnxruntime",
    "cupy",
    "tensorrt",
    "nvidia-dali",
    "torch",
    "compressai",
    "av",
    "pynvvideo",
)


def check(right: Any, what: str) -> None:
    if not right:
        raise ValueError(f"{what} is wrong")


def levels_apart(first: np.ndarray, second: np.ndarray) -> float:
    """The largest difference in 8-bit levels, between integer images or floats in 0..1."""
    first, second = (a if a.dtype.kind == "f" else a / np.iinfo(a.dtype).max for a in (first, second))
    check(first.shape == second.shape, "the shape")
    return round(np.abs(first - second).max() * 255, 3)


def spread(values: Sequence[float]) -> dict[str, float]:
    low, median, high = (float(f"{value:.4g}") for value in np.percentile(values, [25, 50, 75]))
    return {"median": median, "q1": low, "q3": high, "runs": len(values)}


def seconds(work: Callable[[], object], *, runs: int, warmup: int = 1) -> list[float]:
    """Wall-clock time of each call. `work` must wait for the GPU itself."""
    times = []
    for _ in range(warmup + runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times[warmup:]


def gpu_memory(pids: Collection[int] = ()) -> int:
    """Bytes that NVML charges to these processes, or this one. In a container that hides them, the whole GPU's."""
    import pynvml

    pynvml.nvmlInit()
    handle, wanted = pynvml.nvmlDeviceGetHandleByIndex(0), pids or [os.getpid()]
    used = [one.usedGpuMemory for one in pynvml.nvmlDeviceGetComputeRunningProcesses(handle) if one.pid in wanted]
    return sum(used) if used and all(used) else pynvml.nvmlDeviceGetMemoryInfo(handle).used


def megabytes(device: str) -> tuple[float, float]:
    """In use on the host and on the GPU."""
    gpu = gpu_memory() if device == "gpu" else 0
    return round(psutil.Process().memory_info().rss / 1e6, 1), round(gpu / 1e6, 1)


@contextmanager
def sampling(probe: Callable[[], Any], interval: float) -> Iterator[list[Any]]:
    samples, done = [probe()], threading.Event()

    def watch() -> None:
        while not done.wait(interval):
            samples.append(probe())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


@functools.cache
def machine() -> dict[str, Any]:
    gpu = None
    if gpu_count():
        import pynvml

        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
    cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in importlib.metadata.distributions()
    }
    return {
        "gpu": gpu,
        "cpu": cpu.partition(":")[2].strip(),
        "cores": core_count(),
        "python": platform.python_version(),
        "versions": {name: version for name, version in sorted(installed.items()) if name.startswith(LIBRARIES)},
    }


def save(name: str, results: dict[str, Any]) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    record = {"date": datetime.date.today().isoformat(), "machine": machine(), "results": results}
    (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
