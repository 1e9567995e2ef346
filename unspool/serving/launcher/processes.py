"""Child processes that leave nothing behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

PR_SET_PDEATHSIG = 1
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


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def living_children(parent: int) -> list[psutil.Process]:
    try:
        return list(filter(is_alive, psutil.Process(parent).children()))
    except psutil.NoSuchProcess:
        return []
