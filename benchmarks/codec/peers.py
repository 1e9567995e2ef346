"""What the codec is measured against: DALI's nvJPEG and CompressAI."""

import io
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.codec.inputs import megapixels
from benchmarks.measure import seconds, spread

DALI_SETTINGS = [(256, 4, 1.0), (256, 16, 0.9), (1024, 16, 1.0), (1024, 16, 0.8)]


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
    """Steady-state rates of a prefetching pipeline, at each of several settings."""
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


def hyperprior() -> Any:
    """CompressAI's hyperprior at its smaller size. Trained weights cannot be had offline, so it has seeded ones."""
    import torch
    from compressai.models import ScaleHyperprior

    torch.manual_seed(0)
    model = ScaleHyperprior(128, 192).eval()
    model.update()
    return model


def converted_hyperprior() -> Path:
    folder = Path(tempfile.gettempdir()) / f"unspool-converted-hyperprior-{os.getuid()}"
    if not (folder / "codec.json").exists():
        import torch

        from unspool_export.compressai_import import convert

        folder.mkdir(exist_ok=True)
        torch.save(hyperprior().state_dict(), folder / "original.pt")
        convert(folder / "original.pt", folder)
    return folder


def compressai_rate(images: Sequence[np.ndarray], device: str) -> dict[str, float]:
    """`decompress` of one batch."""
    import torch

    model = hyperprior().to("cuda" if device == "gpu" else "cpu")
    batch = torch.from_numpy(np.stack(images)).to(next(model.parameters()).device).permute(0, 3, 1, 2) / 255
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        compressed = model.compress(batch)
        times = seconds(lambda: model.decompress(**compressed)["x_hat"].mul(255).byte().max().item(), runs=3)
    return spread([megapixels(images) / time for time in times])
