"""Who may reach the server: addresses, TLS and the shared secret, all through Triton's own options."""

import contextlib
import errno
import ipaddress
import os
import re
import secrets
import socket
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path

from unspool.common.errors import InputError, SetupError

SECRET_HEADER, CLOSED_HEADER = "unspool-secret", "unspool-closed"
USER_APIS = ["inference", "metadata", "model-config", "statistics"]
# These load models, or make the server write to a path of the caller's choice.
CLOSED_APIS = ["model-repository", "trace", "logging"]


@dataclass(frozen=True, kw_only=True)
class Access:
    host: str
    ports: dict[str, int]  # for "grpc", "http" and "metrics"
    shared_memory: bool
    secret: str | None
    tls: tuple[Path, Path] | None  # certificate and key
    # Triton cannot switch an API off, but it can demand a secret that only the launcher knows.
    own_secret: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def own_headers(self) -> dict[str, str]:
        return {CLOSED_HEADER: self.own_secret} | ({SECRET_HEADER: self.secret} if self.secret else {})

    def address(self, protocol: str) -> str:
        """Where this machine reaches the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{bracketed(host)}:{self.ports[protocol]}"

    def check(self) -> None:
        if len(set(self.ports.values())) < len(self.ports):
            raise InputError(f"The three ports must differ, but they are {self.ports}.")
        for protocol, port in self.ports.items():
            try:
                wait_until_free(self.host, port)
            except OSError as error:
                raise SetupError(
                    f"Cannot listen on {self.host} port {port}: {os.strerror(error.errno or 0)}. "
                    f"Stop the program that holds it, or choose another --{protocol}-port or --host."
                ) from error
        if self.tls:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*self.tls, password="")
            except OSError as error:
                raise InputError(
                    f"{self.tls[0]} and {self.tls[1]} cannot be used for TLS ({error}). "
                    "Give a PEM certificate and its unencrypted key."
                ) from error

    def flags(self) -> list[str]:
        flags = []
        for protocol, port in self.ports.items():
            host = bracketed(self.host) if protocol == "grpc" else self.host
            if protocol != "grpc" and ":" in host:
                host = f"ipv6:{host}"
            flags += [f"--{protocol}-address={host}", f"--{protocol}-port={port}"]
        offered, closed = list(USER_APIS), list(CLOSED_APIS)
        (offered if self.shared_memory else closed).append("shared-memory")
        flags += self.restrict("--grpc-restricted-protocol", offered, closed)
        if not self.tls:
            return flags + self.restrict("--http-restricted-api", offered, closed)
        # Triton has no TLS for HTTP, so that port is left with nothing but health checks.
        flags += self.restrict("--http-restricted-api", [], offered + closed)
        return [*flags, "--grpc-use-ssl=true", f"--grpc-server-cert={self.tls[0]}", f"--grpc-server-key={self.tls[1]}"]

    def restrict(self, flag: str, offered: list[str], closed: list[str]) -> list[str]:
        flags = [f"{flag}={','.join(closed)}:{CLOSED_HEADER}={self.own_secret}"]
        if self.secret and offered:
            flags.append(f"{flag}={','.join(offered)}:{SECRET_HEADER}={self.secret}")
        return flags


def wait_until_free(host: str, port: int) -> None:
    """A server that was just killed takes a few seconds to let go of its ports."""
    deadline = time.monotonic() + 4
    while True:
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
            return
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def resolve_host(host: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host.strip("[]")))
    if host:  # An empty name would resolve to every interface.
        with contextlib.suppress(OSError, UnicodeError):
            return socket.gethostbyname(host)
    raise InputError(f"--host is {host!r}, which has no address. Give an address of this machine.")


def read_secret(path: Path | None) -> str | None:
    secret = path.read_text("utf-8-sig", "replace") if path else os.environ.get("UNSPOOL_SECRET") or None
    if secret is None:
        return None
    if not re.fullmatch(r"[!-~]+", secret.strip()):
        raise InputError(f"The secret in {path or 'UNSPOOL_SECRET'} must be one word of printable ASCII.")
    return secret.strip()
