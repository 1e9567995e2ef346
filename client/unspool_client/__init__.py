"""The client of an Unspool server. It sends encoded bytes, and needs only tritonclient and NumPy."""

from unspool_client.aio import AsyncClient
from unspool_client.client import Client, FileInfo, Reconstruction, Status
from unspool_client.errors import InputError, ServerError

__all__ = ["AsyncClient", "Client", "FileInfo", "InputError", "Reconstruction", "ServerError", "Status"]
