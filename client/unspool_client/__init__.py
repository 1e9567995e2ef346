"""The client of an Unspool server. It sends encoded bytes, and needs only tritonclient and NumPy."""

from unspool_client.aio import AsyncClient
from unspool_client.client import Client
from unspool_client.errors import InputError, ServerError
from unspool_client.forks import ForkError
from unspool_client.results import FileInfo, Reconstruction, Status

__all__ = ["AsyncClient", "Client", "FileInfo", "ForkError", "InputError", "Reconstruction", "ServerError", "Status"]
