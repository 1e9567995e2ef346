"""A request as a handler sees it, and the convention by which files travel in tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.common.limits import check_limit


class TooLargeError(InputError):
    def __init__(self, needed: int, allowed: int, whose: str, remedy: str) -> None:
        # Clients of version 0.1.0 read these words.
        super().__init__(f"The result needs {needed} bytes, over the {whose} limit of {allowed}. {remedy}")
        self.needed, self.allowed = needed, allowed


@dataclass(eq=False)
class Request:
    files: Sequence[np.ndarray]
    wanted: Collection[str]  # the names of the outputs to make
    options: Mapping[str, Array] = field(default_factory=dict)  # the other inputs, with a row for each file
    server_limit: int | None = None  # on the result's bytes
    caller_limit: int | None = None
    decoded_pixels: int | None = None  # A handler that decodes the files sets it, for the metrics.

    @property
    def names(self) -> list[str]:
        """What errors call the files. The client puts its own names in their place."""
        return [f"input {index}" for index in range(len(self.files))]

    def per_file(self, option: str) -> list[Any]:
        """An option as one Python list for each file, or None for each if it was left out."""
        return self.options[option].tolist() if option in self.options else [None] * len(self.files)

    def numbers(self, option: str) -> list[Any]:
        """Like `per_file`, for an option that is one number."""
        return [row and row[0] for row in self.per_file(option)]

    def same_for_all(self, option: str) -> Any:
        """The one row that every file must have, as a tuple, or None if the option was left out."""
        rows = self.options.get(option)
        if rows is not None and (rows != rows[0]).any():
            raise InputError(f"The rows of `{option}` differ. Give every file of a request the same one.")
        return None if rows is None else tuple(rows[0].tolist())

    def one_number(self, option: str) -> Any:
        """Like `same_for_all`, for an option that is one number."""
        return (self.same_for_all(option) or [None])[0]

    def text(self, option: str) -> str | None:
        """An option that is a word in ASCII, perhaps padded with zeros."""
        row = self.same_for_all(option)
        return None if row is None else bytes(row).rstrip(b"\0").decode(errors="replace")

    def check_result_size(self, size: int) -> None:
        """Refuse, before any decoding, a result that is larger than the server allows or the caller has room for."""
        if self.server_limit is not None and size > self.server_limit:
            remedy = "Ask for fewer files or a smaller region, or raise --max-result."
            raise TooLargeError(size, self.server_limit, "server's", remedy)
        if self.caller_limit is not None and size > self.caller_limit:
            raise TooLargeError(size, self.caller_limit, "request's", "Ask for less at a time.")


def unpack_files(encoded: np.ndarray, length: np.ndarray | None) -> list[np.ndarray]:
    """Each row of `encoded` without its padding."""
    count, width = encoded.shape
    check_limit("batch", count, "The request")
    if length is None and count > 1:
        raise InputError(
            f"The request has {count} files but no `length`, so padding cannot be told from data. "
            "Send each file's size in bytes as `length`, INT64 [batch, 1]."
        )
    sizes = [width] if length is None else length[:, 0].tolist()
    for index, size in enumerate(sizes):
        name = f"input {index}"
        if not 0 <= size <= width:
            raise InputError(f"{name} has `length` {size}, but its row holds {width} bytes. Send the file's true size.")
        if size == 0:
            raise InputError(f"{name} is empty. Send the bytes of a whole file.")
        check_limit("bytes", size, name)
    return [row[:size] for row, size in zip(encoded, sizes, strict=True)]
