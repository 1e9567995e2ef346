"""Writing the command's results. PNG is written here, because the client depends on no image library."""

import errno
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unspool_client.errors import InputError

PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by number of bands


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path], suffixes: Sequence[str], force: bool) -> None:
    """Refuse, before any work, what would lose a file."""
    if len(set(outputs)) < len(outputs):
        raise InputError("Two inputs have the same name, so one result would replace the other. Run them separately.")
    for path in outputs:
        if path.suffix.lower() not in suffixes:
            raise InputError(f"{path} must end in {' or '.join(suffixes)}.")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise InputError(f"{path} is also an input. Choose another --output.")
        if path.exists() and not force:
            raise InputError(f"{path} exists. Choose another --output, or pass --force to replace it.")


def save(path: Path, result: bytes | np.ndarray) -> None:
    if isinstance(result, np.ndarray) and path.suffix.lower() == ".png":
        result = png(result, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if isinstance(result, bytes):
                file.write(result)
            else:
                # Not np.save, which on a full disk can drop its last bytes without an error.
                array = np.ascontiguousarray(result)
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                file.write(array.reshape(-1).data)
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(f"{error.strerror}: {path}. Free some space, or choose another --output.") from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def png(image: np.ndarray, path: Path) -> bytes:
    """Floats in 0..1 become 16-bit samples."""
    image = np.atleast_3d(image)
    height, width, bands = image.shape
    if bands not in PNG_COLOUR_TYPES:
        raise InputError(f"{path} cannot hold {bands} bands, since PNG stops at 4. Write a .npy file.")
    if image.dtype.kind == "f":
        image = np.rint(image * 65535).astype(np.uint16)
    rows = np.ascontiguousarray(image, image.dtype.newbyteorder(">")).view(np.uint8).reshape(height, -1)
    filtered = np.full((height, 1 + rows.shape[1]), 2, np.uint8)  # Filter 2 stores each row less the one above.
    filtered[:, 1:] = rows
    filtered[1:, 1:] -= rows[:-1]
    header = struct.pack(">IIBBBBB", width, height, 8 * image.itemsize, PNG_COLOUR_TYPES[bands], 0, 0, 0)
    data = zlib.compress(filtered.data, 3)
    pieces = [b"IDAT" + data[start : start + 2**24] for start in range(0, len(data), 2**24)]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, *pieces, b"IEND")
    )
