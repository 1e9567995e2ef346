"""The client for asyncio."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from unspool_client.client import Client
from unspool_client.forks import PerProcess

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def awaitable(
    method: Callable[Concatenate[Client, Arguments], Result],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    async def call(self: "AsyncClient", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        work = functools.partial(method, self._client, *arguments, **options)
        return await asyncio.get_running_loop().run_in_executor(self._threads.get(), work)

    functools.update_wrapper(call, method)
    return call


class AsyncClient:
    """`Client` with awaitable methods. It takes the same options.

    Calls run on threads, because reading files and copying gigabytes would stall the event loop. At most `concurrency`
    are in flight; the others wait here, and their `timeout` starts when they are sent.
    """

    def __init__(self, url: str = "localhost:8001", *, concurrency: int = 16, **options: Any) -> None:
        self._client = Client(url, **options)
        self._threads = PerProcess(lambda: ThreadPoolExecutor(concurrency, "unspool-client"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Wait for the calls in flight, then let go of the connection and its shared memory."""
        await asyncio.to_thread(self._threads.get().shutdown, cancel_futures=True)
        await asyncio.to_thread(self._client.close)

    status = awaitable(Client.status)
    inspect = awaitable(Client.inspect)
    reconstruct = awaitable(Client.reconstruct)
    compress = awaitable(Client.compress)
    decompress = awaitable(Client.decompress)
    read_tiffs = awaitable(Client.read_tiffs)
    read_images = awaitable(Client.read_images)
    predict = awaitable(Client.predict)
    read_frames = awaitable(Client.read_frames)
