"""Clients that fork, exit, time out or are killed, and calls on very many files."""

import asyncio
import multiprocessing
import os
import pickle
import resource
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from benchmarks.inputs import picture, tiff
from benchmarks.serving.memory import processes
from tests.serving.files import wait_until
from unspool_client import AsyncClient, Client, ForkError, InputError
from unspool_client.files import as_rows, open_file

FORK = multiprocessing.get_context("fork")


def flat(level, side=1100):
    """Large enough for its input and its result to go through shared memory."""
    return tiff(np.full((side, side, 1), level, np.uint8))


def reads(client, level):
    return (np.rint(client.read_tiffs([flat(level)]) * 255) == level).all()


def regions(triton):
    return set(triton.get_system_shared_memory_status().regions)


def exit_codes(*works):
    workers = [FORK.Process(target=lambda work=work: sys.exit(not work())) for work in works]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
        worker.kill()
    return [worker.exitcode for worker in workers]


def test_forked_workers_get_their_own_answers_and_leave_nothing(client, triton):
    assert reads(client, 9)
    parents = regions(triton)

    def work(level):
        return lambda: all(reads(client, level) for _ in range(5))

    assert exit_codes(work(1), work(2), work(3), lambda: client.close() is None) == [0] * 4
    assert regions(triton) == parents
    assert reads(client, 8)
    assert regions(triton) == parents


def test_an_async_client_works_in_a_forked_child(server):
    client = AsyncClient(server.http)

    def work():
        return asyncio.run(client.status()).ready

    assert work()
    assert exit_codes(work) == [0]
    asyncio.run(client.close())


def test_a_pickled_client_opens_its_own_connection(client):
    with pickle.loads(pickle.dumps(client)) as copy:
        client.close()
        assert reads(copy, 4)


def test_a_child_forked_during_a_grpc_call_refuses_grpc_at_once(server):
    def work():
        with pytest.raises(ForkError, match="HTTP address"):
            Client(server.grpc)
        return reads(Client(server.http), 5)

    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(Client(f"127.0.0.1:{silent.getsockname()[1]}", retries=0).status)
        with silent.accept()[0] as accepted:
            assert exit_codes(work) == [0]
            accepted.shutdown(socket.SHUT_RDWR)
        assert isinstance(waiting.exception(), ConnectionError)


CALL_FOREVER = """
import sys, unspool_client
client = unspool_client.Client(sys.argv[1])
while True:
    client.read_tiffs([sys.argv[2]])
    print(flush=True)
"""


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_server_takes_back_a_killed_client_s_regions_and_no_others(server, triton, protocol, tmp_path):
    (tmp_path / "a.tif").write_bytes(flat(1, 2000))
    command = [sys.executable, "-c", CALL_FOREVER, getattr(server, protocol), tmp_path / "a.tif"]
    with Client(server.grpc) as living, subprocess.Popen(command, stdout=subprocess.PIPE) as doomed:
        try:
            assert reads(living, 1)
            doomed.stdout.readline()
            both = regions(triton)
        finally:
            doomed.kill()
        assert len(both) == 4
        wait_until(lambda: len(regions(triton)) == 2)
        kept = regions(triton)
        wait_until(lambda: not any(Path("/dev/shm", f"{name}.lease").exists() for name in both - kept))
        assert reads(living, 2)
        assert regions(triton) == kept


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_no_region_outlasts_a_call_that_timed_out(server, triton, protocol, monkeypatch):
    monkeypatch.setattr("unspool_client.workspaces.CLOSING_SECONDS", 0)
    (model,) = [process for process in processes(server) if "tiff_to_tensor_0_0" in process.cmdline()]
    with Client(getattr(server, protocol)) as client:
        assert reads(client, 1)
        client._timeout = 0.3
        model.suspend()
        try:
            with pytest.raises(TimeoutError):
                reads(client, 2)
            client.close()
        finally:
            model.resume()
    wait_until(lambda: not regions(triton))
    with Client(server.grpc) as client:
        assert reads(client, 3)


def test_closing_lets_another_thread_s_call_end_and_release_its_regions(client, triton):
    answered = threading.Event()

    def keep_calling():
        while reads(client, 6):
            answered.set()

    with ThreadPoolExecutor(1) as thread:
        calling = thread.submit(keep_calling)
        assert answered.wait(60)
        client.close()
        assert "is closed" in str(calling.exception())
    assert not regions(triton)


def test_a_call_holds_no_descriptor_for_each_large_file(server, tmp_path):
    (tmp_path / "a.tif").write_bytes(flat(7))

    def work():
        spare = len(list(Path("/proc/self/fd").iterdir())) + 20
        resource.setrlimit(resource.RLIMIT_NOFILE, (spare, spare))
        crops = Client(server.http).read_tiffs([tmp_path / "a.tif"] * 100, region=(0, 0, 2, 2))
        return np.array_equal(np.rint(crops * 255), np.full((100, 1, 2, 2), 7))

    assert exit_codes(work) == [0]


@pytest.mark.parametrize("side", [800, 1100, 1200])
def test_a_file_rewritten_during_a_call_is_named(tmp_path, side):
    (path := tmp_path / "a.tif").write_bytes(flat(1))
    os.utime(path, (0, 0))
    file = open_file(path)
    path.write_bytes(flat(2, side))
    with pytest.raises(InputError, match=r"a\.tif changed"):
        as_rows([file])


def test_a_large_file_is_read_whole_by_several_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("unspool_client.copying.BYTES_A_THREAD", 2**18)
    (tmp_path / "a.tif").write_bytes(data := tiff(picture(501, 499)))
    assert as_rows([open_file(tmp_path / "a.tif")]).tobytes() == data
