"""Sending a request to one server: its deadline, its retries, and whether it travels through shared memory.

A result's size is known only from the files' headers, which the client cannot read. So a request says how much room it
has, and the server either fills that or answers with the size that it needs, before decoding anything. The client then
makes a larger region, or splits the call.
"""

import contextlib
import functools
import itertools
import math
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from unspool_client.errors import BusyError, InputError, LostRegionError, ServerError, TooLargeError
from unspool_client.files import File, as_rows, rows_shape
from unspool_client.regions import Region
from unspool_client.transport import Arrays, Call, Transport
from unspool_client.workspaces import Workspace, Workspaces

# gRPC and Triton's HTTP both stop at 2 GiB. The margin is for the rest of the message.
MAX_MESSAGE_BYTES = 2**31 - 2**24
# A region is worth making only for more than this.
SMALL_BYTES = 2**20
# Enough to outlast a restart. A server that has never answered is more likely a wrong address, which should show soon.
RETRIES, FIRST_RETRIES = 30, 4
ASIDE = "unspool_"

Result = TypeVar("Result")


class Connection:
    def __init__(self, url: str, transport: Transport, retries: int | None, shared_memory: bool, prefix: str) -> None:
        self.url = url
        self.transport = transport
        self.retries = retries
        self.reached = False
        self.prefix = prefix
        self.served_names: dict[str, str] = {}
        self.workspaces = Workspaces(transport, shared_memory)
        self.lock = threading.Lock()
        self.calls, self.closed = 0, False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """If another thread closes the connection meanwhile, it stays open until the block ends."""
        with self.lock:
            if self.closed:
                raise ValueError("This client is closed. Make a new one.")
            self.calls += 1
        try:
            yield
        finally:
            with self.lock:
                self.calls -= 1
                is_last = self.closed and not self.calls
            if is_last:
                self.disconnect()

    def close(self) -> None:
        with self.lock:
            is_idle, self.closed = not (self.closed or self.calls), True
        if is_idle:
            self.disconnect()

    def disconnect(self) -> None:
        self.workspaces.close()
        self.transport.close()

    def served_name(self, model: str, seconds: float) -> str:
        """What the server calls one of Unspool's models. It steps aside if a user's model has its name."""
        if name := self.served_names.get(model):
            return name
        name = self.prefix + model
        return ASIDE + name if self.transport.is_ready(ASIDE + name, seconds) else name

    def retrying(self, attempt: Callable[[float], Result], deadline: float) -> Result:
        """Call `attempt` with the seconds left. Every model is a pure function, so a repeat is always safe."""
        for failures in itertools.count():
            try:
                result = attempt(remaining(deadline))
                self.reached = True
                return result
            except (InputError, ServerError):
                self.reached = True
                raise
            except TimeoutError:
                raise TimeoutError(f"{self.url} did not answer in time. Raise `timeout`, or send less.") from None
            except ConnectionError as error:
                pause = min(0.1 * 2 ** min(failures, 5), 2) * random.uniform(0.75, 1.25)
                usual = RETRIES if self.reached or isinstance(error, BusyError) else FIRST_RETRIES
                if failures >= (usual if self.retries is None else self.retries) or time.monotonic() + pause > deadline:
                    raise ConnectionError(
                        f"{self.url} is unreachable or overloaded ({error}). "
                        "Check that `unspool serve` runs there and that TLS is set alike on both sides, or try later."
                    ) from None
                time.sleep(pause)
        raise AssertionError

    @contextlib.contextmanager
    def infer(
        self,
        model: str,
        files: Sequence[File],
        inputs: Arrays,
        outputs: list[str],
        deadline: float,
        *,
        large: bool,
        users: bool = False,
        with_length: bool = True,
        parameters: dict[str, int] | None = None,
    ) -> Iterator[Arrays]:
        """Yield the outputs, which are valid only inside the block.

        `large` says that the first may be huge, and `users` that the model is not one of Unspool's.
        """
        if with_length:
            inputs = inputs | {"length": np.array([[file.data.size] for file in files], np.int64)}

        call = Call(model, inputs, outputs, {}, parameters or {}, secrets.token_hex(8))

        def send() -> Arrays:
            if users:
                return self.send(call, files, deadline, large, workspace)
            name = self.served_name(model, remaining(deadline))
            try:
                result = self.send(replace(call, model=name), files, deadline, large, workspace)
            except BaseException:
                self.served_names.pop(model, None)  # The server may have been started differently.
                raise
            self.served_names[model] = name
            return result

        def attempt(_: float) -> Arrays:
            try:
                return send()
            except (InputError, ServerError, BusyError):
                raise
            except BaseException as error:
                # The server may yet read or write the regions of a request that got no answer, so none is reused.
                self.workspaces.retire(workspace)
                if isinstance(error, LostRegionError):
                    return send()
                raise

        with self.in_use(), self.workspaces.borrow() as workspace:
            try:
                result = self.retrying(attempt, deadline)
            except InputError as error:
                # The server knows files only by their rows.
                names = {f"input {row}": file.name for row, file in enumerate(files)}
                error.args = (re.sub(r"\binput \d+\b", lambda row: names.get(row[0], row[0]), str(error)),)
                raise
            except ServerError as error:
                error.args = (f"{error} (request id {call.id})",)
                raise
            yield result

    def send(self, call: Call, files: Sequence[File], deadline: float, large: bool, workspace: Workspace) -> Arrays:
        shape, regions = rows_shape(files), {}
        reserve = functools.partial(self.workspaces.reserve, workspace, seconds=lambda: remaining(deadline))
        if math.prod(shape) > SMALL_BYTES and reserve("input", math.prod(shape)):
            regions["encoded"] = workspace["input"]
            rows = as_rows(files, regions["encoded"].view(shape, np.uint8))
        elif math.prod(shape) > MAX_MESSAGE_BYTES:
            raise InputError("input 0 is over 2 GiB, more than a message holds. Read it in process with `unspool`.")
        else:
            rows = as_rows(files)

        def offering(room: int, region: Region | None) -> Arrays:
            shared = regions | ({call.outputs[0]: region} if region else {})
            parameters = {"max_result_bytes": room} if large else call.parameters
            request = replace(call, inputs=call.inputs | {"encoded": rows}, regions=shared, parameters=parameters)
            return self.transport.infer(request, remaining(deadline))

        if not (large and self.workspaces.enabled):
            return offering(MAX_MESSAGE_BYTES, None)
        # The server checks the room we offer against the files' headers, and says how much it needs. So a warm client
        # sends its files once, and a cold one pays no more than asking `inspect` first would cost.
        region = workspace.get("output")
        room = region.size if region else SMALL_BYTES
        try:
            return offering(room, region)
        except TooLargeError as error:
            if error.allowed != room:
                raise
            if error.needed > MAX_MESSAGE_BYTES:
                raise TooLargeError(
                    f"The result needs {error.needed} bytes, more than one response holds. Ask for less at a time.",
                    error.needed,
                    MAX_MESSAGE_BYTES,
                ) from None
            needed = error.needed
        region = reserve("output", needed)
        return offering(region.size if region else MAX_MESSAGE_BYTES, region)


def remaining(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return min(seconds, 1e7)
