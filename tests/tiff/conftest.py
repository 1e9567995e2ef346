import pytest

from unspool.tiff import bands, engine, storage


@pytest.fixture
def small_bands(monkeypatch):
    """Make a small image take many bands and several threads, as a huge one does."""
    monkeypatch.setattr(bands, "BAND_BYTES", 4000)
    monkeypatch.setattr(engine, "BYTES_WORTH_A_THREAD", 1000)
    monkeypatch.setattr(storage, "PIECE_BYTES", 1500)
