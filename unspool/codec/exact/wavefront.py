"""One band of one tile on the CPU. wavefront.cuh computes the same numbers.

A sample is predicted from those to its left and above, so a row cannot be split. But a row can start once the row
above is three columns ahead, so 32 rows advance together, one in each lane, and a lane then moves 32 rows
down. A lane is a thread on the GPU, and an element of a vector here: `work` has a row of lanes for each of the last few
steps, at constant offsets, so that the compiler vectorizes the loops over LANES. That is also why sums are cut to 32
bits at once. Loops that look things up stay scalar, and count to `lanes`, since unrolling them would spill registers.
"""

import numpy as np
from numpy import int32, uint32

from unspool.codec.exact import layout
from unspool.codec.exact.layout import (
    AT_BUCKETS,
    AT_BUSY,
    AT_CALM,
    AT_COUNT,
    AT_SCALE_WEIGHTS,
    AT_SEED,
    AT_SEED_ERROR,
    AT_STEPPED,
    AT_TABLES,
    AT_WEIGHTS,
    BAND_WORDS,
    BUCKET_BITS,
    CLASS_WORDS,
    CLASSES,
    FINE_GRADES,
    LAG,
    LANES,
    LOWEST_STATE,
    MARGIN,
    NO_SAMPLE,
    PLAIN_TOKENS,
    SLOT_BITS,
    STEPPED_OCTAVES,
    TOKENS,
)
from unspool.common.jit import jit

READ_AHEAD = 2 * LANES + 2  # words that a step may read past the end of a damaged stream

# Places in `work`. Ranks, errors and their running means have this step's lanes here, and earlier steps' before them.
_STEP = LANES + 8  # The two rows above lane 0's lie just before it.
_RANK, _ERROR, _MEAN = 8 + 8 * _STEP, 8 + 14 * _STEP, 8 + 16 * _STEP
_ROW, _COLUMN, _ACTIVE, _PLACE, _STATE, _NEWER, _OLDER = range(8 + 17 * _STEP, 8 + 24 * _STEP, _STEP)
_CLASS, _ACTIVITY, _LEAST, _MOST, _GUESS, _CONTEXT, _FLIP = range(8 + 24 * _STEP, 8 + 31 * _STEP, _STEP)
_GRADE, _OWN, _OTHER, _FOLDED, _END = range(8 + 31 * _STEP, 8 + 36 * _STEP, _STEP)
# From a sample's place to its neighbours'.
_W, _N = -_STEP, -LAG * _STEP - 1
_WW, _NW, _NE, _NWW, _NEE = 2 * _W, _N + _W, _N - _W, _N + 2 * _W, _N - 2 * _W
_NN, _NNW, _NNE, _NNWW, _NNEE = 2 * _N, _N + _NW, _N + _NE, _N + _NWW, _N + _NEE

row_pitch, wavefront_steps = jit(layout.row_pitch), jit(layout.wavefront_steps)


@jit(inline="always")
def _apart(first: int32, second: int32) -> int32:
    return abs(int32(first - second))


@jit(inline="always")
def _classify(work: np.ndarray, calm: int, busy: int, rows: int, columns: int) -> None:
    for lane in range(LANES):
        at = _RANK + lane
        west, north, north_west, north_east = work[at + _W], work[at + _N], work[at + _NW], work[at + _NE]
        across = int32(_apart(west, work[at + _WW]) + _apart(north, north_west) + _apart(north, north_east))
        down = int32(_apart(west, north_west) + _apart(north, work[at + _NN]) + _apart(north_east, work[at + _NNE]))
        activity, row, column = int32(across + down), work[_ROW + lane], work[_COLUMN + lane]
        kind = 3 * ((activity > calm) + (activity > busy)) + (across > int32(2 * down)) + 2 * (down > int32(2 * across))
        work[_CLASS + lane] = int32(CLASSES - 2 + row) if row < 2 else int32(kind)
        work[_ACTIVITY + lane] = activity
        work[_LEAST + lane] = min(min(west, north), min(north_west, north_east))
        work[_MOST + lane] = max(max(west, north), max(north_west, north_east))
        is_active = (row < rows) & (column >= 0) & (column < columns)
        work[_ACTIVE + lane] = -int32(is_active)
        work[_PLACE + lane] = int32(row * columns + column) if is_active else int32(rows * columns)


