"""A scratch folder through which processes share each shard that one of them has fetched.

Every worker needs samples from the same few shards. Whichever takes a shard's lock first writes its index here, and an
uncompressed copy unless it can be read in place. The others then read those files. All locks are the kernel's, so a
process that dies blocks nobody, and a folder that nobody holds is known to be left over.
"""

import fcntl
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from unspool.common.errors import SetupError
from unspool.common.forks import HomeProcess
from unspool.loading.data.locks import is_at, locked

SHARE_OF_FREE_DISK = 0.25


class ShardCache:
    """Lives until the last process that made it lets go. What a killed job left is removed by the next one."""

    def __init__(self, dataset_identity: str, *, in_memory: bool) -> None:
        self.in_memory = in_memory
        root = Path("/dev/shm" if in_memory else tempfile.gettempdir()) / f"unspool-shards-{os.getuid()}"
        root.mkdir(mode=0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise SetupError(f"{root} belongs to another user. Have it removed, or set TMPDIR.")
        # The ranks that torchrun starts on one machine are siblings, and keep one copy between them.
        siblings = in_memory and "TORCHELASTIC_RUN_ID" in os.environ
        self.folder = root / (f"{os.getppid()}-{dataset_identity}" if siblings else uuid.uuid4().hex)
        _remove_unused(root)
        self._release: Callable[[], object] | None = None
        self.claim()
        self._budget = shutil.disk_usage(root).free * SHARE_OF_FREE_DISK

    def claim(self) -> None:
        """Keep the folder for as long as this object lives. A pickled copy does so only if this is called on it."""
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._release = weakref.finalize(self, _release, self.folder.parent, _claim(self.folder), HomeProcess())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_release": None}

    def close(self) -> None:
        if self._release:
            self._release()

    # These are text because a Path takes longer to make than a sample takes to read.
    def data_path(self, shard: int) -> str:
        return f"{self.folder}/{shard}.data"

    def index_path(self, shard: int) -> str:
        return f"{self.folder}/{shard}.index"

    def private_file(self) -> Path:
        path = self.folder / uuid.uuid4().hex
        path.touch()
        return path

    @contextmanager
    def lock(self, shard: int, *, wait: bool) -> Iterator[bool]:
        path = self.folder / f"{shard}.lock"
        path.touch()
        with locked(path, wait=wait) as held:
            yield held

    def trim(self, keep: Collection[int]) -> None:
        """Remove the oldest copies until the rest fit the budget. Processes that have one open can still read it."""
        if self.in_memory:
            return
        copies = []
        for path in self.folder.glob("*.data"):
            with suppress(FileNotFoundError):
                copies.append((path.stat(), path))
        excess = sum(status.st_size for status, _ in copies) - self._budget
        for status, path in sorted(copies, key=lambda copy: copy[0].st_mtime):
            if excess > 0 and int(path.stem) not in keep:
                path.unlink(missing_ok=True)
                excess -= status.st_size

    def full(self) -> SetupError:
        remedy = "Enlarge /dev/shm, or turn in_memory off" if self.in_memory else "Set TMPDIR to a larger disk"
        return SetupError(f"There is no room left for shards in {self.folder}. {remedy}.")


def _claim(folder: Path) -> int:
    """Make the folder and mark it as in use, again if another process took it for unused in between."""
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except FileNotFoundError:
            continue
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if is_at(descriptor, folder):
            return descriptor
        os.close(descriptor)


def _remove_unused(root: Path) -> None:
    for folder in root.iterdir():
        with suppress(FileNotFoundError), locked(folder, wait=False) as unused:
            if unused:
                shutil.rmtree(folder, ignore_errors=True)


def _release(root: Path, claim: int, home: HomeProcess) -> None:
    """The garbage collector may call this at any moment, so it must never wait for a lock."""
    if not home.is_current:
        return
    fcntl.flock(claim, fcntl.LOCK_UN)
    os.close(claim)
    with suppress(FileNotFoundError):
        _remove_unused(root)
