import json
import subprocess
import sys
from pathlib import Path

from benchmarks.oversized import oversized_calls, refusal


def assert_each_names_its_limit(refusals):
    assert len(refusals) == 11
    for name, message in refusals.items():
        assert f"UNSPOOL_MAX_{name.split()[0].upper()}" in message


def test_input_past_a_default_limit_is_refused(device):
    assert_each_names_its_limit({name: refusal(call) for name, call in oversized_calls(device).items()})


def test_refusing_needs_little_memory():
    command = [sys.executable, "-m", "tests.oversized"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert_each_names_its_limit(json.loads(finished.stdout))
