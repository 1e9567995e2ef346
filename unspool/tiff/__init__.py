"""Reading TIFFs of any size and layout, a slab at a time."""

from unspool.tiff.layout import describe_tiff
from unspool.tiff.reading import read_tiffs

__all__ = ["describe_tiff", "read_tiffs"]
