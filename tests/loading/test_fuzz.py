import importlib.util
import subprocess
import sys

import pytest

from tests.loading import datasets


@pytest.mark.skipif(importlib.util.find_spec("atheris") is None, reason="needs atheris")
def test_a_short_fuzzing_run_finds_no_crash(tmp_path):
    # libFuzzer's memory limit would count pytest's own peak, which a child process inherits.
    options = ["-runs=2000", "-seed=1", "-timeout=60", "-rss_limit_mb=0"]
    command = [sys.executable, "-m", "tests.loading.fuzz_shards", "corpus", *options]
    run = subprocess.run(command, cwd=tmp_path, env=datasets.child_environment(), capture_output=True, errors="replace")
    assert run.returncode == 0 and "Done 2000 runs" in run.stderr, run.stdout + run.stderr[-3000:]
