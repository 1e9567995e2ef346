"""Files on local disk or behind an fsspec URL."""

import copy
import errno
import os
import posixpath
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from unspool.common.errors import InputError, SetupError

_VERSION_MARKS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "last_modified")  # each backend has its own


class Volume:
    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self.is_local = type(filesystem) is LocalFileSystem
        self._filesystem, self._process = filesystem, os.getpid()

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

    def version(self, path: str) -> tuple[int | None, str]:
        """Its size, and something that changes when it is written."""
        with self._naming(path):
            info = self.filesystem.info(path)
        return info["size"], str(next((info[mark] for mark in _VERSION_MARKS if mark in info), ""))

    def download(self, path: str, target: Path) -> None:
        with self._naming(path):
            if self.filesystem.async_impl:  # one request, where open() would make one a block
                self.filesystem.get_file(path, str(target))
                return
            with self.filesystem.open(path, "rb") as source, target.open("wb") as sink:
                shutil.copyfileobj(source, sink, 2**22)

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of a folder's visible folders and files, sorted."""
        with self._naming(folder):
            if self.is_local:
                with os.scandir(folder) as listing:
                    found = {entry.name: _is_folder(entry) for entry in listing}
            else:
                found = {
                    entry["name"].rstrip("/").rpartition("/")[2]: entry["type"] == "directory"
                    for entry in self.filesystem.ls(folder, detail=True)
                    if entry["name"].strip("/") != folder.strip("/")
                }
        names = sorted(filter(_is_visible, found))
        return [name for name in names if found[name]], [name for name in names if not found[name]]

    def walk(self, folder: str, _above: tuple[Path, ...] = ()) -> Iterator[tuple[str, list[str]]]:
        """Each visible folder's path relative to `folder`, with its visible files.

        fsspec's own walk leaves out a folder that it cannot list, and os.walk goes round a loop of links 40 times.
        """
        if self.is_local:
            if (real := Path(folder).resolve()) in _above:
                raise InputError(f"{folder} leads back to {real}, so its files would repeat. Remove the link.")
            _above = (*_above, real)
        folders, files = self.entries(folder)
        yield "", files
        for name in folders:
            for below, files in self.walk(posixpath.join(folder, name), _above):
                yield f"{name}/{below}".rstrip("/"), files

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


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, which is reported like any other link to nothing
        return False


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