@jit(inline="always")
def _weigh(work: np.ndarray, lanes: int, band: np.ndarray) -> None:
    for lane in range(lanes):
        at, first = _RANK + lane, AT_WEIGHTS + (work[_CLASS + lane] & 15) * CLASS_WORDS
        work[_GUESS + lane] = (
            band[first] * work[at + _W] + band[first + 1] * work[at + _N] + band[first + 2] * work[at + _NW]
            + band[first + 3] * work[at + _NE] + band[first + 4] * work[at + _WW] + band[first + 5] * work[at + _NN]
            + band[first + 6] * work[at + _NWW] + band[first + 7] * work[at + _NEE] + band[first + 8] * work[at + _NNW]
            + band[first + 9] * work[at + _NNE] + band[first + 10] * work[at + _NNWW]
            + band[first + 11] * work[at + _NNEE] + band[first + 12] * work[_LEAST + lane]
            + band[first + 13] * work[_MOST + lane] + band[first + 14] * work[_NEWER + lane]
            + band[first + 15] * work[_OLDER + lane] + band[first + 16]
        )  # fmt: skip


@jit(inline="always")
def _choose_contexts(work: np.ndarray, scale: tuple[int, ...], highest: int32) -> None:
    for lane in range(LANES):
        at = _ERROR + lane
        guess = min(max(int32(work[_GUESS + lane] >> 4), int32(0)), highest)
        whole = int32(int32(guess + 32) >> 6)
        fraction = int32(guess - 64 * whole)
        mean = int32(int32(work[_MEAN + lane + _W] + work[_MEAN + lane + _NEE]) >> 1)
        activity, newer = work[_ACTIVITY + lane], work[_NEWER + lane]
        expected = int32(
            scale[0] * work[at + _W] + scale[1] * work[at + _N] + scale[2] * (work[at + _NW] + work[at + _NE])
            + scale[3] * (work[at + _WW] + work[at + _NWW] + work[at + _NEE]) + scale[4] * mean + scale[5] * activity
            + scale[6] * whole + scale[7] * abs(newer) + scale[8]
        )  # fmt: skip
        # A float's exponent and first two bits are the logarithm, in quarters of an octave.
        exact = np.float32(min(max(int32(expected >> 7), int32(4)), int32(2**21 - 1)))
        grade = int32((np.float32(exact).view(int32) >> 21) - 4 * 129)
        is_fine = grade < FINE_GRADES
        fine = int32(1 + 4 * grade + min(int32(abs(fraction) >> 3), int32(3)))
        context = fine if is_fine else int32(1 + 3 * FINE_GRADES + grade)
        work[_CONTEXT + lane] = context if int32(activity | newer) else int32(0)
        work[_FLIP + lane] = -int32(is_fine & (fraction < 0))
        work[_GUESS + lane], work[_MEAN + lane] = guess, mean
        work[_GRADE + lane] = grade


@jit(inline="always")
def _guess_steps(work: np.ndarray) -> None:
    for lane in range(LANES):
        west, north, north_west = work[_RANK + lane + _W], work[_RANK + lane + _N], work[_RANK + lane + _NW]
        work[_GUESS + lane] = min(max(int32(west + north - north_west), min(west, north)), max(west, north)) << 10


@jit(inline="always")
def _choose_stepped_contexts(work: np.ndarray) -> None:
    for lane in range(LANES):
        at = _RANK + lane
        west, north, north_west, north_east = work[at + _W], work[at + _N], work[at + _NW], work[at + _NE]
        pattern = int32((west == north_west) + 2 * (north == north_west) + 4 * (north == north_east))
        context = int32(1 + 8 * min(int32(work[_GRADE + lane] >> 2), int32(STEPPED_OCTAVES - 1)) + pattern)
        work[_CONTEXT + lane] = context if work[_CONTEXT + lane] else int32(0)
        work[_FLIP + lane] = -int32(int32(16 * (west + north + north_west + north_east)) < work[_GUESS + lane])


