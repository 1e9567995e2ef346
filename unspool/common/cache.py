"""A cache for built files that is safe against other processes, crashes and full disks."""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from unspool.common.errors import SetupError
from unspool.common.outputs import atomic_output


def cache_folder() -> Path:
    """UNSPOOL_CACHE, or a folder in the user's cache, or a temporary one where the home folder is read-only."""
    if chosen := os.environ.get("UNSPOOL_CACHE"):
        return Path(chosen).expanduser()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or _home() / ".cache") / "unspool"
    return usual if _can_write(usual) else _temporary_folder()


@functools.cache
def place_cupy_cache() -> None:
    """CuPy keeps compiled kernels in the home folder, and fails if it cannot. Call this before importing it."""
    if "CUPY_CACHE_DIR" not in os.environ and not _can_write(_home() / ".cupy" / "kernel_cache"):
        os.environ["CUPY_CACHE_DIR"] = str(cache_folder() / "cupy")


def _home() -> Path:
    try:
        return Path.home()
    except RuntimeError:  # A container's user may have no entry in /etc/passwd.
        return Path(os.devnull)


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)


@functools.cache
def _temporary_folder() -> Path:
    """The cache holds code that will be run, so the folder must be one that no other user can have filled."""
    try:
        folder = Path(tempfile.gettempdir(), f"unspool_cache_{os.getuid()}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
        return Path(tempfile.mkdtemp(prefix="unspool_cache_"))
    except OSError:  # Nothing can be written. Whatever needs to will say so, and name UNSPOOL_CACHE.
        return _home() / ".cache" / "unspool"


def cached_file(key_parts: Iterable[object], suffix: str, build: Callable[[], bytes]) -> Path:
    """Return the file for this key, building it if it is missing or does not match its checksum."""
    from filelock import FileLock  # The base install lacks it.

    key = hashlib.sha256(repr(list(key_parts)).encode()).hexdigest()[:24]
    path = cache_folder() / f"{key}{suffix}"
    checksum = path.with_name(f"{path.name}.sha256")

    def is_whole() -> bool:
        return path.exists() and checksum.exists() and checksum.read_bytes() == _digest(path.read_bytes())

    try:
        if is_whole():  # Without the lock, so that a cache filled ahead may be read-only.
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock")):
            if is_whole():
                return path
            built = build()
            for target, contents in ((path, built), (checksum, _digest(built))):
                with atomic_output(target) as temporary:
                    temporary.write_bytes(contents)
    except OSError as error:
        raise SetupError(
            f"Cannot build {path}: {error}. Free some space there, or set UNSPOOL_CACHE to a writable folder."
        ) from error
    return path


def _digest(contents: bytes) -> bytes:
    return hashlib.sha256(contents).hexdigest().encode()
