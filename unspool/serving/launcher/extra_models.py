"""The user's own models, from the repositories that `--extra-models` names.

Those that `unspool add-model` wrote are built like ours, because they need an engine for this GPU and the server's
weights. Triton sees the others through links, because it cannot load from every path that a user may have.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unspool.common.devices import Device
from unspool.common.errors import InputError
from unspool.serving.launcher.configs import read_folder_config

MADE_BY = "made_by", "unspool add-model"  # a parameter of each of its models


class ExtraModels:
    def __init__(self, repositories: Sequence[Path], device: Device) -> None:
        self.folders: dict[str, Path] = {}
        self.loose_files: list[Path] = []  # A model may read a file that lies beside it.
        for path in (path for repository in repositories for path in sorted(repository.glob("[!.]*"))):
            if not path.is_dir():
                self.loose_files.append(path)
            elif (first := self.folders.setdefault(path.name, path)) != path:
                raise InputError(f"{first} and {path} would both be the model {path.name}. Rename one.")
        self.configs: dict[str, Any] = {name: read_folder_config(path, device) for name, path in self.folders.items()}
        key, value = MADE_BY
        self.added = [
            name
            for name, config in self.configs.items()
            if key in config.parameters and config.parameters[key].string_value == value
        ]

    @property
    def others(self) -> list[str]:
        return [name for name in self.folders if name not in self.added]

    @property
    def need_completing(self) -> bool:
        """Whether a backend must fill in a config. Triton then starts each Python model twice."""
        return not all(
            config.input and config.output and (config.backend or config.platform) for config in self.configs.values()
        )

    def version(self) -> object:
        """Changes when the built repository may have to."""
        files = []
        for path in (path for name in self.added for path in sorted(self.folders[name].rglob("*"))):
            with contextlib.suppress(FileNotFoundError):
                files.append((path, path.stat().st_size, path.stat().st_mtime_ns))
        return list(self.folders), files

    def link_into(self, folder: Path) -> None:
        wanted = {path.name: path for path in (*self.loose_files, *map(self.folders.__getitem__, self.others))}
        folder.mkdir(exist_ok=True)
        for link in folder.iterdir():
            if link.readlink() == wanted.get(link.name):
                del wanted[link.name]
            else:
                link.unlink()
        for name, path in wanted.items():
            (folder / name).symlink_to(path)
