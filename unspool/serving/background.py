"""`unspool serve` as a child process on free loopback ports, for the demo, the tests and the benchmarks."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unspool.common.errors import SetupError
from unspool.serving.launcher.supervisor import READY_MESSAGE

# In the child, not as a `preexec_fn`: that would fork this process, which gRPC's threads do not survive.
BOUND_TO_PARENT = (
    "from unspool import cli; from unspool.serving.launcher import processes; processes.stop_with_parent(); cli.main()"
)


@dataclass(frozen=True)
class RunningServer:
    process: subprocess.Popen[bytes]
    ports: Sequence[int]  # gRPC, HTTP, metrics
    log: Path

    @property
    def grpc(self) -> str:
        return f"127.0.0.1:{self.ports[0]}"

    @property
    def http(self) -> str:
        return f"http://127.0.0.1:{self.ports[1]}"


def free_ports(count: int = 3) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running_server(
    *arguments: str, ports: Sequence[int] | None = None, environment: dict[str, str] | None = None, timeout: float = 280
) -> Iterator[RunningServer]:
    ports = ports or free_ports()
    port_flags = [f"--{name}-port={port}" for name, port in zip(("grpc", "http", "metrics"), ports, strict=True)]
    with tempfile.NamedTemporaryFile(prefix="unspool-", suffix=".log") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", BOUND_TO_PARENT, "serve", *port_flags, *arguments],
            env=os.environ | (environment or {}),
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        server = RunningServer(process, ports, Path(log.name))
        try:
            deadline = time.monotonic() + timeout
            while READY_MESSAGE not in server.log.read_text(errors="replace"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SetupError(f"The server did not start:\n{server.log.read_text(errors='replace')[-6000:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            process.wait()
