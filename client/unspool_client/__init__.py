"""The client of an Unspool server. It sends encoded bytes, and needs only tritonclient and NumPy."""

from unspool_client.aio import AsyncClient
from unspool_client.client import Client, FileInfo, Reconstruction, Status
from unspool_client.errors import InputError, ServerError
from unspool_client.forks import ForkError

__all__ = ["AsyncClient", "Client", "FileInfo", "ForkError", "InputError", "Reconstruction", "ServerError", "Status"]
