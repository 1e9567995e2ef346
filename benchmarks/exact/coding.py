"""The exact method beside JPEG XL, uncompressed TIFF and nvImageCodec's lossless HTJ2K.

    python -m benchmarks.exact.coding [--images FOLDER] [--device auto]

On the CPU, sizes and times are for FOLDER's TIFFs, grouped by their names up to the last hyphen, or else for a
generated image. On the GPU, the images are a repeated photograph in 14 bits with photon noise, and every call starts
from host memory. The peak is NVML's used memory above what was in use before the first read, result included.
"""

import argparse
import cProfile
import io
import json
import pstats
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from skimage.data import astronaut

import unspool
from benchmarks.measure import check, gpu_memory, sampling, save, seconds, spread
from unspool.common.cores import cpu_threads
from unspool.common.devices import array_module, to_host

HUGE, SMALL, SMALL_BATCH = (5000, 10000), 256, 256
ENCODING_STAGES = ("upload", "count_values", "fit_band", "count_tokens", "pack_model", "encode_tiles", "write")
DECODING_STAGES = ("plan_batch", "_decodings", "result", "_start_decoding", "_pump")  # `result` waits for the copies.
NORMALIZED = {"mean": (0.1, 0.1, 0.1), "std": (0.08, 0.08, 0.08)}


