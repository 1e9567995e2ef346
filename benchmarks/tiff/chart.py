"""Draw peak memory from the JSON that `python -m benchmarks.tiff.large` wrote.

python -m benchmarks.tiff.chart [--output docs/images/tiff-memory.svg]
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import RESULTS

SERIES = {
    ("stock legacy", "float32"): ("Stock DALI, legacy executor", "#555555"),
    ("stock dynamic", "float32"): ("Stock DALI, dynamic executor", "#aaaaaa"),
    ("stock fused", "float32"): ("Stock DALI, fused", "#76b900"),
    ("unspool", "float32"): ("Unspool, FP32", "#1f6fb2"),
    ("unspool", "float16"): ("Unspool, FP16", "#8fc1e9"),
}


def draw(record: dict) -> Figure:
    results, machine = record["results"], record["machine"]
    device = "gpu" if machine["gpu"] else "cpu"
    cases = [case for case in results["cases"] if case["device"] == device and "peak_gb" in case]
    layouts = list(results["layouts"])
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for place, (key, (label, colour)) in enumerate(SERIES.items()):
        chosen = [case for case in cases if (case["reader"], case["variant"]) == key]
        positions = [layouts.index(case["layout"]) + 0.17 * (place - 2) for case in chosen]
        bars = axes.bar(positions, [case["peak_gb"] for case in chosen], 0.16, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f")
    result = max(case["result_gb"] for case in cases)
    axes.axhline(result, color="black", linestyle=":", linewidth=1, label="The FP32 result alone", zorder=0)
    axes.set_xticks(range(len(layouts)), layouts)
    axes.set_ylabel(f"Peak {device.upper()} memory (GB)")
    axes.set_title(f"{results['files']} {results['height']}x{results['width']} RGB 16-bit TIFFs, {machine[device]}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[2] / "docs/images/tiff-memory.svg")
    output = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)
    draw(json.loads((RESULTS / "tiff.json").read_text())).savefig(output)


if __name__ == "__main__":
    main()
