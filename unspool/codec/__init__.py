"""The image codec, with its learned and exact methods, and its `.nic` format."""

from unspool.codec.batches import WeightsError
from unspool.codec.codec import Codec
from unspool.codec.format.bitstream import read_header
from unspool.codec.format.header import MAGIC, Header
from unspool.codec.format.metadata import read_tags
from unspool.codec.learned.checkpoint import Checkpoint, load_checkpoint
from unspool.codec.learned.planning.plan import MAX_CANVAS
from unspool.codec.options import EncodeOptions
from unspool.common.band_meaning import BandMeaning

__all__ = [
    "MAGIC",
    "MAX_CANVAS",
    "BandMeaning",
    "Checkpoint",
    "Codec",
    "EncodeOptions",
    "Header",
    "WeightsError",
    "load_checkpoint",
    "read_header",
    "read_tags",
]
