"""The learned image codec and its `.nic` format."""

from unspool.codec.codec import Codec
from unspool.codec.format.bitstream import MAGIC, Header, read_header
from unspool.codec.learned.checkpoint import Checkpoint, load_checkpoint
from unspool.codec.learned.planning.plan import MAX_CANVAS

__all__ = ["MAGIC", "MAX_CANVAS", "Checkpoint", "Codec", "Header", "load_checkpoint", "read_header"]
