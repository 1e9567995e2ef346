"""Patterns in paths: `{000..127}`, `{train,val}` and `*`. A name that exists is never taken for a pattern."""

import os
import posixpath
from collections.abc import Iterator
from fnmatch import fnmatchcase

from braceexpand import braceexpand

from unspool.loading.data.volumes import Volume


def expand_braces(url: str) -> list[str]:
    existing = url
    while existing and not os.path.lexists(os.path.expanduser(existing)):  # noqa: PTH111
        existing = existing.rpartition("/")[0]
    try:
        return [existing + rest for rest in braceexpand(url[len(existing) :], escape=False)]
    except ValueError:  # a brace with no partner
        return [url]


def matching_files(volume: Volume, pattern: str) -> list[str]:
    """Unlike fsspec's glob, this fails where a folder cannot be listed."""
    parts = pattern.split("/")
    fixed = 0
    while not any(mark in parts[fixed] for mark in "*?[") or (
        volume.is_local and fixed < len(parts) - 1 and os.path.lexists("/".join(parts[: fixed + 1]))
    ):
        fixed += 1
    return sorted(set(_descend(volume, "/".join(parts[:fixed]) or "/", parts[fixed:])))


def _descend(volume: Volume, folder: str, parts: list[str]) -> Iterator[str]:
    part, *rest = parts
    if part == "**":
        for below, _ in volume.walk(folder):
            yield from _descend(volume, posixpath.join(folder, below).rstrip("/"), rest or ["*"])
        return
    folders, files = volume.entries(folder)
    names = folders if rest else files
    literal = "".join(f"[{letter}]" if letter in "[?" else letter for letter in part)
    matches = [name for name in names if fnmatchcase(name, literal)] or [n for n in names if fnmatchcase(n, part)]
    for name in matches:
        path = posixpath.join(folder, name)
        yield from _descend(volume, path, rest) if rest else [path]