@jit(inline="always")
def _refill(work: np.ndarray, lanes: int, stream: np.ndarray, cursor: int) -> int:
    """Give the next word to each lane whose state is low. Unsigned indices spare the test for a negative one."""
    at = np.uint64(cursor)
    for lane in range(lanes):
        state = uint32(work[_STATE + lane])
        is_low, filled = state < uint32(LOWEST_STATE), uint32(state << 16 | stream[at])
        work[_STATE + lane] = filled if is_low else state
        at += np.uint64(is_low)
    return int(np.int64(at))


@jit(inline="always")
def _read_ranks(
    work: np.ndarray, lanes: int, band: np.ndarray, buckets: np.ndarray, stream: np.ndarray, cursor: int
) -> int:
    for lane in range(lanes):
        table = band[AT_TABLES + uint32(work[_CONTEXT + lane])]
        at = np.uint64(uint32(2 * (table * TOKENS + (work[_STATE + lane] >> BUCKET_BITS & TOKENS - 1))))
        work[_OWN + lane], work[_OTHER + lane] = buckets[at], buckets[at + np.uint64(1)]
    every = int32(0)
    for lane in range(LANES):
        state, own, other, active = work[_STATE + lane], work[_OWN + lane], work[_OTHER + lane], work[_ACTIVE + lane]
        bucket, cutoff = int32(state >> BUCKET_BITS & TOKENS - 1), int32(own & 127)
        beyond = int32((state & (1 << BUCKET_BITS) - 1) - cutoff)
        entry = int32(bucket | own >> 7 << 6 | cutoff << 19) if beyond < 0 else other
        after = int32(int32(entry >> 6 & 0x1FFF) * int32(uint32(state) >> SLOT_BITS) + int32(entry >> 19) + beyond)
        work[_STATE + lane] = after if active else state
        work[_FOLDED + lane] = token = int32(entry & 63 & active)
        every = int32(every | token)
    cursor = _refill(work, lanes, stream, cursor)
    if every >= PLAIN_TOKENS:
        for lane in range(LANES):
            token, state = work[_FOLDED + lane], uint32(work[_STATE + lane])
            bits = int32((token >> 2) - 2 & 15) if token >= PLAIN_TOKENS else int32(0)
            high = int32(4 | token & 3) if token >= PLAIN_TOKENS else token
            kept = uint32(state >> uint32(bits & 15))
            work[_FOLDED + lane] = int32(int32(high - kept) << (bits & 15)) + int32(state)
            work[_STATE + lane] = kept
        cursor = _refill(work, lanes, stream, cursor)
    for lane in range(LANES):
        folded, flip = work[_FOLDED + lane], work[_FLIP + lane]
        residual = int32(int32(int32(folded >> 1) ^ int32(-(folded & 1)) ^ flip) - flip)
        work[_RANK + lane] = int32(int32(int32(work[_GUESS + lane] + 32) >> 6) - residual) & 0xFFFF
    return min(cursor, len(stream) - READ_AHEAD + 1)


@jit(inline="always")
def _remember(work: np.ndarray, pitch: int) -> None:
    """Record this step's errors, fill the margins, and move each lane on."""
    for lane in range(LANES):
        rank, mean, column = work[_RANK + lane], work[_MEAN + lane], work[_COLUMN + lane]
        residual = int32(64 * rank - work[_GUESS + lane])
        error = abs(residual)
        mean = int32(mean + (int32(error - mean) >> 3))
        is_active, starts = work[_ACTIVE + lane] != 0, column == -MARGIN
        above = work[_RANK + lane + _NEE], work[_ERROR + lane + _NEE], work[_MEAN + lane + _NEE]
        before = work[_RANK + lane + _W], work[_ERROR + lane + _W], work[_MEAN + lane + _W]
        work[_RANK + lane] = rank if is_active else above[0] if starts else before[0]
        work[_ERROR + lane] = error if is_active else above[1] if starts else before[1]
        work[_MEAN + lane] = mean if is_active else above[2] if starts else before[2]
        work[_OLDER + lane] = work[_NEWER + lane]
        work[_NEWER + lane] = min(max(int32(residual >> 4), int32(-32767)), int32(32767))
        wraps = column == pitch - MARGIN - 1
        work[_COLUMN + lane] = int32(-MARGIN) if wraps else int32(column + 1)
        work[_ROW + lane] += LANES * wraps


