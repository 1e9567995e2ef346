"""Spreading work over threads. Neither function returns while a thread may still write to a buffer."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, wait
from functools import partial
from typing import Any, TypeVar

Job = TypeVar("Job")


def share_out(pool: Executor, jobs: Sequence[Job], workers: Sequence[Callable[[Job], None]]) -> None:
    """Run each worker in a thread of its own until the jobs are done or one fails."""
    waiting = iter(jobs)
    lock, stop = threading.Lock(), threading.Event()

    def drain(work: Callable[[Job], None]) -> None:
        try:
            while not stop.is_set():
                with lock:
                    job = next(waiting, None)
                if job is None:
                    return
                work(job)
        finally:
            stop.set()

    run_all(pool, drain, [(work,) for work in workers])


def run_all(pool: Executor | None, function: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    """Call `function` with each tuple of arguments, and raise the earliest call's error."""
    if pool is None:
        for arguments in calls:
            function(*arguments)
        return
    jobs = [partial(function, *arguments) for arguments in calls]
    futures = [pool.submit(lambda index: jobs[index](), index) for index in range(1, len(jobs))]
    try:
        jobs[0]()
    finally:
        wait(futures)
        jobs.clear()  # a pool's thread holds its last call a moment longer, and that must not keep gigabytes alive
    while futures:
        futures.pop(0).result()  # a failed future kept here would form a cycle with its traceback
