"""TIFFs as datasets hold them: many small files, a long stack, and regions of large tiled files.

    python -m benchmarks.tiff.datasets [small] [stack] [memory] [--device auto]

small   256 distinct 256x256 RGB 16-bit files in host memory become one normalized FP32 tensor. The peer is DALI's
        decoder and `crop_mirror_normalize`, prefetching, with a thread for each core.
stack   Pages of a 5,000-page file, each by a call of its own, beside `tifffile.imread(key=)`, in CPU time.
memory  The peak of a fresh process's resident memory during one call on the CPU, less the result.
"""

import argparse
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tifffile

import unspool
from benchmarks.measure import check, sampling, save, seconds, spread
from unspool.common.cores import core_count
from unspool.common.devices import resolve_device, to_host
from unspool.tiff.alike import read_layouts
from unspool.tiff.file_bytes import FileBytes

FILES, SIDE, PAGES = 256, 256, 5000
CODECS: dict[str, dict[str, Any]] = {
    "uncompressed": {},
    "LZW": {"compression": "lzw", "predictor": True},
    "Deflate": {"compression": "zlib", "predictor": True},
    "Zstandard": {"compression": "zstd", "predictor": True},
}


def tiles() -> np.ndarray:
    """Crops of a photograph, with sensor-like noise in the low byte."""
    from skimage.data import astronaut

    photo, random = astronaut().astype(np.uint16) << 8, np.random.default_rng(0)
    crops = np.stack([photo[top:, left:][:SIDE, :SIDE] for top, left in random.integers(512 - SIDE, size=(FILES, 2))])
    return crops + random.integers(0, 256, crops.shape, np.uint8)


def encoded(image: np.ndarray, number: int, options: dict[str, Any]) -> np.ndarray:
    """Each tile has its own place on a map, so no two headers are equal."""
    place = [(33550, "d", 3, (10, 10, 0), True), (33922, "d", 6, (0, 0, 0, 2560 * number, 0, 0), True)]
    tifffile.imwrite(file := io.BytesIO(), image, photometric="rgb", rowsperstrip=16, extratags=place, **options)
    return np.frombuffer(file.getvalue(), np.uint8)


def fused_dali(files: list[np.ndarray], device: str) -> Callable[[], Any]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=len(files), num_threads=core_count(), device_id=0 if device == "gpu" else None)
    def fused() -> Any:
        source = fn.external_source(lambda: files, no_copy=True)
        images = fn.decoders.image(source, device="mixed" if device == "gpu" else "cpu", dtype=types.UINT16)
        return fn.crop_mirror_normalize(images, std=65535.0, dtype=types.FLOAT, output_layout="CHW")

    pipeline = fused()
    return lambda: pipeline.run()[0]


def rate(read: Callable[[], Any], images: np.ndarray, runs: int) -> dict[str, Any]:
    """Each run is several calls, so that a reader that prefetches is timed on what it sustains."""
    batch = read()
    found = np.array(batch.as_cpu().as_array()) if hasattr(batch, "as_cpu") else to_host(batch)
    check(np.abs(found[::17] - images[::17].transpose(0, 3, 1, 2) / 65535).max() < 1e-6, "a batch")
    del batch, found

    def several() -> None:
        for _ in range(4):
            read()

    start = time.process_time()
    times = seconds(several, runs=runs, warmup=0)
    cpu = (time.process_time() - start) / (4 * FILES * runs)
    return {"files_per_s": spread([4 * FILES / each for each in times]), "cpu_us_a_file": round(1e6 * cpu)}


def cpu_seconds(work: Callable[[], object], runs: int) -> list[float]:
    work()
    times = []
    for _ in range(runs):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return times


def header_microseconds(files: list[np.ndarray]) -> dict[str, float]:
    times = cpu_seconds(lambda: list(read_layouts((FileBytes(file, "") for file in files), None, 0)), 9)
    return spread([1e6 * each / len(files) for each in times])


def small(args: argparse.Namespace) -> dict[str, Any]:
    images, results = tiles(), {}
    for codec, options in CODECS.items():
        files = [encoded(image, number, options) for number, image in enumerate(images)]
        row: dict[str, Any] = {"header_us": header_microseconds(files)}
        row["read_tiffs"] = rate(partial(unspool.read_tiffs, files, device=args.device), images, args.runs)
        row["read_images"] = rate(partial(unspool.read_images, files, device=args.device), images, args.runs)
        try:
            row["fused DALI"] = rate(fused_dali(files, args.device), images, args.runs)
        except (RuntimeError, ValueError) as error:
            row["fused DALI"] = {"error": " ".join(str(error).split())[:300]}
        print(codec, row, flush=True)
        results[codec] = row
    return results


def stack(args: argparse.Namespace) -> dict[str, Any]:
    pages = np.random.default_rng(0).integers(0, 2**16, (PAGES, 8, 8), np.uint16)
    with tempfile.TemporaryDirectory() as folder:
        tifffile.imwrite(path := Path(folder, "stack.tif"), pages, photometric="minisblack")
        readers = {
            "read_tiffs": lambda page: unspool.read_tiffs([path], "stored", page=page, device="cpu")[0, 0],
            "tifffile": lambda page: tifffile.imread(path, key=page),
        }
        results = {}
        for name, read in readers.items():
            read(0)
            start = time.process_time()
            check(np.array_equal(read(PAGES - 1), pages[-1]), "the last page")
            results[name] = {"last page, first time, ms": round(1000 * (time.process_time() - start), 1)} | {
                f"page {page}, ms": spread([1000 * each for each in cpu_seconds(partial(read, page), 21)])
                for page in (0, PAGES - 1)
            }
            print(name, results[name], flush=True)
    return results


def added_megabytes(paths: list[Path], region: tuple[int, ...] | None) -> float:
    read, process = unspool.read_tiffs, psutil.Process()
    with sampling(lambda: process.memory_info().rss, 0.001) as used:
        result = read(paths, region=region, device="cpu")
        used.append(process.memory_info().rss)
    return round((max(used) - used[0] - result.nbytes) / 1e6, 1)


def memory(args: argparse.Namespace) -> dict[str, Any]:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        tiled, row = Path(folder, "tiled.tif"), Path(folder, "row.tif")
        tifffile.imwrite(tiled, np.ones((5000, 5000), np.uint8), tile=(16, 16))
        tifffile.imwrite(row, np.ones((1, 10**8), np.uint16))
        cases = {
            "64x64 regions of 64 files of 98,000 tiles": ([tiled] * 64, (100, 100, 64, 64)),
            "one row of 100 M pixels": ([row], None),
        }
        for name, arguments in cases.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name] = {"beyond_result_mb": process.submit(added_megabytes, *arguments).result()}
            print(name, results[name], flush=True)
    return results


def main() -> None:
    parts = {"small": small, "stack": stack, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--device", default="auto", type=resolve_device)
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part called {unknown.pop()}")
    for name in args.parts or parts:
        save(f"tiff-{name}{f'-{args.device}' * (name == 'small')}", parts[name](args))


if __name__ == "__main__":
    main()
