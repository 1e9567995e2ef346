"""What a running server holds."""

import re
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.measure import gpu_memory
from unspool.serving.background import RunningServer


def gpu_gauge(server: RunningServer, used_before: int = 0) -> Callable[[], int]:
    """Where NVML hides processes, this reads the whole GPU, less what was in use before the server started."""
    import pynvml

    pynvml.nvmlInit()
    pids = {process.pid for process in processes(server)}
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    visible = any(each.pid in pids and each.usedGpuMemory for each in listed)
    print(f"GPU memory is read for {'each process' if visible else 'the whole device'}")
    return lambda: gpu_memory(pids) - (0 if visible else used_before)


def processes(server: RunningServer) -> list[psutil.Process]:
    launcher = psutil.Process(server.process.pid)
    return [launcher, *launcher.children(recursive=True)]


def heaps(server: RunningServer) -> dict[str, int]:
    """The heap of each of the server's processes, which are named after their models."""
    sizes: dict[str, int] = {}
    for process in processes(server):
        instances = filter(None, (re.fullmatch(r"(\w+)_0_\d+", word) for word in process.cmdline()))
        name = next((match[1] for match in instances), process.name())
        lines = Path(f"/proc/{process.pid}/smaps").read_text().splitlines()
        sizes[name] = sizes.get(name, 0) + sum(
            1024 * int(line.split()[1]) for line in lines if line.startswith("Anonymous:")
        )
    return sizes


def host_bytes(server: RunningServer) -> int:
    return sum(heaps(server).values())


def shared_bytes(server: RunningServer) -> int:
    """The /dev/shm segments that the server has mapped, its clients' included. One that grew is mapped many times."""
    sizes: dict[str, int] = {}
    for process in processes(server):
        for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
            span, _, path = line.partition("/dev/shm/")
            if path:
                start, end = (int(address, 16) for address in span.split()[0].split("-"))
                sizes[path] = max(sizes.get(path, 0), end - start)
    return sum(sizes.values())
