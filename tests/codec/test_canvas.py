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
