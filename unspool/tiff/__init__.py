"""Reading TIFFs of any size and layout, a band at a time."""

from unspool.tiff.handoff import for_dali
from unspool.tiff.layout import describe_tiff
from unspool.tiff.reading import read_tiffs

__all__ = ["describe_tiff", "for_dali", "read_tiffs"]
