"""Writing the command's results."""

import errno
import io
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unspool_client.errors import InputError
from unspool_client.image_files import beyond_png, lost_in_png, png, tiff
from unspool_client.results import FileInfo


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


def save(path: Path, result: bytes | bytearray | np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if not isinstance(result, np.ndarray):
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


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    if path.suffix.lower() == ".npy":
        if len(arrays) > 1:
            raise InputError(f"{path} can hold one array, but the model gives {list(arrays)}. Write a .npz file.")
        return save(path, *arrays.values())
    # Not np.savez, which takes some names for its own arguments.
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    return save(path, buffer.getvalue())


def check_image_output(path: Path, info: FileInfo) -> None:
    if path.suffix.lower() == ".png" and (reason := beyond_png(info)):
        raise InputError(f"{path} cannot hold {reason}. Write a .tif or .npy file.")


def save_image(path: Path, image: np.ndarray, info: FileInfo) -> list[str]:
    """Returns the names of what a PNG does not hold."""
    if path.suffix.lower() == ".png":
        save(path, png(image))
        return lost_in_png(info)
    save(path, image if path.suffix.lower() == ".npy" else tiff(image, info, path))
    return []
