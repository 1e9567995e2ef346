"""Starting Triton, watching it, and leaving nothing behind.

`serve` builds a repository in a temporary folder and runs Triton on it as a child. While that runs, it does what Triton
does not: it restarts Triton when a model's process dies, takes back the shared memory of clients that are gone, and
under poll mode passes on changes to the user's models. A signal ends the child, its processes and its segments.
"""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from unspool.common.devices import Device, free_gpu_bytes, gpu_count
from unspool.common.errors import SetupError
from unspool.common.heap import heap_environment
from unspool.serving.backlog import METRICS_VARIABLE
from unspool.serving.launcher import wheel
from unspool.serving.launcher.access import Access
from unspool.serving.launcher.leases import reclaim_regions
from unspool.serving.launcher.processes import ModelProcesses, child
from unspool.serving.launcher.served_models import ServedModels
from unspool.serving.local_http import ask_server

READY_MESSAGE = "Unspool is ready"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SPARE_GPU_BYTES = 2**28  # less than any model needs


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    device: Device
    access: Access
    build_arguments: list[str]
    extra_repositories: list[Path]
    tritonserver: Path | None
    gpu_pool: int | None  # None fits it to the models
    pinned_pool: int
    drain_seconds: int
    verbose: bool
    triton_flags: list[str]

    @property
    def polls(self) -> bool:
        """Whether Triton reloads models when their files change."""
        return bool(re.search(r"--model-control-mode[= ]poll", " ".join(self.triton_flags), re.IGNORECASE))


class Stopped(BaseException):
    """A signal asked the server to stop."""


def serve(options: ServeOptions) -> None:
    """Run until a signal arrives."""
    options.access.check()
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, stop)
    with contextlib.suppress(Stopped), tempfile.TemporaryDirectory(prefix="unspool-") as folder:
        models = ServedModels(Path(folder), options.device, options.build_arguments, options.extra_repositories)
        models.update()
        pool = options.gpu_pool or models.pool_size()
        if options.device == "gpu":
            check_room_for_pool(pool)
        command, environment = triton_command(options, Path(folder), models, pool)
        while True:
            run_triton(options, command, environment, models)


def check_room_for_pool(size: int) -> None:
    """Triton starts without a pool that it cannot allocate, and then crashes at a Python model's first GPU tensor."""
    for gpu in range(gpu_count()):
        if (free := free_gpu_bytes(gpu)) < size + SPARE_GPU_BYTES:
            raise SetupError(
                f"GPU {gpu} has {free / 1e9:.1f} GB free, too little for a pool of {size / 1e9:.1f} GB and the models. "
                "Free some of its memory, lower --gpu-pool, or leave that GPU out of CUDA_VISIBLE_DEVICES."
            )


def triton_command(
    options: ServeOptions, scratch: Path, models: ServedModels, pool: int
) -> tuple[list[str], dict[str, str]]:
    command, environment = ([str(options.tritonserver)], {}) if options.tritonserver else wheel.prepare(scratch)
    environment |= heap_environment()
    environment["ORT_DISABLE_TELEMETRY"] = os.environ.get("ORT_DISABLE_TELEMETRY", "1")
    environment[METRICS_VARIABLE] = options.access.address("metrics")
    if options.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command += [f"--model-repository={models.built}", f"--model-repository={models.linked}"]
    if not (options.polls or models.extra.need_completing):
        command.append("--disable-auto-complete-config")
    return command + triton_flags(options, pool), environment


def run_triton(options: ServeOptions, command: list[str], environment: dict[str, str], models: ServedModels) -> None:
    """Returns if a model's process dies, because Triton would stay ready and fail that model's every request."""
    # Newer Tritons refuse to let clients register segments whose names start with Triton's own prefix.
    segment_prefix = f"triton_python_backend_shm_region_{os.getpid()}_{secrets.token_hex(4)}_"
    command = [*command, f"--backend-config=python,shm-region-prefix-name={segment_prefix}"]
    access = options.access
    with child(command, environment, patience=options.drain_seconds + 1, segments=segment_prefix) as triton:
        while triton.poll() is None and ask_server(access.address("http"), "/v2/health/ready") is None:
            time.sleep(0.1)
        if triton.poll() is not None:
            raise SetupError("Triton could not start, for the reason above. --verbose shows its whole log.")
        stubs = ModelProcesses(triton.pid, may_unload=options.polls)
        ports = ", ".join(f"{protocol} {port}" for protocol, port in access.ports.items())
        print(f"{READY_MESSAGE} on the {options.device.upper()}, at {access.host}: {ports}", flush=True)
        while triton.poll() is None and not stubs.one_died():
            if options.polls:
                models.follow()
            if access.shared_memory:
                reclaim_regions(access)
            time.sleep(0.25)
        with contextlib.suppress(subprocess.TimeoutExpired):  # Time for Triton to tell that model's callers.
            if status := triton.wait(2):
                raise SetupError(f"Triton stopped with status {status}. See its log; -9 often means no memory.")
            raise Stopped
        print("A model's process died, perhaps for want of memory. Restarting Triton.", file=sys.stderr, flush=True)


def triton_flags(options: ServeOptions, pool: int) -> list[str]:
    on_gpu = options.device == "gpu"
    flags = [
        f"--model-config-name={options.device}",
        "--model-control-mode=none",
        f"--exit-timeout-secs={options.drain_seconds}",
        f"--log-info={str(options.verbose).lower()}",
        # Without a GPU, Triton warns about each CUDA feature that it cannot use.
        f"--log-warning={str(options.verbose or on_gpu).lower()}",
        f"--pinned-memory-pool-byte-size={options.pinned_pool if on_gpu else 0}",
        *options.access.flags(),
    ]
    if on_gpu:
        flags += [f"--cuda-memory-pool-byte-size={gpu}:{pool}" for gpu in range(gpu_count())]
    else:
        flags += ["--allow-gpu-metrics=false", "--cuda-memory-pool-byte-size=0:0"]
    if options.tritonserver:
        # The wheel's Triton predates both options, and behaves as if they were set.
        flags += [
            f"--http-max-input-size={2**31 - 1}",
            f"--allow-client-shm={str(options.access.shared_memory).lower()}",
        ]
    return flags + options.triton_flags


def stop(number: int, frame: object) -> None:
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # A second Ctrl-C must not interrupt the clean-up.
    raise Stopped
