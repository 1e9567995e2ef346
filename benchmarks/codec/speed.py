"""The codec's speed beside nvJPEG and CompressAI, from bytes in host memory to uint8 pixels on the device.

python -m benchmarks.codec.speed [--device cpu] [--photos DIR] [--no-compressai]
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.codec import peers
from benchmarks.codec.inputs import add_photos_option, distinct, megapixels, photographs
from benchmarks.measure import gpu_memory, save, seconds, spread
from unspool import Codec
from unspool.common.devices import to_host

Figures = Iterator[tuple[str, Any]]
KODAK_SIZE = (512, 768)


def milliseconds(times: Sequence[float]) -> dict[str, float]:
    return spread([1000 * taken for taken in times])


def decode_rate(codec: Codec, files: Sequence[bytes], total_megapixels: float, batch: int) -> dict[str, float]:
    def run() -> None:
        for start in range(0, len(files), batch):
            codec.decode_batch(files[start : start + batch])

    return spread([total_megapixels / taken for taken in seconds(run, runs=9 if codec.device == "gpu" else 3)])


def encode_rate(codec: Codec, images: Sequence[np.ndarray], batch: int) -> dict[str, float]:
    groups = [images[start : start + batch] for start in range(0, len(images), batch)]
    each = iter([groups[0], *groups])
    times = seconds(lambda: codec.encode_batch(next(each)), runs=len(groups))
    return spread([megapixels(group) / taken for group, taken in zip(groups, times, strict=True)])


def beside_nvjpeg(codec: Codec, images: Sequence[np.ndarray], files: Sequence[bytes]) -> dict[str, Any]:
    total = megapixels(images)
    psnr = peers.mean_psnr(images[:24], [to_host(image) for image in codec.decode_batch(files[:24])])
    quality = peers.matching_jpeg_quality(images[:24], psnr)
    jpegs = peers.jpegs(images, quality)
    vision = codec.encode_batch(images, tune="vision")
    by_name = {"nic": files, "vision": vision, "jpeg": jpegs}

    def rates(data: Sequence[bytes]) -> list[dict[str, Any]]:
        return [{"batch": size, "mp_per_s": decode_rate(codec, data, total, size)} for size in (32, 256, 1024)]

    return {
        "psnr": round(psnr, 2),
        "jpeg_quality": quality,
        "bits_per_pixel": {name: round(8e-6 * sum(map(len, data)) / total, 3) for name, data in by_name.items()},
        "unspool": rates(files),
        "vision": rates(vision),
        "nvjpeg": peers.nvjpeg_rates(jpegs, total),
    }


def converted_rate(images: Sequence[np.ndarray], device: str) -> dict[str, float]:
    codec = Codec(peers.converted_hyperprior(), device)
    return decode_rate(codec, codec.encode_batch(images), megapixels(images), len(images))


def huge_image(codec: Codec, photos: Sequence[np.ndarray]) -> dict[str, Any]:
    import cupy

    [image] = distinct(photos, [(5000, 10000)])
    data, corners = codec.encode(image), iter(np.random.default_rng(0).integers(0, (4488, 9488), (41, 2)).tolist())
    cupy.get_default_memory_pool().free_all_blocks()
    before = gpu_memory()
    whole = codec.decode(data)
    # The pool gives nothing back, so what it holds now is its peak.
    beyond = gpu_memory() - before - whole.nbytes
    return {
        "gb_beyond_result": round(beyond / 1e9, 3),
        "whole_ms": milliseconds(seconds(lambda: codec.decode(data), runs=9)),
        "region_ms": milliseconds(seconds(lambda: codec.decode(data, (*next(corners), 512, 512)), runs=40)),
        "encode_mp_per_s": spread([50 / taken for taken in seconds(lambda: codec.encode(image), runs=2, warmup=0)]),
    }


def single_images(codec: Codec, photos: Sequence[np.ndarray]) -> Figures:
    images = distinct(photos, [KODAK_SIZE] * 160)
    each = iter(codec.encode_batch(images))
    yield "encode_mp_per_s", {f"batch {size}": encode_rate(codec, images, size) for size in (1, 32)}
    yield "one_image_ms", milliseconds(seconds(lambda: codec.decode(next(each)), runs=96))
    yield "huge_image", huge_image(codec, photos)


def on_gpu(codec: Codec, photos: Sequence[np.ndarray]) -> Figures:
    from benchmarks.codec.stages import stage_times

    images = distinct(photos, [KODAK_SIZE] * 1024)
    files = codec.encode_batch(images)
    yield "kodak_sized", beside_nvjpeg(codec, images, files)
    yield "stages", stage_times(codec, files[:256])
    yield "quality_6_mp_per_s", decode_rate(codec, codec.encode_batch(images[:256], 6), megapixels(images[:256]), 256)
    yield from single_images(codec, photos)

    mixed = distinct(photos, np.random.default_rng(0).integers(200, 801, (1024, 2)).tolist())
    files = codec.encode_batch(mixed)
    yield "mixed_encode_mp_per_s", encode_rate(codec, mixed[:160], 32)
    batches = (files[start : start + 256] for start in range(0, 1024, 256))
    yield (
        "mixed_first_sight_ms",
        [round(1000 * taken, 1) for taken in seconds(lambda: codec.decode_batch(next(batches)), runs=4, warmup=0)],
    )
    yield "mixed_sizes", beside_nvjpeg(codec, mixed, files)


def compressai_figures(codec: Codec, photos: Sequence[np.ndarray]) -> Figures:
    images = distinct(photos, [KODAK_SIZE] * (128 if codec.device == "gpu" else 8))
    yield "compressai_mp_per_s", peers.compressai_rate(images[:8], codec.device)
    yield "converted_mp_per_s", converted_rate(images, codec.device)


def on_cpu(codec: Codec, photos: Sequence[np.ndarray]) -> Figures:
    images = distinct(photos, [KODAK_SIZE] * 24)
    files = codec.encode_batch(images)
    yield "encode_mp_per_s", encode_rate(codec, images[:8], 1)
    yield "decode_mp_per_s", decode_rate(codec, files, megapixels(images), 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    parser.add_argument("--compressai", action=argparse.BooleanOptionalAction, default=True)
    add_photos_option(parser)
    args = parser.parse_args()
    codec, (source, photos) = Codec(device=args.device), photographs(args.photos)
    results = {"photographs": source, "weights": codec.checkpoint.identity}
    start = time.monotonic()
    own = (on_gpu if codec.device == "gpu" else on_cpu)(codec, photos)
    for name, figure in itertools.chain(own, compressai_figures(codec, photos) if args.compressai else ()):
        print(f"{time.monotonic() - start:3.0f} s", name, json.dumps(figure), flush=True)
        results[name] = figure
        save(f"codec-{codec.device}", results)


if __name__ == "__main__":
    main()
