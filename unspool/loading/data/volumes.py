"""Files on local disk or behind an fsspec URL."""

import copy
import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from unspool.common.errors import InputError, SetupError


class Volume:
    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self._filesystem = filesystem
        self._process = os.getpid()
        self.is_local = type(filesystem) is LocalFileSystem

    @property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        if self._process != os.getpid():  # connections do not survive a fork; a copy makes its own
            self._filesystem, self._process = copy.copy(self._filesystem), os.getpid()
        return self._filesystem

    def display_name(self, path: str) -> str:
        return path if self.is_local else self.filesystem.unstrip_protocol(path)

    def read(self, path: str) -> bytes:
        with self._naming(path):
            return Path(path).read_bytes() if self.is_local else self.filesystem.cat_file(path)

    def size(self, path: str) -> int:
        with self._naming(path):
            return self.filesystem.size(path)

    def download(self, path: str, target: Path) -> None:
        with self._naming(path):
            if self.filesystem.async_impl:  # one request, where open() would make one a block
                self.filesystem.get_file(path, str(target))
                return
            with self.filesystem.open(path, "rb") as source, target.open("wb") as sink:
                shutil.copyfileobj(source, sink, 2**22)

    def walk(self, folder: str) -> Iterator[tuple[str, list[str]]]:
        """Each visible folder's path relative to `folder`, with its visible files."""

        def fail(error: OSError) -> None:
            raise error

        with self._naming(folder):
            tree = os.walk(folder, onerror=fail, followlinks=True) if self.is_local else self.filesystem.walk(folder)
            for parent, folders, files in tree:
                folders[:] = filter(_is_visible, folders)
                yield parent[len(folder) :].strip("/"), sorted(filter(_is_visible, files))

    @contextmanager
    def _naming(self, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each fsspec backend has errors of its own
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            raise InputError(
                f"{self.display_name(path)} cannot be read ({cause}). Check the path and the permissions."
            ) from error


def _is_visible(name: str) -> bool:
    return bool(name) and not name.startswith(".") and name != "__MACOSX"


def locate(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Volume, str]:
    if "://" not in url:  # a plain path may contain "::", which fsspec would take for a chain of filesystems
        return Volume(LocalFileSystem()), str(Path(url).expanduser().absolute())
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **(storage_options or {}))
    except ImportError as error:
        raise SetupError(f"{url} needs an fsspec backend that is not installed: {error}") from error
    except ValueError as error:
        raise InputError(f"{url} cannot be opened: {error}. Give a path or an fsspec URL.") from error
    return Volume(filesystem), path
