"""What is imported is declared, and the base install needs nothing from the extras."""

import ast
import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Triton brings the first. Users bring the second, and are told to when it is missing.
UNDECLARED = {"triton_python_backend_utils", "transformers"}
ONLY_WITH_A_GPU = {"cupy": ["cupy-cuda13x"], "cupyx": ["cupy-cuda13x"], "PyNvVideoCodec": ["pynvvideocodec"]}
PROVIDERS = ONLY_WITH_A_GPU | importlib.metadata.packages_distributions()


def modules_of(*extras):
    """The top-level modules of the base install's own requirements, and of these extras'."""
    listed = PROJECT["dependencies"] + [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    names = {canonicalize_name(Requirement(line).name) for line in listed}
    return {module for module, found in PROVIDERS.items() if names & set(map(canonicalize_name, found))}


def imported_by(folder):
    nodes = [node for path in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names if not name.startswith("unspool")} - sys.stdlib_module_names


def test_every_import_is_declared():
    assert imported_by("client") - modules_of() == set()
    everything = modules_of("runtime", "server", "gpu-cuda13", "parquet", "train") | UNDECLARED
    assert (imported_by("unspool") | imported_by("export")) - everything == set()


def test_no_benchmark_depends_on_the_tests():
    assert "tests" not in imported_by("benchmarks")


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ("unspool_client --help", "usage: unspool-client"),
        ("unspool --help", "usage: unspool"),
        ("unspool info a.nic", 'its "server" extra'),
        ("unspool_export --help", "usage: unspool-export"),
        ("unspool_export check", 'its "train" extra'),
    ],
)
def test_the_commands_start_in_the_base_install(command, answer):
    # tritonclient brings protobuf.
    absent = sorted(modules_of("runtime", "server", "train") - modules_of() - {"google"})
    absent = [module for module in absent if not module.startswith("unspool")]
    code = f"import sys; sys.modules |= dict.fromkeys({absent}); __import__(sys.argv.pop(1) + '.cli').cli.main()"
    finished = subprocess.run([sys.executable, "-c", code, *command.split()], capture_output=True, text=True)
    assert answer in finished.stdout + finished.stderr
