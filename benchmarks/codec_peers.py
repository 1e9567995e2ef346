"""What the codec is measured against: DALI's nvJPEG and CompressAI."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.codec_inputs import megapixels
from benchmarks.measure import seconds, spread

DALI_SETTINGS = [(256, 4, 1.0), (256, 16, 1.0), (256, 16, 0.9), (256, 16, 0.65), (1024, 16, 1.0)]


def mean_psnr(images: Sequence[np.ndarray], decoded: Sequence[np.ndarray]) -> float:
    errors = [np.mean((image.astype(np.float32) - other) ** 2) for image, other in zip(images, decoded, strict=True)]
    return float(np.mean(10 * np.log10(255**2 / np.array(errors))))


def jpegs(images: Sequence[np.ndarray], quality: int) -> list[bytes]:
    def encode(image: np.ndarray) -> bytes:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "jpeg", quality=quality)
        return file.getvalue()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(encode, images))


def matching_jpeg_quality(images: Sequence[np.ndarray], psnr: float) -> int:
    """The highest quality that is no better than `psnr`, so that any doubt favours JPEG's size and speed."""
    low, high = 1, 100
    while high - low > 1:
        middle = (low + high) // 2
        decoded = [np.asarray(Image.open(io.BytesIO(file))) for file in jpegs(images, middle)]
        low, high = (middle, high) if mean_psnr(images, decoded) <= psnr else (low, middle)
    return low


def nvjpeg_rates(files: Sequence[bytes], total_megapixels: float) -> list[dict[str, Any]]:
    """Steady-state rates of a prefetching pipeline, at each setting."""
    return [
        {"batch": batch, "threads": threads, "hw_decoder_load": load}
        | {"mp_per_s": spread([total_megapixels / time for time in _nvjpeg_seconds(files, batch, threads, load)])}
        for batch, threads, load in DALI_SETTINGS
    ]


def _nvjpeg_seconds(files: Sequence[bytes], batch: int, threads: int, load: float) -> list[float]:
    import cupy
    from nvidia.dali import fn, pipeline_def

    arrays = [np.frombuffer(file, np.uint8) for file in files]
    batches = [arrays[start : start + batch] for start in range(0, len(arrays), batch)]

    @pipeline_def(batch_size=batch, num_threads=threads, device_id=0)
    def decoding() -> Any:
        encoded = fn.external_source(batches, cycle=True, no_copy=False)
        hints = {"preallocate_width_hint": 800, "preallocate_height_hint": 800}
        return fn.decoders.image(encoded, device="mixed", hw_decoder_load=load, **hints)

    pipeline, rounds = decoding(), 2

    def run() -> None:
        for _ in range(rounds * len(batches)):
            pipeline.run()
        cupy.cuda.get_current_stream().synchronize()

    return [time / rounds for time in seconds(run, runs=5)]


def compressai_rate(images: Sequence[np.ndarray], device: str, model: Any = None) -> dict[str, float]:
    """`decompress` of one batch. The default model is the hyperprior at its smaller size, untrained."""
    import torch
    from compressai.models import ScaleHyperprior

    model = (model or ScaleHyperprior(128, 192)).eval().to("cuda" if device == "gpu" else "cpu")
    model.update()
    batch = torch.from_numpy(np.stack(images)).to(next(model.parameters()).device).permute(0, 3, 1, 2) / 255
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        compressed = model.compress(batch)
        times = seconds(lambda: model.decompress(**compressed)["x_hat"].mul(255).byte().max().item(), runs=3)
    return spread([megapixels(images) / time for time in times])
