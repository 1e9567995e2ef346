"""Opening a TIFF's headers, and reporting whatever goes wrong in a parser or a codec as damage to the file."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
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
            pages = PageFinder(tiff, raw, file.name, file.identity)
            yield OpenTiff(file, raw, pages)
            pages.forget_positions()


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


def _renew_property_locks() -> None:
    """Python 3.11 locks a `cached_property` for its whole class, and tifffile reads files inside such properties."""
    for module in (tifffile.tifffile, sys.modules[PageFinder.__module__]):
        for owner in [value for value in vars(module).values() if isinstance(value, type)]:
            for member in vars(owner).values():
                if isinstance(member, cached_property):
                    member.lock = threading.RLock()  # type: ignore[attr-defined]


if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_renew_property_locks)
