"""Starting work on the items ahead of the one being used."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def ahead(
    items: Iterable[T], start: Callable[[T], Future[U]], depth: int
) -> Generator[tuple[T, Future[U]], None, None]:
    """Yield each item with its future, in order, while the next `depth` are already under way."""
    waiting = iter(items)
    started: deque[tuple[T, Future[U]]] = deque()
    try:
        while True:
            started.extend((item, start(item)) for item in islice(waiting, depth + 1 - len(started)))
            if not started:
                return
            yield started.popleft()
    finally:
        for _, future in started:
            future.cancel()
