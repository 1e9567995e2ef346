import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_short_fuzzing_run_finds_no_crash(tmp_path):
    pytest.importorskip("atheris")
    options = [
        tmp_path / "corpus",
        "-runs=1500",
        "-seed=1",
        "-timeout=60",
        "-rss_limit_mb=0",
        f"-artifact_prefix={tmp_path}/",
    ]
    run = subprocess.run(
        [sys.executable, "-m", "tests.codec.fuzz_files", *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        errors="replace",
    )
    assert run.returncode == 0 and "Done 1500 runs" in run.stderr, run.stdout + run.stderr[-3000:]
