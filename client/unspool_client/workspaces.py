"""The regions that one process has registered with one server: reusing them, and letting go of every one."""

import collections
import contextlib
import multiprocessing.util
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from unspool_client.errors import InputError, ServerError
from unspool_client.regions import FOLDER, Region
from unspool_client.transport import Transport

# Triton does not let go of a region while a request uses it. `close` waits this long, and then leaves it to the lease.
CLOSING_SECONDS = 3

Workspace: TypeAlias = dict[str, Region]  # the "input" and "output" regions of one request in flight


class Workspaces:
    def __init__(self, transport: Transport, enabled: bool) -> None:
        self.transport = transport
        self.enabled = enabled and FOLDER.is_dir()
        self.idle: collections.deque[Workspace] = collections.deque()
        self.retired: collections.deque[str] = collections.deque()  # regions that the server may still have mapped
        self.at_exit: multiprocessing.util.Finalize | None = None

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Workspace]:
        try:
            workspace = self.idle.pop()
        except IndexError:
            workspace = {}
        try:
            yield workspace
        finally:
            self.idle.append(workspace)
            if workspace and not self.enabled:
                self.retire(workspace)
                self.release_retired()

    def reserve(self, workspace: Workspace, role: str, size: int, seconds: Callable[[], float]) -> Region | None:
        """The workspace's region for this role, with room for `size` bytes, or None if there can be no such region."""
        if not self.enabled:
            return None
        if role in workspace:
            if workspace[role].size >= size:
                return workspace[role]
            size = max(size, min(workspace[role].size * 3 // 2, 2**31))  # Slowly growing sizes must not each cost one.
            self.retire({role: workspace.pop(role)})
        self.release_retired()
        try:
            region = workspace[role] = Region(size)
        except OSError:
            return None
        if self.at_exit is None:
            # Unlike atexit, this also runs when a worker of multiprocessing ends.
            self.at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=0)
        try:
            self.transport.register(region, seconds())
        except (InputError, ServerError, PermissionError):
            # The server is on another machine, runs as another user, or has shared memory switched off.
            workspace.pop(role).end_lease()
            self.enabled = False
            return None
        finally:
            region.unlink()
        return region

    def retire(self, workspace: Workspace) -> None:
        while workspace:
            _, region = workspace.popitem()
            self.retired.append(region.name)
            region.end_lease()

    def release_retired(self) -> bool:
        """Returns whether the server answered."""
        for _ in range(len(self.retired)):
            try:
                name = self.retired.popleft()
            except IndexError:  # Another thread took it.
                break
            try:
                self.transport.unregister(name, 2)
            except (InputError, ServerError):
                self.retired.append(name)  # A request still uses it.
            except OSError:
                self.retired.append(name)
                return False
        return True

    def close(self) -> None:
        """Calls in flight let go of their regions when they end. Later ones use none."""
        self.enabled = False
        if self.at_exit:
            self.at_exit.cancel()
        with contextlib.suppress(IndexError):
            while True:
                self.retire(self.idle.pop())
        deadline = time.monotonic() + CLOSING_SECONDS
        while self.release_retired() and self.retired and time.monotonic() < deadline:
            time.sleep(0.05)
