"""Child processes that leave nothing behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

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


def process_state(pid: int | str) -> tuple[str, int]:
    """A process's state letter and its parent."""
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return "X", 0
    return state.decode(), int(parent)


def is_alive(pid: int) -> bool:
    return process_state(pid)[0] not in "ZX"


def living_children(parent: int) -> list[int]:
    pids = [int(folder.name) for folder in Path("/proc").glob("[0-9]*")]
    return [pid for pid in pids if process_state(pid)[1] == parent and is_alive(pid)]
