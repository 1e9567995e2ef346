"""The numbers and tables that the CPU code shares with the CUDA kernels.

Numba builds them into the code that it caches, and looks only at each function's own file. After changing one, or the
wavefront, delete this folder's __pycache__.
"""

from typing import NamedTuple

LANES = 32  # rows that advance together
LAG = 3  # columns that each row is behind the one above it
MARGIN = 2  # columns on each side of a tile, which hold copies of the nearest samples
LARGEST_TILE = 512

TOKENS = 64
PLAIN_TOKENS = 16  # These stand for one residual each. The others are followed by plain bits.
SLOT_BITS = 12  # A table's frequencies add up to 2 ** SLOT_BITS.
BUCKET_BITS = 6
LOWEST_STATE = 1 << 16

FINE_GRADES = 24  # Below this grade of expected error, the prediction's fraction also picks the table.
CONTEXTS = 149
STEPPED_OCTAVES = 18  # of expected error, each with a context for eight patterns of equal neighbours
CLASSES = 11  # three activities times three directions, and a tile's first two rows
WEIGHTS = 17
CLASS_WORDS = 20  # WEIGHTS, rounded up to whole vector loads
SCALE_WEIGHTS = 9

# A model is one array of 32-bit words: a record for each band, then the alias buckets, then the listed levels.
AT_COUNT = 0  # of levels
AT_FIRST = 1  # the lowest level
AT_STRIDE = 2  # between levels, or 0 if they are listed
AT_SEED = 3  # the rank that a tile starts from
AT_SEED_ERROR = 4
AT_CALM = 5  # the activities that divide the classes
AT_BUSY = 6
AT_STEPPED = 7  # nonzero to predict by the median of W, N and their plane, in place of the weights
AT_SCALE_WEIGHTS = 8
AT_BUCKETS = AT_SCALE_WEIGHTS + SCALE_WEIGHTS  # where they start in the model
AT_LEVELS = AT_BUCKETS + 1
AT_WEIGHTS = AT_LEVELS + 2
AT_TABLES = AT_WEIGHTS + CLASSES * CLASS_WORDS  # the table of each context, numbered across all bands
BAND_WORDS = AT_TABLES + CONTEXTS + 1

COUNTING_WARPS = 4096
NO_SAMPLE = -1  # in the encoder's records, for an idle lane
BAD_CHECKSUM = 1
BAD_STREAM = 2


class ExactTile(NamedTuple):
    """A tile to decode, and the image that it goes into."""

    start: int  # of its bytes
    length: int
    checksum: int
    number: int  # in its file's index
    rows: int
    columns: int
    top: int  # from the image's corner, so negative where a region begins inside the tile
    left: int
    height: int  # of the image
    width: int
    bands: int
    sample_bytes: int
    is_signed: int
    # The GPU's addresses, filled in as the tile is sent there.
    model: int  # 0 if the page has none
    carried: int
    image: int
    terms: int  # 0 to write samples as H,W,C. Otherwise each band's gain and offset, to write float32 C,H,W


def row_pitch(columns: int) -> int:
    """Steps from a lane's row to its next. The first lane cannot start again until the last has started."""
    return max(columns + 2 * MARGIN, LANES * LAG)


def wavefront_steps(rows: int, columns: int) -> int:
    """Steps until the last sample of a tile's band."""
    last = rows - 1
    return last // LANES * max(columns + 2 * MARGIN, LANES * LAG) + last % LANES * LAG + MARGIN + columns
