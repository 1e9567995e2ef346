"""Rate-distortion curves from real file sizes, beside conventional codecs."""

import io
import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from unspool.images import LossNotice, read_picture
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


def measure(codec: Codec, folder: Path, peers: Sequence[str], **options: Any) -> dict[str, Any]:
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
            files = (codec.encode(image, quality, **options) for quality in QUALITIES)
            points["unspool"].append([point(image, len(file), to_host(codec.decode(file))) for file in files])
            for peer, futures in others.items():
                points[peer].append([future.result() for future in futures])
    if not points:
        raise _no_images(folder)
    curves = {name: np.mean(points[name], 0).round(4).tolist() for name in ("unspool", *peers)}
    savings = {
        name: {f"{low}-{high} dB": bd_rate(curve, curves["jpeg"], low, high) for low, high in BD_RANGES}
        for name, curve in curves.items()
        if "jpeg" in curves and name != "jpeg"
    }
    facts = {"images": len(points["unspool"]), **_settings(codec, options)}
    return facts | {"qualities": QUALITIES, "curves": curves, "bd_rate_against_jpeg": savings}


def measure_answers(codec: Codec, folder: Path, classifier_names: Sequence[str], **options: Any) -> dict[str, Any]:
    from unspool_export.answers import compare
    from unspool_export.classifiers import Classifier

    images = _as_rgb(tqdm(image_files(folder), desc="evaluating", disable=None))
    if (first := next(images, None)) is None:
        raise _no_images(folder)
    classifiers = {name: Classifier(name, codec.device) for name in classifier_names}
    return _settings(codec, options) | compare(itertools.chain([first], images), classifiers, codec, options)


def _as_rgb(paths: Iterable[Path]) -> Iterator[np.ndarray]:
    notice = LossNotice("A classifier takes 8-bit RGB. Leave out --classifier to measure every band.")
    for path in paths:
        try:
            picture = read_picture(path)
        except InputError as error:
            print(f"Skipped: {error}", file=sys.stderr)
        else:
            yield notice.to_rgb8(picture.pixels, picture.meaning, str(path))


def _settings(codec: Codec, options: dict[str, Any]) -> dict[str, Any]:
    return {"weights": codec.checkpoint.identity, "device": codec.device, **options}


def _no_images(folder: Path) -> InputError:
    return InputError(f"{folder} holds no readable image. Give a folder of PNG, JPEG or TIFF files.")


def plot_answers(results: dict[str, Any], title: str, path: Path) -> None:
    names = list(results["bytes_against_jpeg"])
    figure = Figure(figsize=(10, 3.8 * len(names)), layout="constrained")
    figure.suptitle(f"{title}: mean of {results['images']} images", parse_math=False)
    for name, (divergence, agreement) in zip(names, figure.subplots(len(names), 2, squeeze=False), strict=True):
        for axes, figure_name in ((divergence, "kl"), (agreement, "top1_agreement")):
            for codec, rows in results["curves"].items():
                kilobytes, values = zip(
                    *((row["bytes"] / 1e3, row["answers"][name][figure_name]) for row in rows), strict=True
                )
                axes.plot(kilobytes, values, ".-", label=LABELS[codec])
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("kB an image")
            axes.grid(alpha=0.3)
        divergence.set(ylabel="KL divergence from the originals", yscale="log")
        agreement.set_ylabel("same top class (%)")
        divergence.legend()
    with atomic_output(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)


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


def evaluate(
    codec: Codec, folder: Path, output: Path, peers: Sequence[str], classifiers: Sequence[str] = (), **options: Any
) -> None:
    """Chart PSNR against size, or with `classifiers` their answers. `options` go to the encoder."""
    stem = output.with_suffix("") if output.suffix in (".png", ".json") else output
    table, chart = (stem.with_name(stem.name + suffix) for suffix in (".json", ".png"))
    if not stem.parent.is_dir():
        raise InputError(f"{stem.parent} is not a folder. Create it, or name another output.")
    if chart.exists() and chart.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{chart} is one of the inputs. Name an output outside {folder}.")
    if classifiers:
        from unspool_export.answers import report

        results, draw, describe = measure_answers(codec, folder, classifiers, **options), plot_answers, report
    else:
        results, draw, describe = measure(codec, folder, peers, **options), plot, _report
    with atomic_output(table) as temporary:
        temporary.write_text(json.dumps(results) + "\n")
    draw(results, folder.resolve().name, chart)
    print(describe(results), f"Wrote {table} and {chart}", sep="\n")


def _report(results: Mapping[str, Any]) -> str:
    curve = zip(QUALITIES, results["curves"]["unspool"], strict=True)
    lines = [f"quality {quality:3}: {rate:6.3f} bits per pixel, {psnr:5.2f} dB" for quality, (rate, psnr) in curve]
    for name, savings in results["bd_rate_against_jpeg"].items():
        figures = (f"{span}: " + ("not covered" if part is None else f"{part:+.1f}%") for span, part in savings.items())
        lines.append(f"{LABELS[name]} BD-rate against JPEG, {', '.join(figures)}")
    return "\n".join(lines)
