"""Child processes that leave nothing behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

PR_SET_PDEATHSIG = 1
UNLOADING_SECONDS = 3
# If this process is killed, its `finally` never runs, and Triton's stubs can hang on with their GPU memory. So a shell
# in the child's process group waits for our end of a pipe to close, and then does the same clean-up.
WITH_JANITOR = """
exec 3<&0 </dev/null
( (read -r _ <&3; sleep "$1"; [ -z "$2" ] || rm -f "/dev/shm/$2"*; kill -KILL 0) & )
shift 2
exec "$@" 3<&-
"""


def stop_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


@contextlib.contextmanager
def child(
    command: list[str], environment: dict[str, str], *, patience: int, stdout: int | None = None, segments: str = ""
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a process that ends with the block, as do its own children and its shared-memory segments.

    It gets `patience` seconds to stop by itself. `segments` is what their names start with.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", WITH_JANITOR, "unspool", str(patience), segments, *command],
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=stdout,
        start_new_session=True,
        preexec_fn=stop_with_parent,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            # Triton waits for idle gRPC channels too, and its Python stubs ignore SIGTERM.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for segment in Path("/dev/shm").glob(f"{segments}*") if segments else ():
                segment.unlink(missing_ok=True)


class ModelProcesses:
    """Triton's children. It collects one that it has unloaded at once, and leaves one that died as a zombie."""

    def __init__(self, triton: int, may_unload: bool) -> None:
        self.triton, self.may_unload = triton, may_unload
        self.at_start = [process for process in self.children() if status(process) != psutil.STATUS_ZOMBIE]
        self.zombie_since: dict[psutil.Process, float] = {}

    def children(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.triton).children()
        except psutil.NoSuchProcess:
            return []

    def one_died(self) -> bool:
        if not self.may_unload:
            return any(status(process) in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) for process in self.at_start)
        now = time.monotonic()
        zombies = [process for process in self.children() if status(process) == psutil.STATUS_ZOMBIE]
        self.zombie_since = {process: self.zombie_since.get(process, now) for process in zombies}
        return any(now - since > UNLOADING_SECONDS for since in self.zombie_since.values())


def status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
