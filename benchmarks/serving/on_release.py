"""Runs `targets` on the code of version 0.1.0, whose checkout is first on the path. `targets --release` starts this.

The helpers that `targets` imports must be that version's too, since today's import modules that it lacks.
"""

import importlib
import runpy
import sys
from pathlib import Path

NAMES_THEN = {
    "benchmarks.inputs": "benchmarks.serving_inputs",
    "benchmarks.serving.analyzer": "benchmarks.serving_analyzer",
    "benchmarks.serving.memory": "benchmarks.serving_memory",
    "benchmarks.serving.perf": "benchmarks.perf",
    "benchmarks.video.frames": "benchmarks.video",
}

if __name__ == "__main__":
    sys.modules.update({now: importlib.import_module(then) for now, then in NAMES_THEN.items()})
    runpy.run_path(str(Path(__file__).with_name("targets.py")), run_name="__main__")
