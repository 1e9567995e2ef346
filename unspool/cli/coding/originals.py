"""Reading the original of a `.nic` file, and comparing the two."""

from pathlib import Path

import numpy as np

from unspool.codec import Codec, Header
from unspool.common.devices import to_host
from unspool.common.errors import InputError
from unspool.images import Picture, read_picture
from unspool.tiff import SeveralPagesError

_COMPARED_AT_ONCE = 2**22
# What GDAL keeps beside an image.
_ADDED_SUFFIXES, _OTHER_SUFFIXES = (".aux.xml", ".ovr", ".msk"), (".tfw", ".pgw", ".jgw", ".wld", ".prj")


def read_original(path: Path, page: int | None, *, takes_stacks: bool) -> Picture:
    try:
        return read_picture(path, page="all" if page is None and takes_stacks else page, metadata=True)
    except SeveralPagesError as error:
        cause = "They differ in size, type or colours." if takes_stacks else "Only --max-error keeps a whole stack."
        raise error.advising(f"{cause} Choose one with --page 0 to --page {error.pages - 1}.") from None


def not_kept(path: Path, picture: Picture) -> list[str]:
    beside = {suffix: path.with_name(path.name + suffix) for suffix in _ADDED_SUFFIXES}
    beside |= {suffix: path.with_suffix(suffix) for suffix in _OTHER_SUFFIXES}
    return [*picture.dropped, *(f"the {suffix} file beside it" for suffix, file in beside.items() if file.exists())]


def largest_error(codec: Codec, original: Picture, path: Path, header: Header, page: int | None = None) -> int:
    """Raises InputError if the file has another shape or type, or if it moves nodata."""
    stack = original.pixels if original.pixels.ndim == 4 else original.pixels[None]
    pages = range(header.pages) if page is None or header.pages == 1 else [page]
    found = (len(pages), header.height, header.width, header.bands)
    if (stack.shape, stack.dtype) != (found, header.dtype):
        raise InputError(
            f"{path} holds {_size(found, header.dtype)}, and the original {_size(stack.shape, stack.dtype)}."
        )
    largest = 0
    for number, pixels in zip(pages, stack, strict=True):
        expected, decoded = pixels.reshape(-1), to_host(codec.decode(path, page=number)).reshape(-1)
        for start in range(0, len(expected), _COMPARED_AT_ONCE):
            before, after = (samples[start : start + _COMPARED_AT_ONCE] for samples in (expected, decoded))
            largest = max(largest, int(np.abs(before.astype(np.int32) - after).max()))
            if header.nodata is not None and ((before == header.nodata) != (after == header.nodata)).any():
                raise InputError(f"{path} has nodata in other places than the original.")
    return largest


def _size(shape: tuple[int, ...], dtype: np.dtype) -> str:
    return f"{' x '.join(map(str, shape))} (pages, height, width, bands) of {dtype}"
