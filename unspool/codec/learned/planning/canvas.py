"""Where each image lies while the synthesis network runs.

The network never sees an image's own size. Latents are packed on one tall canvas with a gutter between them, and a
mask makes every convolution see zeros there, so a batch of mixed sizes is a few calls of fixed shape and gives each
image the pixels it has alone. Wide images are cut into pieces, and the canvas into sheets, with a halo.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unspool.codec.learned.planning.plan import Plan
from unspool.common.jit import jit


class Sheet(NamedTuple):
    """Canvas rows for one call of the synthesis network. Only those from `keep_from` to `keep_to` come out exact."""

    top: int
    rows: int
    columns: int
    keep_from: int
    keep_to: int


class Canvas:
    """Shelves of pieces, cut into sheets from the top while more are added at the bottom."""

    def __init__(self, columns: int, halo: int) -> None:
        self.columns, self.halo = columns, halo
        self.rows = -1
        self.done = 0  # rows that sheets have covered
        self._last_shelf = (0, -1, 0)  # top, height, columns used

    def place(self, plan: Plan) -> None:
        first_row = self._last_shelf[0]
        plan.pieces, self._last_shelf = _shelve(plan.pieces, self.columns, *self._last_shelf)
        self.rows = self._last_shelf[0] + self._last_shelf[1]
        plan.canvas_rows = range(first_row, self.rows)

    def sheets(self, heights: Sequence[int], *, final: bool = True) -> Iterator[Sheet]:
        """The next sheets, of the given heights in rising order. Unless `final`, only those that cannot change."""
        while self.done < self.rows:
            top = max(0, self.done - self.halo)
            if not final and top + heights[-1] > self._last_shelf[0]:
                return
            rows = _next_height(heights, self.rows - top, self.halo)
            start, self.done = self.done, self.rows if top + rows >= self.rows else top + rows - self.halo
            yield Sheet(top, rows, self.columns, start, self.done)


def _next_height(heights: Sequence[int], left: int, halo: int) -> int:
    """The lowest that covers the rows left, unless two lower ones do so in fewer rows."""
    alone = next((height for height in heights if height >= left), heights[-1])
    if alone <= left + 2 * halo:
        return alone
    firsts = (
        first for first in heights for last in heights if left <= first + last - 2 * halo and first + last < alone
    )
    return max(firsts, default=alone)


@jit(nogil=False)
def pieces_between(pieces: np.ndarray, top: int, bottom: int) -> tuple[int, int]:
    """The first of the pieces that reach into these rows, and how many there are from it to the last."""
    found = np.flatnonzero((pieces[:, 0] < bottom) & (pieces[:, 0] + pieces[:, 2] > top))
    return (found[0], found[-1] + 1 - found[0]) if len(found) else (0, 0)


@jit(nogil=False)
def _shelve(
    pieces: np.ndarray, width: int, top: int, height: int, used: int
) -> tuple[np.ndarray, tuple[int, int, int]]:
    """Put each piece, tallest first, on the first shelf with room. Return them by row, and the last shelf.

    What a piece leaves of its shelf's height becomes a shelf too, if the lowest piece would fit there.
    """
    shelves, lowest = [(top, height, used)], pieces[:, 2].min()
    last_top, last_height, last_used = top, height, used
    for index in np.argsort(-pieces[:, 2], kind="mergesort"):
        rows, columns = pieces[index, 2], pieces[index, 3]
        number = 0
        while number < len(shelves) and (rows > shelves[number][1] or shelves[number][2] + columns > width):
            number += 1
        if number == len(shelves):
            last_top, last_height, last_used = last_top + last_height + 1, rows, 0
            shelves.append((last_top, last_height, last_used))
        top, height, used = shelves[number]
        pieces[index, 0], pieces[index, 1] = top, used
        if height - rows > lowest:
            shelves.insert(number + 1, (top + rows + 1, height - rows - 1, used))
            height = rows
        shelves[number] = (top, height, used + columns + 1)
        if top >= last_top:
            last_used = max(last_used, used + columns + 1)
    return pieces[np.argsort(pieces[:, 0], kind="mergesort")], (last_top, last_height, last_used)