@jit
def walk(
    model: np.ndarray,
    number: int,
    rows: int,
    columns: int,
    ranks: np.ndarray,
    carried: np.ndarray,
    records: np.ndarray,
    states: np.ndarray,
    stream: np.ndarray,
    cursor: int,
) -> int:
    """Go through band `number` of a tile, and return the cursor.

    With a stream, which ends in READ_AHEAD spare words, decode it into `ranks`, which is flat and has a spare element
    for idle lanes. With an empty one, fill `records` with context << 16 | folded residual for each step and lane.
    `carried` takes residuals from each band to the next two.
    """
    band = model[number * BAND_WORDS : (number + 1) * BAND_WORDS].copy()
    buckets, highest = model[band[AT_BUCKETS] :], int32(64 * (band[AT_COUNT] - 1))
    given = band[AT_SCALE_WEIGHTS:]
    scale = given[0], given[1], given[2], given[3], given[4], given[5], given[6], given[7], given[8]
    calm, busy, is_stepped = band[AT_CALM], band[AT_BUSY], band[AT_STEPPED] != 0
    pitch, decoding, is_last = row_pitch(columns), len(stream) > 0, (number + 1) * BAND_WORDS == band[AT_BUCKETS]

    work, lanes = np.zeros(_END, int32), min(rows, LANES)
    work[: _RANK + LANES], work[_RANK + LANES : _MEAN + LANES] = band[AT_SEED], band[AT_SEED_ERROR]
    for lane in range(LANES):
        work[_ROW + lane], work[_COLUMN + lane] = lane, -MARGIN - LAG * lane
        work[_STATE + lane] = states[lane]
    # What the last lane leaves for the first, which is this many steps behind it on the next row.
    delayed, turn = np.zeros((pitch - LANES * LAG + 1, 4), int32), 0

    for step in range(wavefront_steps(rows, columns)):
        first = (step & 0xFFFFFF) * LANES
        if number:
            for lane in range(LANES):
                work[_NEWER + lane], work[_OLDER + lane] = np.int16(carried[first + lane]), carried[first + lane] >> 16
        else:
            for lane in range(LANES):
                work[_NEWER + lane], work[_OLDER + lane] = 0, 0
        _classify(work, calm, busy, int32(rows), int32(columns))
        if is_stepped:
            _guess_steps(work)
        else:
            _weigh(work, lanes, band)
        _choose_contexts(work, scale, highest)
        if is_stepped:
            _choose_stepped_contexts(work)
        if decoding:
            cursor = _read_ranks(work, lanes, band, buckets, stream, cursor)
            for lane in range(lanes):
                ranks[uint32(work[_PLACE + lane])] = work[_RANK + lane]
        else:
            for lane in range(LANES):
                work[_RANK + lane] = ranks[uint32(work[_PLACE + lane])]
            for lane in range(LANES):
                flip = work[_FLIP + lane]
                residual = np.int16(((work[_GUESS + lane] + 32 >> 6) - work[_RANK + lane] ^ flip) - flip)
                record = work[_CONTEXT + lane] << 16 | (residual << 1 ^ residual >> 15) & 0xFFFF
                records[first + lane] = record if work[_ACTIVE + lane] else NO_SAMPLE
        _remember(work, int32(pitch))
        if not is_last:
            for lane in range(LANES):
                carried[first + lane] = work[_OLDER + lane] << 16 | work[_NEWER + lane] & 0xFFFF

        last = LANES - 1
        delayed[turn, 0], delayed[turn, 1] = work[_RANK + last], work[_RANK + last + _N]
        delayed[turn, 2], delayed[turn, 3] = work[_ERROR + last], work[_MEAN + last]
        turn = turn + 1 if turn + 1 < len(delayed) else 0
        if step + LAG < pitch:  # Above the tile lie the first row's own samples, delayed.
            passed = work[_RANK], work[_RANK], work[_ERROR], work[_MEAN]
        else:
            passed = delayed[turn, 0], delayed[turn, 1], delayed[turn, 2], delayed[turn, 3]
        work[_RANK - 1], work[_RANK - 1 + _N], work[_ERROR - 1], work[_MEAN - 1] = passed
        for place in range(16 * _STEP):
            work[place] = work[place + _STEP]
    for lane in range(LANES):
        states[lane] = work[_STATE + lane]
    return cursor
