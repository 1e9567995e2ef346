"""Making the Python backend's copies of huge tensors cheaper. Nothing here changes a result."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

LARGE_BYTES = 2**24


def largest_segment() -> tuple[int, int]:
    """The size and address of this stub's shared memory. Triton maps it anew when it grows, and never unmaps it."""
    # Not psutil, which reads smaps: that walks gigabytes of page tables, and this is polled while requests run.
    spans = [line.split()[0] for line in Path("/proc/self/maps").read_bytes().splitlines() if b" /dev/shm/" in line]
    ends = [[int(address, 16) for address in span.split(b"-")] for span in spans]
    return max(((end - start, start) for start, end in ends), default=(0, 0))


class SegmentPinner:
    """Page-locks the segment into which Triton copies GPU results, because copies to pageable memory are slow."""

    def __init__(self, cuda: Any, device_id: int) -> None:
        self.cuda, self.device_id = cuda, device_id
        self.size = 0
        self.pinned_address: int | None = None
        self.thread = threading.Thread()

    def expect(self, size: int) -> None:
        """A request and its result need this many bytes. The segment grows only after the model has answered."""
        if size > max(LARGE_BYTES, self.size) and not self.thread.is_alive():
            self.thread = threading.Thread(target=self.pin_when_grown, args=(size,), daemon=True)
            self.thread.start()

    def pin_when_grown(self, needed: int) -> None:
        deadline = time.monotonic() + 5  # It does not grow for a result that stays on the GPU.
        while largest_segment()[0] < needed:
            if time.monotonic() > deadline:
                return
            time.sleep(0.1)
        self.size, address = largest_segment()
        runtime = self.cuda.runtime
        with contextlib.suppress(runtime.CUDARuntimeError), self.cuda.Device(self.device_id):
            if previous := self.pinned_address:
                self.pinned_address = None
                runtime.hostUnregister(previous)
            runtime.hostRegister(address, self.size, 0)
            self.pinned_address = address
