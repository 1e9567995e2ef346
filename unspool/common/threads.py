"""Spreading work over threads, without returning or raising while one may still write to a buffer."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeAlias, TypeVar

from unspool.common.cores import core_count
from unspool.common.forks import per_process

MAX_WORKERS = 16
Job: TypeAlias = Callable[[], object]
Item = TypeVar("Item")


@per_process
def host_threads() -> ThreadPoolExecutor:
    """Kept between calls, because starting threads can take a fifth of one. No job in it may wait for another."""
    return ThreadPoolExecutor(core_count(MAX_WORKERS), "unspool-host")


class StartedJobs:
    """Jobs that a pool is running."""

    def __init__(self, pool: Executor, jobs: Iterable[Job]) -> None:
        self._jobs = held = list(jobs)
        self._futures = [pool.submit(lambda index: held[index](), index) for index in range(len(held))]

    def wait(self) -> None:
        wait(self._futures)
        self._jobs.clear()  # a pool's thread holds its last call a moment longer, and must not keep gigabytes alive

    def finish(self) -> None:
        """Wait, and raise the earliest job's error."""
        self.wait()
        while self._futures:
            self._futures.pop(0).result()  # a failed future kept here would form a cycle with its traceback


def run_together(pool: Executor, jobs: Sequence[Job]) -> None:
    """This thread takes the first, so a lone job wakes no other."""
    others = StartedJobs(pool, jobs[1:])
    try:
        jobs[0]()
    finally:
        others.wait()
    others.finish()


def share_out(pool: Executor, items: Sequence[Item], workers: Sequence[Callable[[Item], None]]) -> None:
    """Run each worker in a thread of its own until the items are done or one fails."""
    waiting = iter(items)
    lock, stop = threading.Lock(), threading.Event()

    def drain(work: Callable[[Item], None]) -> None:
        try:
            while not stop.is_set():
                with lock:
                    item = next(waiting, None)
                if item is None:
                    return
                work(item)
        finally:
            stop.set()

    run_together(pool, [partial(drain, work) for work in workers])
