"""Taking back the shared memory of clients that were killed, or that left while a request still used it.

`unspool_client.regions` describes the lease that a client holds for each region.
"""

import contextlib
import fcntl
import json
import os
import re
import time
from pathlib import Path

from unspool.serving.launcher.access import Access
from unspool.serving.local_http import ask_server

FOLDER = Path("/dev/shm")
LEASED = re.compile(r"unspool_client_leased_[0-9a-f]+")
# A client locks a lease just after making it.
NEW_SECONDS = 5


def reclaim_regions(access: Access) -> None:
    address, api = access.address("http"), "/v2/systemsharedmemory"
    status = json.loads(ask_server(address, f"{api}/status", headers=access.own_headers) or "[]")
    for name in (region["name"] for region in status):
        if LEASED.fullmatch(name) and is_abandoned(name):
            # Triton refuses while a request uses the region. The next round asks again.
            ask_server(address, f"{api}/region/{name}/unregister", "POST", access.own_headers)
            remove_files(name)
    for lease in FOLDER.glob("unspool_client_leased_*.lease"):  # A client may be killed before it registers a region.
        with contextlib.suppress(OSError):
            if time.time() - lease.stat().st_mtime > NEW_SECONDS and is_abandoned(lease.stem):
                remove_files(lease.stem)


def is_abandoned(name: str) -> bool:
    try:
        with os.fdopen(os.open(FOLDER / f"{name}.lease", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as lease:
            fcntl.lockf(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def remove_files(name: str) -> None:
    for path in (FOLDER / name, FOLDER / f"{name}.lease"):
        with contextlib.suppress(OSError):
            path.unlink()
