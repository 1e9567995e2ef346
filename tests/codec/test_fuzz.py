import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("fuzzer", ["tests.codec.fuzz_files", "tests.codec.exact.fuzz_files"])
def test_a_short_fuzzing_run_finds_no_crash(tmp_path, fuzzer):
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
        [sys.executable, "-m", fuzzer, *options],
        cwd=Path(__file__).parents[2],
        # Compiling the exact method again, with its indices checked, is left to `make fuzz`.
        env=os.environ | {"TMPDIR": str(tmp_path), "NUMBA_BOUNDSCHECK": "0"},
        capture_output=True,
        errors="replace",
    )
    assert run.returncode == 0 and "Done 1500 runs" in run.stderr, run.stdout + run.stderr[-3000:]
