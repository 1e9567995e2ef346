"""Spreading work over threads. Neither function returns while a thread may still write to a buffer."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from typing import Any, TypeVar

Job = TypeVar("Job")


def share_out(jobs: Sequence[Job], workers: Sequence[Callable[[Job], None]]) -> None:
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

    with ThreadPoolExecutor(len(workers), "unspool-tiff") as pool:
        others = [pool.submit(drain, work) for work in workers[1:]]
        drain(workers[0])
    for other in others:
        other.result()


def run_all(pool: Executor | None, function: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    """Call `function` with each tuple of arguments, and raise the earliest call's error."""
    if pool is None or len(calls) == 1:
        for arguments in calls:
            function(*arguments)
        return
    futures = [pool.submit(function, *arguments) for arguments in calls]
    wait(futures)
    for future in futures:
        future.result()
