from types import SimpleNamespace

import numpy as np
import pytest

from unspool.codec.learned.planning.canvas import Canvas


def sheets_for(rows, halo=2):
    canvas = Canvas(400, halo)
    canvas.rows = rows
    return list(canvas.sheets([48, 96, 192]))


@pytest.mark.parametrize(
    ("rows", "heights"), [(48, [48]), (49, [96]), (97, [96, 48]), (140, [96, 48]), (141, [192]), (303, [192, 96, 48])]
)
def test_two_low_sheets_replace_a_mostly_empty_tall_one(rows, heights):
    assert [sheet.rows for sheet in sheets_for(rows)] == heights


@pytest.mark.parametrize("halo", [2, 4])
def test_every_row_is_kept_once_and_with_its_halo(halo):
    for rows in range(1, 600):
        sheets = sheets_for(rows, halo)
        assert [row for sheet in sheets for row in range(sheet.keep_from, sheet.keep_to)] == list(range(rows))
        for sheet in sheets:
            assert sheet.top <= max(0, sheet.keep_from - halo)
            assert sheet.top + sheet.rows >= min(rows, sheet.keep_to + halo)


@pytest.mark.parametrize("seed", range(10))
def test_pieces_of_several_plans_keep_their_gutters_and_waste_little(seed):
    random, canvas, taken = np.random.default_rng(seed), Canvas(400, 2), np.zeros((4000, 401), int)
    for count in (256, 3, 1, 100):
        plan = SimpleNamespace(pieces=np.zeros((count, 4), np.int64))
        plan.pieces[:, 2:] = random.lognormal(2.9, 0.45, (count, 2)).clip(1, 400)
        canvas.place(plan)
        for top, left, rows, columns in plan.pieces:
            assert plan.canvas_rows.start <= top < top + rows <= plan.canvas_rows.stop
            assert left + columns <= 400
            taken[top : top + rows + 1, left : left + columns + 1] += 1
        assert count != 256 or taken[: canvas.rows].mean() > 0.85
    assert taken.max() == 1
