"""Draw the README's chart from the committed results: python -m benchmarks.codec.chart"""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.measure import RESULTS
from unspool.codec.learned.checkpoint import FIRST_RELEASE

BLUE, GRAY = "#1f6fb2", "#888888"
JUDGES = {"resnet50": ("ResNet-50", "-"), "vit-base": ("ViT-B/16", "--")}
CODECS = {"unspool": ('tune="vision"', BLUE), "jpeg": ("JPEG", GRAY)}


def results(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def draw_accuracy(axes: Any) -> None:
    measured = results("accuracy-labelled")["results"]["vision"]["labelled"]
    for (codec, (label, colour)), (judge, (name, line)) in itertools.product(CODECS.items(), JUDGES.items()):
        points = [(row["bytes"] / 1e3, row["answers"][judge]["top1_agreement"]) for row in measured["curves"][codec]]
        axes.plot(*np.array(points).T, marker=".", linestyle=line, color=colour, label=f"{label}, {name}")
    axes.set(title=f"What models see, on {measured['images']:,} ImageNet files", xlabel="kB an image", xlim=0)
    axes.set(ylabel="same top class as the original (%)", ylim=(90, 100))
    axes.legend(loc="lower right", frameon=False)


def draw_speed(axes: Any) -> None:
    record = results("codec-gpu")
    sized = record["results"]["kodak_sized"]
    bars = [
        ("nvJPEG, best setting", max((row["mp_per_s"] for row in sized["nvjpeg"]), key=lambda rate: rate["median"]))
    ]
    bars += [(f"Unspool, batch {row['batch']}", row["mp_per_s"]) for row in reversed(sized["unspool"])]
    bars += [("CompressAI", rate) for name, rate in record["results"].items() if name == "compressai_mp_per_s"]
    medians, low, high = np.array([[rate[key] for key in ("median", "q1", "q3")] for _, rate in bars]).T
    colours = [BLUE if label.startswith("Unspool") else GRAY for label, _ in bars]
    drawn = axes.barh([label for label, _ in bars], medians, color=colours, xerr=[medians - low, high - medians])
    axes.bar_label(drawn, fmt="{:,.0f}", padding=3)
    version = ", version 0.1.0" if record["results"]["weights"] == FIRST_RELEASE else ""
    axes.set(title=f"Decoding on an {record['machine']['gpu']}{version}", xlabel="megapixels a second")
    axes.set_xlim(0, 1.2 * medians.max())
    axes.invert_yaxis()


def main() -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, draw in zip(figure.subplots(1, 2), (draw_accuracy, draw_speed), strict=True):
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[2] / "docs/images/codec.png", dpi=110)


if __name__ == "__main__":
    main()
