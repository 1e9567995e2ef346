"""Finding or fetching a `perf_analyzer` that runs on this machine."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from unspool import SetupError
from unspool.common.cache import cache_folder

HOME = cache_folder() / "perf-analyzer"
Analyzer = tuple[str, dict[str, str]]  # the program, and the environment in which it runs


def require(may_install: bool) -> Analyzer:
    if may_install and find() is None:
        install()
    if (analyzer := find()) is None:
        raise SetupError("No perf_analyzer runs here. Put one on PATH, or pass --install.")
    return analyzer


def find() -> Analyzer | None:
    spec = importlib.util.find_spec("perf_analyzer")
    packages = [*((spec and spec.submodule_search_locations) or []), HOME / "perf_analyzer", HOME]
    candidates = [shutil.which("perf_analyzer"), *(Path(folder, "bin", "perf_analyzer") for folder in packages)]
    libraries = [os.environ.get("LD_LIBRARY_PATH"), HOME / "nvidia/cuda_runtime/lib", *HOME.glob("usr/lib/*-gnu")]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, libraries)))}
    for program in filter(None, candidates):
        if os.access(program, os.X_OK):
            version = subprocess.run([program, "--version"], env=environment, capture_output=True, text=True)
            if "Perf Analyzer Version" in version.stdout + version.stderr:
                return str(program), environment
    return None


def install() -> None:
    """Into the cache, not the environment. The current wheel needs glibc 2.38; an older tritonclient carried it too."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", f"--target={HOME}"]
    try:
        if tuple(map(int, platform.libc_ver()[1].split("."))) >= (2, 38):
            subprocess.run([*pip, "perf-analyzer==2.60.0"], check=True)
        else:
            subprocess.run([*pip, "tritonclient==2.51.0", "nvidia-cuda-runtime-cu12"], check=True)
        if find() is None:
            subprocess.run(["apt-get", "download", "libb64-0d"], cwd=HOME, check=True)
            subprocess.run(["dpkg", "--extract", next(HOME.glob("libb64*.deb")), HOME], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetupError(f"Cannot fetch perf_analyzer ({error}). Try apt-get update, or put it on PATH.") from error
