"""A cache for built files that is safe against other processes, crashes and full disks."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from unspool.common.errors import SetupError
from unspool.common.outputs import atomic_output


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unspool"
    return Path(os.environ.get("UNSPOOL_CACHE") or default)


def cached_file(key_parts: Iterable[object], suffix: str, build: Callable[[], bytes]) -> Path:
    """Return the file for this key, building it if it is missing or does not match its checksum."""
    key = hashlib.sha256(repr(list(key_parts)).encode()).hexdigest()[:24]
    path = cache_folder() / f"{key}{suffix}"
    checksum = path.with_name(f"{path.name}.sha256")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock")):
            if path.exists() and checksum.exists() and checksum.read_bytes() == _digest(path.read_bytes()):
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
