"""Going through a folder so that no file is passed over in silence, and no bad one stops the rest."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from unspool.common.errors import InputError
from unspool.common.outputs import FULL_DISK
from unspool.images import sniff


class Folder:
    """The files that `is_wanted` accepts, at any depth, and a record of everything else."""

    def __init__(self, root: Path, is_wanted: Callable[[Path], bool], kind: str) -> None:
        self.files: list[Path] = []
        self._others: dict[Path, str] = {}
        self._failures: list[str] = []
        for parent, folders, names in os.walk(root, onerror=lambda error: self._fail(Path(error.filename), error)):
            folders.sort()
            self._others |= {
                path: "a link to a folder" for name in folders if (path := Path(parent, name)).is_symlink()
            }
            for path in (Path(parent, name) for name in sorted(names)):
                try:
                    if path.name.startswith("._") or not is_wanted(path):  # macOS leaves a ._ file beside each.
                        self._others[path] = f"not {kind}"
                    else:
                        self.files.append(path)
                except OSError as error:
                    self._fail(path, error)
        if not self.files and not self._failures:
            raise InputError(f"No file in {root} is {kind}. Check the path.")

    def _fail(self, path: Path, error: Exception) -> None:
        self._failures.append(str(error) if str(path) in str(error) else f"{path}: {error}")

    def each(self, work: Callable[[Path], None], verb: str) -> None:
        for path in tqdm(self.files, verb, unit="file", mininterval=0.1 if sys.stderr.isatty() else 10):
            try:
                work(path)
            except (InputError, OSError) as error:
                if getattr(error, "errno", None) in FULL_DISK:
                    raise
                self._fail(path, error)

    def finish(self, expected: Iterable[Path] = ()) -> None:
        """List what was left out, apart from `expected` files, and fail if any of it was wanted."""
        known = set(map(os.path.abspath, expected))
        others = [f"{path}: {reason}" for path, reason in self._others.items() if os.path.abspath(path) not in known]  # noqa: PTH100
        if others:
            print("Left out:", *others, sep="\n  ", file=sys.stderr)
        if self._failures:
            print("Failed:", *self._failures, sep="\n  ", file=sys.stderr)
            raise InputError(f"{count(len(self._failures), 'file')} failed, as listed above.")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def is_nic(path: Path) -> bool:
    return path.suffix.lower() == ".nic"


def is_image(path: Path) -> bool:
    """By its name too, so that a damaged image counts as a failure and not as some other file."""
    if Image.registered_extensions().get(path.suffix.lower()) in ("TIFF", "PNG", "JPEG", "WEBP", "BMP", "GIF", "TGA"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return sniff(file.read(16)) is not None


def nic_paths(images: list[Path], root: Path, output: Path) -> dict[Path, Path]:
    """Where each image's file goes. Images that differ only in their suffix keep it: a.png.nic and a.tif.nic."""
    stems = Counter(name for path in images for name in {str(path).casefold(), str(path.with_suffix("")).casefold()})
    paths = {}
    for image in images:
        mirrored = output / image.relative_to(root)
        whole = mirrored.with_name(f"{image.name}.nic")
        is_shared = stems[str(image.with_suffix("")).casefold()] > 1
        paths[image] = whole if is_shared or whole.exists() else mirrored.with_suffix(".nic")
    return paths
