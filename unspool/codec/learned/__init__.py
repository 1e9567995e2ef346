"""The learned, lossy method."""
