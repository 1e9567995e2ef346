"""Time and memory at a usual size and at ten times that, along each axis that has a limit, and the cost of a refusal.

    python -m benchmarks.scaling [--device cpu]

On the CPU the sizes are a hundredth of the GPU's. Memory is the peak that a call adds, its result included.
"""

import argparse
import functools
import gc
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from benchmarks.inputs import photograph, tiff
from benchmarks.measure import check, megabytes, sampling, save, seconds, spread
from benchmarks.oversized import oversized_calls, refusal
from benchmarks.video.frames import FPS, join_clips, make_clips
from unspool import Codec, read_frames, read_tiffs
from unspool.common.devices import array_module, resolve_device, to_host
from unspool.common.heap import trim_heap

CORNER = np.s_[-256:, -256:]  # An offset that overflowed would show at the end.


class Case(NamedTuple):
    name: str
    size: int
    work: Callable[[], Any]
    is_right: Callable[[Any], Any]


def psnr(original: np.ndarray, decoded: Any) -> float:
    errors = (original.astype(np.float32) - to_host(decoded)) / np.iinfo(original.dtype).max
    return -10 * np.log10(np.mean(errors**2, dtype=float))


def deep_image(height: int, width: int, bands: int = 3) -> np.ndarray:
    tile = np.dstack([photograph(300, 450, seed) for seed in range(-(-bands // 3))])[..., :bands] * np.uint16(257)
    return np.ascontiguousarray(np.tile(tile, (-(-height // 300), -(-width // 450), 1))[:height, :width])


def image_cases(axis: str, size: int, image: np.ndarray, codec: Codec, folder: Path) -> Iterator[Case]:
    def is_alike(decoded: Any) -> bool:
        return decoded.shape == image.shape and psnr(image[CORNER], decoded[CORNER]) > 28

    def is_equal(batch: Any) -> bool:
        return np.allclose(to_host(batch[0].transpose(1, 2, 0)[CORNER]), image[CORNER] / 65535, atol=1e-6)

    data, path = codec.encode(image), folder / "image.tif"
    yield Case(f"encode, {axis}", size, lambda: codec.encode(image), data.__eq__)
    yield Case(f"decode, {axis}", size, lambda: codec.decode(data), is_alike)
    tifffile.imwrite(path, image, photometric="minisblack", planarconfig="contig", rowsperstrip=16)
    yield Case(f"read_tiffs, {axis}", size, lambda: read_tiffs([path], device=codec.device), is_equal)


def batch_cases(count: int, codec: Codec) -> Iterator[Case]:
    image = photograph(512, 768)
    nics, tiffs = [codec.encode(image)] * count, [tiff(image, compression="lzw", rowsperstrip=16)] * count
    yield Case("decode, files", count, lambda: codec.decode_batch(nics), lambda images: psnr(image, images[-1]) > 28)
    read = functools.partial(read_tiffs, tiffs, "stored", device=codec.device)
    yield Case("read_tiffs, files", count, read, lambda batch: (to_host(batch[-1]).transpose(1, 2, 0) == image).all())


def video_cases(frames: int, count: int, device: str, folder: Path) -> Iterator[Case]:
    clips, path = make_clips(4, 720, 3), folder / "long.mp4"
    join_clips(clips, -(-frames // FPS), "mp4", path)

    def ends_with(clip: int, index: int) -> Callable[[Any], bool]:
        expected = to_host(read_frames([clips[clip % 4]], [[index]], device=device)[0][0])
        return lambda batch: np.array_equal(to_host(batch[-1][-1]), expected)

    read = functools.partial(read_frames, [path], [range(frames)], device=device)
    yield Case("read_frames, frames", frames, read, ends_with(*divmod(frames - 1, FPS)))
    read = functools.partial(read_frames, (clips * count)[:count], [[3, 11, 18, 26]] * count, device=device)
    yield Case("read_frames, clips", count, read, ends_with(count - 1, 26))


def cases(factor: int, codec: Codec, folder: Path) -> Iterator[Case]:
    def usual(size: int) -> int:
        return size if codec.device == "gpu" else -(-size // 100)

    height, side = math.isqrt(factor * usual(25_000_000)), math.isqrt(usual(4_000_000))
    yield from image_cases("pixels", 2 * height**2, deep_image(height, 2 * height), codec, folder)
    yield from image_cases("bands", factor * 6, deep_image(side, side, factor * 6), codec, folder)
    yield from batch_cases(factor * usual(256), codec)
    yield from video_cases(factor * usual(120), factor * usual(24), codec.device, folder)


def added_memory(work: Callable[[], Any], device: str) -> tuple[Any, dict[str, int]]:
    gc.collect()
    trim_heap()
    if device == "gpu":
        # A used pool keeps blocks that are partly in use, and reusing those would not count as added memory.
        cuda = array_module("gpu").cuda
        cuda.set_allocator(cuda.MemoryPool().malloc)
    with sampling(lambda: megabytes(device), 0.005) as used:
        result = work()
        used.append(megabytes(device))
    host, gpu = (np.max(used, axis=0) - used[0]).round().astype(int).tolist()
    return result, {"host_mb": host, "gpu_mb": gpu}


def cost(work: Callable[[], Any], is_right: Callable[[Any], Any], device: str) -> dict[str, Any]:
    times = seconds(work, runs=3 if device == "gpu" else 1)
    result, memory = added_memory(work, device)
    check(is_right(result), "the result")
    return {"ms": spread([1000 * each for each in times])} | memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", type=resolve_device)
    device = parser.parse_args().device
    codec, growth, refusals = Codec(device=device), [], []
    for name, call in oversized_calls(device).items():
        refusals.append({"limit": name} | cost(functools.partial(refusal, call), bool, device))
        print(refusals[-1], flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for factor in (1, 10):
            for name, size, work, is_right in cases(factor, codec, Path(folder)):
                growth.append({"case": name, "size": size} | cost(work, is_right, device))
                print(growth[-1], flush=True)
    save(f"scaling-{device}", {"refusals": refusals, "growth": growth})


if __name__ == "__main__":
    main()
