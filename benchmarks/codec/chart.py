"""Draw the README's chart from the committed results: python -m benchmarks.codec.chart"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.measure import RESULTS

BLUE, GRAY = "#1f6fb2", "#888888"
CURVES = {
    "unspool": ("Unspool", BLUE),
    "avif": ("AVIF", "#d98c21"),
    "webp": ("WebP", "#5a9e5a"),
    "jpeg": ("JPEG", GRAY),
}


def draw_compression(axes: Any) -> None:
    curves = json.loads((RESULTS / "compression-kodak.json").read_text())["curves"]
    for name, (label, colour) in reversed(CURVES.items()):
        axes.plot(*np.array(curves[name]).T, ".-", label=label, color=colour, linewidth=2 if name == "unspool" else 1)
    axes.set(title="Compression on Kodak", xlabel="bits per pixel", ylabel="PSNR (dB)", xlim=(0, 2), ylim=(28, 40))
    axes.legend(loc="lower right", frameon=False, reverse=True)


def draw_speed(axes: Any) -> None:
    record = json.loads((RESULTS / "codec-gpu.json").read_text())
    sized = record["results"]["kodak_sized"]
    bars = [
        ("nvJPEG, best setting", max((row["mp_per_s"] for row in sized["nvjpeg"]), key=lambda rate: rate["median"]))
    ]
    bars += [(f"Unspool, batch {row['batch']}", row["mp_per_s"]) for row in reversed(sized["unspool"])]
    bars += [("CompressAI", record["results"]["compressai_mp_per_s"])]
    medians, low, high = np.array([[rate[key] for key in ("median", "q1", "q3")] for _, rate in bars]).T
    colours = [BLUE if label.startswith("Unspool") else GRAY for label, _ in bars]
    drawn = axes.barh([label for label, _ in bars], medians, color=colours, xerr=[medians - low, high - medians])
    axes.bar_label(drawn, fmt="{:,.0f}", padding=3)
    axes.set(title=f"Decoding on an {record['machine']['gpu']}", xlabel="megapixels a second")
    axes.set_xlim(0, 1.2 * medians.max())
    axes.invert_yaxis()


def main() -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, draw in zip(figure.subplots(1, 2), (draw_compression, draw_speed), strict=True):
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[2] / "docs/images/codec.png", dpi=110)


if __name__ == "__main__":
    main()
