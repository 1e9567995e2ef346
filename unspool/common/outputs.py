"""Writing files so that no reader ever sees half of one."""

import errno
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the final name only if the block succeeds.

    Write to it through Python's own files. On a full disk NumPy's `tofile` can drop its last bytes without an error,
    and `torch.save` does not say what went wrong.
    """
    # Not the process id, which threads share, and so do containers that write to one disk.
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.errno in FULL_DISK:
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)