def noisy_photograph(xp: Any, height: int, width: int) -> np.ndarray:
    repeats = (-(-height // 512), -(-width // 512), 1)
    signal = xp.tile(xp.asarray(astronaut(), np.float32) * 64 + 100, repeats)[:height, :width]
    noise = xp.random.default_rng(0).standard_normal(signal.shape, dtype=np.float32)
    return to_host((signal + noise * xp.sqrt(signal)).astype(np.uint16))


def milliseconds(work: Callable[[], object], runs: int = 7) -> dict[str, float]:
    return spread([1000 * time for time in seconds(work, runs=runs)])


def jpeg_xl(image: np.ndarray, max_error: int) -> bytes:
    """With an error bound, the samples are divided first, which beat the codecs that have a bound of their own."""
    unsigned = image.astype(np.int64) - min(0, int(image.min()))
    divided = ((unsigned + max_error) // (2 * max_error + 1)).astype(f"u{image.itemsize}")
    return imagecodecs.jpegxl_encode(divided, lossless=True, effort=7, numthreads=cpu_threads())


def sizes(codec: unspool.Codec, images: dict[str, np.ndarray], max_error: int) -> dict[str, float]:
    """Each group's geometric mean of bytes over JPEG XL's."""
    logs: dict[str, list[float]] = {}
    for name, image in images.items():
        data = codec.encode(image, max_error=max_error)
        check(np.abs(codec.decode(data).astype(int) - image).max() <= max_error, name)
        logs.setdefault(name.rpartition("-")[0] or name, []).append(np.log(len(data) / len(jpeg_xl(image, max_error))))
    return {group: round(float(np.exp(np.mean(values))), 3) for group, values in logs.items()}


def on_cpu(codec: unspool.Codec, folder: Path | None) -> dict[str, Any]:
    images = {path.stem: tifffile.imread(path) for path in sorted(folder.glob("*.tif"))} if folder else {}
    images = images or {"photograph": noisy_photograph(np, 1024, 1024)}
    ours, theirs = codec.encode_batch([*images.values()], max_error=0), [jpeg_xl(each, 0) for each in images.values()]
    with ThreadPoolExecutor(cpu_threads()) as pool:
        calls = {
            "encode": lambda: codec.encode_batch([*images.values()], max_error=0),
            "decode": lambda: codec.decode_batch(ours),
            "decode JPEG XL, a thread a file": lambda: list(
                pool.map(partial(imagecodecs.jpegxl_decode, numthreads=1), theirs)
            ),
            "decode JPEG XL, its own threads": lambda: [
                imagecodecs.jpegxl_decode(each, numthreads=cpu_threads()) for each in theirs
            ],
        }
        times = {name: milliseconds(call, 5) for name, call in calls.items()}
    ratios = {f"max_error {bound}": sizes(codec, images, bound) for bound in (0, 2, 8)}
    samples = sum(image.size for image in images.values())
    return {"threads": cpu_threads(), "samples": samples, "ms": times, "bytes_over_jpeg_xl": ratios}


def stages(work: Callable[[], object], *functions: str) -> dict[str, float]:
    """The calling thread's milliseconds in each of these functions, waiting included, in one profiled call."""
    profile = cProfile.Profile()
    profile.runcall(work)
    times = pstats.Stats(profile).get_stats_profile().func_profiles
    return {name: 1000 * times[name].cumtime for name in functions if name in times}


def finished(work: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: (work(), array_module("gpu").cuda.Device().synchronize())[0]


def coding(codec: unspool.Codec, images: Sequence[np.ndarray], copies: int) -> tuple[dict[str, Any], list[bytes]]:
    files = codec.encode_batch(images, max_error=0) * copies
    check(np.array_equal(to_host(codec.decode_batch(files)[-1]), images[-1]), "The decoded image")
    samples = sum(image.size for image in images)
    encoding = seconds(lambda: codec.encode_batch(images, max_error=0), runs=3, warmup=0)
    return {
        "samples": samples * copies,
        "bits_a_sample": round(8 * sum(map(len, files)) / (samples * copies), 3),
        "encode_m_samples_per_s": spread([samples / 1e6 / time for time in encoding]),
        "decode_ms": milliseconds(lambda: codec.decode_batch(files)),
        "encode_stages_ms": stages(lambda: codec.encode_batch(images, max_error=0), *ENCODING_STAGES),
        "decode_stages_ms": stages(lambda: codec.decode_batch(files), *DECODING_STAGES),
    }, files


def to_tensor(image: np.ndarray, files: list[bytes]) -> dict[str, Any]:
    pool, tiff = array_module("gpu").get_default_memory_pool(), io.BytesIO()
    tifffile.imwrite(tiff, image, photometric="rgb", rowsperstrip=16)
    ours = finished(partial(unspool.read_images, files, device="gpu", **NORMALIZED))
    theirs = finished(partial(unspool.read_tiffs, [tiff.getvalue()] * len(files), device="gpu", **NORMALIZED))
    pool.free_all_blocks()
    before = gpu_memory()
    with sampling(gpu_memory, 0.005) as readings:
        rows = to_host(ours()[:, :, ::397])
    times = milliseconds(ours)
    peak = max(*readings, gpu_memory()) - before
    check(np.allclose(rows, to_host(theirs()[:, :, ::397]), atol=1e-4), "The tensor")
    return {
        "read_images_ms": times,
        "peak_gb": round(peak / 1e9, 3),
        "uncompressed_read_tiffs_ms": milliseconds(theirs),
    }


def htj2k(images: Sequence[np.ndarray], copies: int, tile: int) -> dict[str, Any]:
    from nvidia import nvimgcodec

    cupy = array_module("gpu")
    settings = nvimgcodec.EncodeParams(
        quality_type=nvimgcodec.QualityType.LOSSLESS,
        jpeg2k_encode_params=nvimgcodec.Jpeg2kEncodeParams(mct_mode=1, ht=True),
        tile_width=tile,
        tile_height=tile,
    )
    coded = nvimgcodec.Encoder().encode([cupy.asarray(image) for image in images], "jpeg2k", params=settings)
    files = [np.frombuffer(bytes(each), np.uint8) for each in coded] * copies
    decoder, depth = nvimgcodec.Decoder(), nvimgcodec.DecodeParams(allow_any_depth=True)
    decode = finished(lambda: decoder.decode([nvimgcodec.CodeStream(file) for file in files], params=depth))
    check(np.array_equal(to_host(cupy.asarray(decode()[-1])), images[-1]), "nvImageCodec's image")
    bits = 8 * sum(map(len, files)) / (copies * sum(image.size for image in images))
    return {"bits_a_sample": round(bits, 3), "decode_ms": milliseconds(decode, 3)}


def on_gpu(codec: unspool.Codec, results: dict[str, Any]) -> None:
    image = noisy_photograph(array_module("gpu"), *HUGE)
    small = [np.ascontiguousarray(image[37 * n :][:SMALL, 301 * n :][:, :SMALL]) for n in range(16)]
    results["three huge"], files = coding(codec, [image], 3)
    results["256 small"], _ = coding(codec, small, SMALL_BATCH // len(small))
    results["three huge"]["region_512_ms"] = milliseconds(lambda: codec.decode(files[0], (2000, 4000, 512, 512)))
    results["three huge"] |= to_tensor(image, files)
    results["256 small"]["HTJ2K"] = htj2k(small, SMALL_BATCH // len(small), 0)
    for name, tile in (("HTJ2K", 0), ("HTJ2K in tiles of 2048", 2048)):
        results["three huge"][name] = htj2k([image], 3, tile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    args = parser.parse_args()
    codec, results = unspool.Codec(device=args.device), dict[str, Any]()
    try:
        if codec.device == "gpu":
            on_gpu(codec, results)
        else:
            results |= on_cpu(codec, args.images)
    finally:
        print(json.dumps(results))
    save(f"exact-{codec.device}", results)


if __name__ == "__main__":
    main()
