"""Asking in several requests for what one cannot hold."""

from collections.abc import Callable

import numpy as np

from unspool_client import connection
from unspool_client.errors import TooLargeError
from unspool_client.files import MAX_FILES, File, groups
from unspool_client.transport import Arrays


def in_parts(
    files: list[File],
    fetch: Callable[[list[File]], None],
    divide: Callable[[File, TooLargeError], None] | None = None,
    max_files: int = MAX_FILES,
) -> None:
    """Fetch the files in as few requests as hold them and their results. `divide` takes one that is too big alone."""
    for group in groups(files, connection.MAX_MESSAGE_BYTES, max_files):
        try:
            fetch(group)
        except TooLargeError as error:
            if len(group) == 1 and divide:
                divide(group[0], error)
            else:
                for run in split(np.arange(len(group)), error):
                    in_parts(group[run[0] : run[-1] + 1], fetch, divide, max_files)


def split(items: np.ndarray, error: TooLargeError) -> list[np.ndarray]:
    if len(items) < 2:
        raise error
    return np.array_split(items, min(error.parts, len(items)))


def row_runs(options: Arrays, shape: tuple[int, ...], error: TooLargeError) -> list[Arrays]:
    """The options of several requests that together cover the rows which one could not hold."""
    top, left, height, width = options.get("region", (0, 0, *shape[:2]))
    runs = split(np.arange(top, top + height), error)
    return [options | {"region": np.array([run[0], left, len(run), width], np.int64)} for run in runs]
