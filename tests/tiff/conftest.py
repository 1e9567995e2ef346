import pytest

from unspool.tiff import engine, file_bytes, slabs


@pytest.fixture
def small_slabs(monkeypatch):
    """Make a small image take many slabs and several threads, as a huge one does."""
    monkeypatch.setattr(slabs, "SLAB_BYTES", 4000)
    monkeypatch.setattr(engine, "BYTES_WORTH_A_THREAD", 1000)
    monkeypatch.setattr(file_bytes, "PIECE_BYTES", 1500)
