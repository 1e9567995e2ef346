"""The `.nic` container in any version. docs/format.md is its specification."""

from unspool.codec.format import version1, version2
from unspool.codec.format.header import MAGIC, STEP_OCTAVE, Bitstream, Header, no_header
from unspool.codec.format.version2 import write
from unspool.common.errors import InputError
from unspool.common.sources import Source, open_source, source_name

__all__ = ["CELL_LATENTS", "LATENT_PIXELS", "STEP_OCTAVE", "Bitstream", "Header", "parse", "read_header", "write"]

LATENT_PIXELS = 16  # A latent stands for a square of this many pixels a side,
CELL_LATENTS = 4  # and a hyper-latent's cell for a square of this many latents.


def parse(source: Source, name: str) -> Bitstream:
    if type(source) is bytes:
        data, start = memoryview(source), source[:128]
    else:
        data = open_source(source, name)  # type: ignore[assignment]
        start = bytes(data[:128])
    if start.startswith(version2.START):
        return version2.parse(data, start, name)
    if start.startswith(MAGIC + b"\1"):
        return version1.parse(data, name)
    if not start or not MAGIC.startswith(start[:4]):
        found = f"it starts with {start[:4]!r}" if start else "it is empty"
        raise InputError(f"{name} is not a .nic file: {found}. Encode images with `unspool encode` first.")
    if len(start) > 4:
        raise InputError(f"{name} has .nic version {start[4]}, not 1 or 2. Upgrade Unspool, unless it is damaged.")
    raise no_header(name, len(start))


def read_header(source: Source, name: str | None = None) -> Header:
    """Check a `.nic` file's header and length, and return what it says. No tile is read."""
    return parse(source, name or source_name(source)).header
