"""Reading TIFFs of any size and layout, a slab at a time."""

from unspool.tiff.alike import describe_tiff
from unspool.tiff.pages import SeveralPagesError
from unspool.tiff.reading import read_tiffs

__all__ = ["SeveralPagesError", "describe_tiff", "read_tiffs"]
