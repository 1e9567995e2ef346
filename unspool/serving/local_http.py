"""Asking the Triton on this machine, directly and never through a proxy."""

import contextlib
import http.client
from collections.abc import Mapping


def ask_server(address: str, path: str, method: str = "GET", headers: Mapping[str, str] | None = None) -> str | None:
    """The server's answer, or None unless it succeeded."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=2)) as connection:
        try:
            connection.request(method, path, headers=dict(headers or {}))
            response = connection.getresponse()
            return response.read().decode(errors="replace") if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None
