"""How many threads or processes are worth starting."""

import os


def core_count(most: int | None = None) -> int:
    """The cores that this process may run on, which can be fewer than the machine has, and no more than `most`."""
    cores = len(os.sched_getaffinity(0))
    return cores if most is None else min(cores, most)


def cpu_threads() -> int:
    """How many threads the codec computes with."""
    return int(os.environ.get("UNSPOOL_CPU_THREADS", 0)) or core_count()
