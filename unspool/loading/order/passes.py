"""Which epoch each pass of a DALI pipeline reads.

DALI numbers its passes from 0 and calls copies of the source in its workers, which `set_epoch` on the original cannot
reach. So the request is left in a file. The next pass to begin takes it up, and later passes count on from there.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from unspool.loading.data.locks import locked

_FIRST_CALLS = 64  # a pass begins with one of these, though not always the first: workers start together


@dataclass
class _Record:
    requested: tuple[int, int] | None = None  # epoch and first batch
    is_pending: bool = False
    origin: tuple[int, int, int] = (0, 0, 0)  # the pass that last took up a request, with its epoch and first batch
    latest: int | None = None  # pass
    is_open: bool = False  # whether that pass has batches left
    calls: list[int] = field(default_factory=list)  # the first ones of that pass

    def start(self, number: int) -> tuple[int, int]:
        first, epoch, batch = self.origin
        return epoch + max(number - first, 0), batch if number == first else 0


class Passes:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.write_text("{}")

    @contextmanager
    def _record(self) -> Iterator[_Record]:
        with locked(self._path):
            before = self._path.read_text()
            record = _Record(**json.loads(before))
            yield record
            if (after := json.dumps(asdict(record))) != before:
                self._path.write_text(after)

    def request(self, epoch: int, batch_number: int | None = None) -> None:
        """Without a batch's number, a position already requested in that epoch is kept."""
        with self._record() as record:
            previous = record.requested[0] if record.requested else -1
            is_under_way = record.is_open and record.start(record.latest or 0)[0] == epoch
            if (
                batch_number is None
                and epoch == previous
                and (record.is_pending or (is_under_way and record.origin[2]))
            ):
                return
            # DALI's iterators begin the next pass before a loop can say which epoch it is.
            record.is_pending = batch_number is not None or not (is_under_way and epoch == previous + 1)
            record.requested = epoch, batch_number or 0

    def end(self, pass_number: int) -> None:
        with self._record() as record:
            record.is_open &= pass_number != record.latest

    def place(self, pass_number: int, call: int) -> tuple[int, int]:
        """The epoch and the batch's number for one of DALI's calls."""
        with self._record() as record:
            if pass_number != record.latest or call in record.calls:
                record.latest, record.calls, record.is_open = pass_number, [], True
                if record.is_pending and record.requested:
                    record.origin, record.is_pending = (pass_number, *record.requested), False
            if call < _FIRST_CALLS:
                record.calls.append(call)
            epoch, first = record.start(pass_number)
        return epoch, first + call

    def requested(self) -> tuple[int, int]:
        with self._record() as record:
            epoch, batch_number = record.requested or (0, 0)
        return epoch, batch_number

    def current(self) -> tuple[int, int]:
        """Where the pass under way began, or where the next one has been asked to."""
        with self._record() as record:
            if record.is_pending and record.requested:
                return record.requested[0], record.requested[1]
            return record.start(record.latest or 0)
