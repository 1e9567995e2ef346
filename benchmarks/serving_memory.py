"""What a running server holds."""

from pathlib import Path

import psutil

from unspool.serving.background import RunningServer


def gpu_bytes() -> int:
    """All that is in use on the first GPU, so nothing else may use it meanwhile."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used


def processes(server: RunningServer) -> list[psutil.Process]:
    launcher = psutil.Process(server.process.pid)
    return [launcher, *launcher.children(recursive=True)]


def host_bytes(server: RunningServer) -> int:
    """The heaps of the server's processes."""
    return sum(
        1024 * int(line.split()[1])
        for process in processes(server)
        for line in Path(f"/proc/{process.pid}/smaps").read_text().splitlines()
        if line.startswith("Anonymous:")
    )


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
