"""What compression does to a classifier's answers, from real file sizes.

A classifier sees each original and each decoded copy. The KL divergence from the first answer to the second needs no
labels, and is far less noisy than accuracy, so two codecs are compared by the bytes that each needs for the same mean
divergence.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import imagecodecs
import numpy as np
from torch import Tensor

from unspool.codec import Codec
from unspool.common.cores import core_count
from unspool.common.devices import to_host
from unspool_export.classifiers import Classifier

QUALITIES = (1, 2, 3, 4, 5, 6)
JPEG_QUALITIES = (50, 60, 70, 80, 90)
_GROUP_IMAGES, _GROUP_PIXELS = 256, 64e6

Row: TypeAlias = dict[str, Any]  # one codec at one quality: "quality", "bytes", and each classifier's "answers"
_Copy: TypeAlias = tuple[int, list[Tensor]]  # a file's size, and its pixels framed for each classifier


def optimized_jpeg(image: np.ndarray, quality: int) -> bytes:
    """4:2:0 with optimized Huffman tables, as Pillow writes with `optimize=True`, but without holding the GIL."""
    return bytes(imagecodecs.jpeg8_encode(image, level=quality, optimize=True))


def compare(
    images: Iterable[np.ndarray],
    classifiers: Mapping[str, Classifier],
    codec: Codec,
    options: Mapping[str, Any],
    qualities: Sequence[float] = QUALITIES,
    labels: Sequence[int] | None = None,
) -> dict[str, Any]:
    """The curves of the codec, with `options` for its encoder, and of JPEG. The images are H,W,3 uint8."""

    def framed(size: int, image: np.ndarray) -> _Copy:
        return size, [classifier.framing(image) for classifier in classifiers.values()]

    def through_jpeg(image: np.ndarray, quality: int) -> _Copy:
        data = optimized_jpeg(image, quality)
        return framed(len(data), imagecodecs.jpeg8_decode(data))

    scores = _Scores(classifiers)
    with ThreadPoolExecutor(core_count()) as pool:
        for group in _groups(images):
            originals = [pool.submit(framed, 0, image) for image in group]
            copies: dict[tuple[str, float], list[Future[_Copy]]] = {
                ("jpeg", quality): [pool.submit(through_jpeg, image, quality) for image in group]
                for quality in JPEG_QUALITIES
            }
            for quality in qualities:
                files = codec.encode_batch(group, quality, **options)
                pairs = zip(files, codec.decode_batch(files), strict=True)
                copies["unspool", quality] = [pool.submit(framed, len(file), to_host(seen)) for file, seen in pairs]
            scores.add(originals, copies)
    return scores.results(labels)


def saving(curves: Mapping[str, Sequence[Row]], classifier: str) -> dict[str, Any]:
    """The change in bytes, in percent, for the divergence that JPEG has at each quality, and their geometric mean.

    Log bytes are interpolated linearly in log divergence. Where even the lowest quality does better than JPEG, its own
    size is charged. Where even the highest does worse, there is no figure.
    """
    points = sorted((row["answers"][classifier]["kl"], row["bytes"]) for row in curves["unspool"])
    divergences, sizes = np.log(np.maximum(points, 1e-12)).T
    ratios = {
        row["quality"]: np.interp(np.log(max(row["answers"][classifier]["kl"], 1e-12)), divergences, sizes)
        - np.log(row["bytes"])
        for row in curves["jpeg"]
        if row["answers"][classifier]["kl"] >= points[0][0]
    }
    return {
        "percent": _percent(np.mean(list(ratios.values()))) if ratios else None,
        "at_jpeg_quality": {str(quality): _percent(ratio) for quality, ratio in ratios.items()},
    }


def report(results: Mapping[str, Any]) -> str:
    lines = []
    for name, change in results["bytes_against_jpeg"].items():
        accuracy = results["top1_of_originals"].get(name)
        lines.append(f"{name}, {results['images']} images" + (f", top-1 of originals {accuracy}%" if accuracy else ""))
        for codec, rows in results["curves"].items():
            for row in rows:
                facts = row["answers"][name]
                lines.append(
                    f"  {codec:7} {row['quality']:4g}: {row['bytes']:9,.0f} bytes, KL {facts['kl']:.5f}, "
                    f"same top class {facts['top1_agreement']:5.1f}%"
                    + (f", top-1 loss {facts['top1_loss']:4.1f} ± {facts['top1_loss_error']}" if accuracy else "")
                )
        each = ", ".join(f"{quality}: {part:+.0f}%" for quality, part in change["at_jpeg_quality"].items())
        figure = f"{change['percent']:+.1f}% (JPEG {each})" if each else "no quality is as faithful as JPEG"
        lines.append(f"  Bytes against JPEG at equal KL: {figure}")
    return "\n".join(lines)


def _percent(log_ratio: Any) -> float:
    return round(100 * float(np.expm1(log_ratio)), 1)


def _groups(images: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
    group, pixels = [], 0
    for image in images:
        group.append(image)
        pixels += image.shape[0] * image.shape[1]
        if len(group) == _GROUP_IMAGES or pixels >= _GROUP_PIXELS:
            yield group
            group, pixels = [], 0
    if group:
        yield group


class _Scores:
    """Each image's size, divergence and top class, for every codec, quality and classifier."""

    def __init__(self, classifiers: Mapping[str, Classifier]) -> None:
        self._classifiers = classifiers
        self._sizes: dict[tuple[str, float], list[int]] = defaultdict(list)
        self._divergences: dict[tuple[object, str], list[float]] = defaultdict(list)
        self._classes: dict[tuple[object, str], list[int]] = defaultdict(list)

    def add(self, originals: list[Future[_Copy]], copies: Mapping[tuple[str, float], list[Future[_Copy]]]) -> None:
        expected = self._answer("original", originals)
        for setting, futures in copies.items():
            self._sizes[setting] += [future.result()[0] for future in futures]
            for name, answers in self._answer(setting, futures).items():
                terms = expected[name].exp() * (expected[name] - answers)
                self._divergences[setting, name] += terms.sum(1).tolist()

    def _answer(self, setting: object, futures: list[Future[_Copy]]) -> dict[str, Tensor]:
        answers = {}
        for index, (name, classifier) in enumerate(self._classifiers.items()):
            answers[name] = classifier.answers([future.result()[1][index] for future in futures])
            self._classes[setting, name] += answers[name].argmax(1).tolist()
        return answers

    def _figures(self, setting: object, name: str, labels: Sequence[int] | None) -> dict[str, float]:
        before, after = (np.array(self._classes[which, name]) for which in ("original", setting))
        figures = {
            "kl": float(f"{np.mean(self._divergences[setting, name]):.4g}"),
            "top1_agreement": round(100 * float(np.mean(before == after)), 2),
        }
        if labels is not None:
            lost = 100 * ((before == labels).astype(float) - (after == labels))
            figures["top1_loss"] = round(float(lost.mean()), 2)
            figures["top1_loss_error"] = round(float(lost.std() / len(lost) ** 0.5), 2)  # the mean's standard error
        return figures

    def results(self, labels: Sequence[int] | None) -> dict[str, Any]:
        curves: dict[str, list[Row]] = {"unspool": [], "jpeg": []}
        for setting, sizes in self._sizes.items():
            figures = {name: self._figures(setting, name, labels) for name in self._classifiers}
            curves[setting[0]].append(
                {"quality": setting[1], "bytes": round(float(np.mean(sizes)), 1), "answers": figures}
            )
        originals = {name: np.array(self._classes["original", name]) for name in self._classifiers}
        return {
            "images": len(sizes),
            "top1_of_originals": {
                name: round(100 * float(np.mean(top == labels)), 2) for name, top in originals.items() if labels
            },
            "curves": curves,
            "bytes_against_jpeg": {name: saving(curves, name) for name in self._classifiers},
        }
