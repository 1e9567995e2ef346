"""Rate-distortion curves from real file sizes, beside conventional codecs."""

import io
import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

from unspool.codec import Codec
from unspool.codec.learned.analysis.planes import value_ranges
from unspool.common.devices import to_host
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool_export.folders import image_files, readable_image

Point: TypeAlias = tuple[float, float]  # bits per pixel, PSNR
QUALITIES = (1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6)
PEER_QUALITIES = {
    "jpeg": (10, 15, 20, 30, 40, 50, 60, 70, 80, 85, 90, 95),
    "webp": (2, 10, 25, 45, 65, 80, 90, 96),
    "avif": (20, 32, 44, 56, 68, 80, 90),
}
# Each is tuned for PSNR where it can be, except JPEG, which has the settings that published curves use.
PEER_OPTIONS: dict[str, dict[str, Any]] = {
    "jpeg": {},
    "webp": {},
    "avif": {"subsampling": "4:4:4", "advanced": {"tune": "psnr"}, "max_threads": 1},
}
LABELS = {"unspool": "Unspool", "jpeg": "JPEG", "webp": "WebP", "avif": "AVIF"}
BD_RANGES = ((30, 34), (30, 36))


def point(image: np.ndarray, size: int, decoded: np.ndarray) -> Point:
    """PSNR's peak is 255 for 8-bit images, and each band's own range for 16-bit ones."""
    image, decoded = np.atleast_3d(image), np.atleast_3d(decoded)
    peaks = np.maximum(np.ptp(value_ranges(image), axis=1), 1).astype(np.float32)
    error = np.mean(((image.astype(np.float32) - decoded) / peaks) ** 2, dtype=float)
    return 8 * size / image.shape[0] / image.shape[1], -10 * float(np.log10(max(error, 1e-10)))


def peer_round_trip(image: np.ndarray, peer: str, quality: int) -> tuple[bytes, np.ndarray]:
    picture, file = Image.fromarray(image), io.BytesIO()
    picture.save(file, peer, quality=quality, **PEER_OPTIONS[peer])
    return file.getvalue(), np.asarray(Image.open(file).convert(picture.mode))


def _peer_point(image: np.ndarray, peer: str, quality: int) -> Point:
    data, decoded = peer_round_trip(image, peer, quality)
    return point(image, len(data), decoded)


def bd_rate(curve: Sequence[Point], reference: Sequence[Point], low: float, high: float) -> float | None:
    """The mean change in size at equal PSNR, in percent. None unless both curves cover the range."""
    levels, logs = np.linspace(low, high, 200), []
    for points in (curve, reference):
        rates, psnrs = np.array(sorted(points, key=lambda pair: pair[1])).T
        if psnrs[0] > low or psnrs[-1] < high:
            return None
        logs.append(np.interp(levels, psnrs, np.log(rates)))
    return round(100 * float(np.expm1(np.mean(logs[0] - logs[1]))), 2)


def _peers_take(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2:] in ((), (3,)) and max(image.shape) < 16384


def measure(codec: Codec, folder: Path, peers: Sequence[str]) -> dict[str, Any]:
    points: dict[str, list[list[Point]]] = defaultdict(list)
    with ThreadPoolExecutor() as pool:
        for path in tqdm(image_files(folder), desc="evaluating", disable=None):
            image = readable_image(path)
            if image is None:
                continue
            image = image[..., 0] if image.shape[2:] == (1,) else image
            if peers and not _peers_take(image):
                print(f"{path} is not something that JPEG, WebP and AVIF all hold, so they are left out.")
                peers = []
            others = {peer: [pool.submit(_peer_point, image, peer, q) for q in PEER_QUALITIES[peer]] for peer in peers}
            files = (codec.encode(image, quality) for quality in QUALITIES)
            points["unspool"].append([point(image, len(file), to_host(codec.decode(file))) for file in files])
            for peer, futures in others.items():
                points[peer].append([future.result() for future in futures])
    if not points:
        raise InputError(f"{folder} holds no readable image. Give a folder of PNG, JPEG or TIFF files.")
    curves = {name: np.mean(points[name], 0).round(4).tolist() for name in ("unspool", *peers)}
    savings = {
        name: {f"{low}-{high} dB": bd_rate(curve, curves["jpeg"], low, high) for low, high in BD_RANGES}
        for name, curve in curves.items()
        if "jpeg" in curves and name != "jpeg"
    }
    facts = {"images": len(points["unspool"]), "weights": codec.checkpoint.identity, "device": codec.device}
    return facts | {"qualities": QUALITIES, "curves": curves, "bd_rate_against_jpeg": savings}


def plot(results: dict[str, Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, curve in results["curves"].items():
        axes.plot(*np.array(curve).T, ".-", label=LABELS[name], linewidth=2.2 if name == "unspool" else 1.2)
    rates, psnrs = np.array(results["curves"]["unspool"]).T
    axes.set(xlabel="bits per pixel", ylabel="PSNR (dB)", xlim=(0, 1.7 * rates.max()))
    axes.set_ylim(psnrs.min() - 1.5, psnrs.max() + 1.5)
    axes.set_title(f"{title}: mean of {results['images']} images", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with atomic_output(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)


def evaluate(codec: Codec, folder: Path, output: Path, peers: Sequence[str]) -> None:
    stem = output.with_suffix("") if output.suffix in (".png", ".json") else output
    table, chart = (stem.with_name(stem.name + suffix) for suffix in (".json", ".png"))
    if not stem.parent.is_dir():
        raise InputError(f"{stem.parent} is not a folder. Create it, or name another output.")
    if chart.exists() and chart.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{chart} is one of the inputs. Name an output outside {folder}.")
    results = measure(codec, folder, peers)
    with atomic_output(table) as temporary:
        temporary.write_text(json.dumps(results) + "\n")
    plot(results, folder.resolve().name, chart)
    for quality, (rate, psnr) in zip(QUALITIES, results["curves"]["unspool"], strict=True):
        print(f"quality {quality:3}: {rate:6.3f} bits per pixel, {psnr:5.2f} dB")
    for name, savings in results["bd_rate_against_jpeg"].items():
        figures = (f"{span}: " + ("not covered" if part is None else f"{part:+.1f}%") for span, part in savings.items())
        print(f"{LABELS[name]} BD-rate against JPEG, {', '.join(figures)}")
    print(f"Wrote {table} and {chart}")
