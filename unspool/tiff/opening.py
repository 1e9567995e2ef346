"""Opening a TIFF's headers, and reporting whatever goes wrong in a parser or a codec as damage to the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import tifffile

from unspool.common.errors import InputError, SetupError
from unspool.tiff.directories import SIGNATURES, RawTiff
from unspool.tiff.file_bytes import FileBytes
from unspool.tiff.pages import PageFinder


class OpenTiff(NamedTuple):
    file: FileBytes
    raw: RawTiff
    pages: PageFinder


@contextmanager
def open_tiff(file: FileBytes) -> Iterator[OpenTiff]:
    with file.open() as opened, damage_reported(file.name, "its TIFF header"):

        def read(offset: int, count: int) -> bytes:
            opened.seek(offset)
            return opened.read(count)

        if read(0, 4) not in SIGNATURES:
            raise InputError(
                f"{file.name} {'is not a TIFF file' if file.size else 'is empty'}. Pass a TIFF or a BigTIFF."
            )
        raw = RawTiff(read, file.size)
        opened.seek(0)
        # A header can name other files. tifffile opens those only beside a file that has a descriptor, as ours has not.
        with tifffile.TiffFile(opened, name="image.tif", is_scanimage=False) as tiff:
            yield OpenTiff(file, raw, PageFinder(tiff, raw, file.name, file.identity))


@contextmanager
def damage_reported(name: str, part: str) -> Iterator[None]:
    """Parsers and codecs raise nearly every kind of exception on damaged input."""
    try:
        yield
    except (InputError, SetupError):
        raise
    except Exception as error:
        raise damaged(name, part, error) from error


def damaged(name: str, part: str, error: Exception) -> InputError:
    return InputError(f"{name} is truncated or damaged: {part} cannot be decoded ({error}). Copy or export it again.")
