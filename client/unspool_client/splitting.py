"""Asking in several requests for what one cannot hold."""

from collections.abc import Callable

import numpy as np

from unspool_client import connection
from unspool_client.copying import copy
from unspool_client.errors import InputError, TooLargeError
from unspool_client.files import MAX_FILES, File, groups
from unspool_client.transport import Arrays


class Rows:
    """One array with a row for each file, filled by several requests in turn.

    With `spreads_gray`, rows of one band are repeated beside rows of three, as the server does within a request.
    """

    def __init__(self, files: list[File], what: str, out: np.ndarray | None = None, spreads_gray: bool = False) -> None:
        self.files, self.what, self.array, self.spreads_gray = files, what, out, spreads_gray
        self.is_given = out is not None

    def store(self, group: list[File], rows: np.ndarray) -> None:
        shape, start = (len(self.files), *rows.shape[1:]), group[0].position - self.files[0].position
        if self.array is None:
            self.array = np.empty(shape, rows.dtype)
        elif self.spreads_gray and {shape[1:2], self.array.shape[1:2]} == {(1,), (3,)}:
            if shape[1] == 1:
                shape = (shape[0], 3, *shape[2:])
                rows = np.broadcast_to(rows, (len(rows), *shape[1:]))
            elif not self.is_given:
                self.array = self.array.repeat(3, axis=1)
        if self.array.shape != shape:
            if not start:
                raise InputError(f"out has shape {self.array.shape}, but the result has {shape}. Pass one that fits.")
            raise InputError(
                f"{group[0].name} has {self.what} {shape[1:]}, but {self.files[0].name} has {self.array.shape[1:]}. "
                "Give files of different sizes in separate calls."
            )
        copy(self.array[start : start + len(group)], rows)

    def whole(self) -> np.ndarray:
        assert self.array is not None
        return self.array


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
