"""Forked processes that run the methods of one object.

ProcessPoolExecutor sends every result through one pipe and one thread, which is too slow for a gigabyte a second,
and waits forever if a worker dies halfway through writing. Here each worker has a socket, which its death closes.
"""

import contextlib
import multiprocessing
import os
import pickle
import queue
import select
import signal
import socket
import traceback
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from unspool.common.errors import InputError, SetupError
from unspool.common.forks import HomeProcess
from unspool.common.heap import reuse_heap

_Worker = tuple[BaseProcess, socket.socket]
_Spares = list[np.ndarray]
RECYCLED_BYTES = 2**23  # Fresh memory of this size costs more to fault in than to fill.


class WorkerDiedError(RuntimeError):
    pass


class Workers:
    """With a count of zero, the methods run on a thread of this process."""

    def __init__(self, target: object, count: int) -> None:
        self._target = target
        self._spares: _Spares = []
        self._all = [_start(target) for _ in range(count)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._all:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(max(count, 1), "unspool-reader")
        self.close = weakref.finalize(self, _stop, self._all, self._threads, HomeProcess())

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        if not self._all:
            return self._threads.submit(getattr(self._target, method), *arguments)
        return self._threads.submit(_call, self._idle, self._spares, method, arguments)


def _start(target: object) -> _Worker:
    # Forked, as DataLoader's are, so that a script needs no main guard. Workers never touch CUDA.
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)  # fewer wake-ups for each batch
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(target, theirs, os.getpid()), daemon=True
    )
    process.start()
    theirs.close()
    return process, ours


def _stop(workers: list[_Worker], threads: ThreadPoolExecutor, home: HomeProcess) -> None:
    if not home.is_current:
        return
    threads.shutdown(wait=False, cancel_futures=True)
    for process, _ in workers:
        process.kill()
    for process, connection in workers:
        process.join()
        connection.close()


def _call(idle: "queue.SimpleQueue[_Worker]", spares: _Spares, method: str, arguments: tuple[object, ...]) -> Any:
    process, connection = worker = idle.get()
    try:
        _send(connection, (method, arguments))
        result, error = _receive(connection, spares)
    except (EOFError, OSError):
        process.join(5)
        raise WorkerDiedError(
            f"Loader worker {process.pid} died with exit code {process.exitcode}. "
            "If the system ran out of memory, lower num_workers or batch_size."
        ) from None
    finally:
        idle.put(worker)
    if error:
        raise error
    return result


def _serve(target: object, connection: socket.socket, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    reuse_heap()
    # Siblings inherit the parent's end of the socket, so the parent's death does not always close it.
    requests = select.poll()
    requests.register(connection, select.POLLIN)
    while os.getppid() == parent:
        if not requests.poll(1000):
            continue
        try:
            method, arguments = _receive(connection, None)
            _send(connection, _attempt(target, method, arguments))
        except (EOFError, OSError):
            return


def _attempt(target: object, method: str, arguments: tuple[object, ...]) -> tuple[Any, Exception | None]:
    try:
        return getattr(target, method)(*arguments), None
    except (InputError, SetupError) as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}")


def _send(connection: socket.socket, message: object) -> None:
    """Arrays go outside the pickle, so that neither side copies them while it holds the GIL."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, 5, buffer_callback=lambda buffer: _set_apart(buffer, buffers))
    sizes = np.array([len(buffers) + 1, len(head), *(buffer.raw().nbytes for buffer in buffers)], np.int64)
    connection.sendall(sizes.tobytes() + head)
    for buffer in buffers:
        connection.sendall(buffer.raw())


def _set_apart(buffer: pickle.PickleBuffer, buffers: list[pickle.PickleBuffer]) -> bool:
    is_small = buffer.raw().nbytes < 2**16
    if not is_small:
        buffers.append(buffer)
    return is_small


def _receive(connection: socket.socket, spares: _Spares | None) -> Any:
    (count,) = _read(connection, np.empty(1, np.int64)).tolist()
    sizes = _read(connection, np.empty(count, np.int64)).tolist()
    head, *buffers = (_read(connection, _room(size, spares)) for size in sizes)
    return pickle.loads(head.data, buffers=buffers)


def _room(size: int, spares: _Spares | None) -> np.ndarray:
    """Large arrays return their memory to the spares once nothing refers to them."""
    if spares is None or size < RECYCLED_BYTES:
        return np.empty(size, np.uint8)
    block = np.empty(0, np.uint8)
    with contextlib.suppress(IndexError):
        block = spares.pop()
    if len(block) < size:
        block = np.empty(2 * size, np.uint8)  # Only the part that is used takes memory.
    room = np.frombuffer(block.data, np.uint8, size)
    weakref.finalize(room, spares.append, block)
    return room


def _read(connection: socket.socket, room: np.ndarray) -> np.ndarray:
    rest = room.view(np.uint8).data
    while rest:
        received = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        if not received:
            raise EOFError
        rest = rest[received:]
    return room
