"""Putting built models into a repository that may hold other people's.

A record at the top of the repository lists each file that a build wrote, with its checksum. The next build replaces or
removes only those files, and only if they are as it left them. It does not touch a file that is already right, so a
Triton that polls the repository reloads only the models that changed.
"""

import contextlib
import hashlib
import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool.serving.launcher.configs import read_config, read_folder_config, source_repository

RECORD = ".unspool-build"

Checksums: TypeAlias = dict[str, str]  # by path within the repository


def check_output(output: Path) -> None:
    """Most likely a folder that holds other things and no model was named by mistake."""
    patterns = (f"{RECORD}*", "*/config.pbtxt", "*/[0-9]*/model.*")
    if output.is_file() or (any(output.glob("[!.]*")) and not any(any(output.glob(each)) for each in patterns)):
        raise InputError(
            f"{output} was not made by `unspool build`, and holds no models. "
            "Choose a model repository, or a new or empty folder."
        )


def install(staged: Path, output: Path, label: str, force: bool, renaming: str) -> None:
    """Builds of different labels have records of their own. `renaming` is the advice if a model's name is taken."""
    record = output / (f"{RECORD}-{label}" if label else RECORD)
    new, old = checksums(staged, staged.rglob("*")), read_record(record)
    present = checksums(output, [output / path for path in new | old])
    check_names(output, new, old, present, renaming)
    if not force and (edited := [path for path in present if present[path] not in (old.get(path), new.get(path))]):
        others = f" (nor are {len(edited) - 1} other files)" if edited[1:] else ""
        raise InputError(
            f"{output / edited[0]} is not as Unspool left it{others}. "
            "Move your changes elsewhere, or pass --force to replace them."
        )
    if record.is_file() and not record.stat().st_size:
        keep_newer_sources(record, (path for path in old if old[path] != new.get(path)))
    folders = {output / folder.relative_to(staged) for folder in staged.rglob("*") if folder.is_dir()}
    made = sorted(folder for folder in {output, *folders} if not folder.exists())
    try:
        # Every file is copied before any takes its name, so that a full disk cannot leave a mixture of two builds.
        with contextlib.ExitStack() as renames:
            for folder in made:
                folder.mkdir(parents=True)
            renames.enter_context(atomic_output(record)).write_text(json.dumps(new, indent=1))
            for path in (path for path in new if present.get(path) != new[path]):
                shutil.copyfile(staged / path, renames.enter_context(atomic_output(output / path)))
            for path in present.keys() - new.keys():
                (output / path).unlink()
    except BaseException:
        remove_empty(made)
        raise
    for model in models(old) - models(new):
        shutil.rmtree(output / model / "1" / "__pycache__", ignore_errors=True)  # Triton's Python wrote it.
    for model in models(old):
        remove_empty([each for each in (output / model, *(output / model).rglob("*")) if each not in folders])


def checksums(root: Path, paths: Iterable[Path]) -> Checksums:
    found = {}
    for path in sorted(filter(Path.is_file, paths)):
        with path.open("rb") as file:
            found[str(path.relative_to(root))] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def models(files: Checksums) -> set[str]:
    return {Path(path).parts[0] for path in files}


def check_names(output: Path, new: Checksums, old: Checksums, present: Checksums, renaming: str) -> None:
    for model in sorted(models(new) - models(old)):
        config = f"{model}/config.pbtxt"
        if any(path.is_file() for path in (output / model).rglob("*")) and present.get(config) != new[config]:
            raise InputError(
                f"{output} already has a model called {model}, which this command did not write. {renaming}"
            )


def read_record(record: Path) -> Checksums:
    if not record.is_file():
        return {}
    if not record.stat().st_size:
        return unlisted_files(record.parent)
    try:
        files = dict(json.loads(record.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{record} is damaged. Delete it and Unspool's models, and build again.") from error
    return {path: checksum for path, checksum in files.items() if Path(path).parts[0] not in ("/", "..")}


def unlisted_files(output: Path) -> Checksums:
    """Version 0.1.0 left an empty record. Its models are known by their names and tensors."""
    paths: list[Path] = []
    for name in (folder.name for folder in source_repository().iterdir()):
        found, ours = read_folder_config(output / name, "gpu"), read_config(name, "gpu")
        tensors = [{tensor.name for tensor in (*config.input, *config.output)} for config in (found, ours)]
        script = output / name / "1" / "model.py"
        if found.output and tensors[0] <= tensors[1] and (not script.exists() or b"unspool." in script.read_bytes()):
            files = ("config.pbtxt", "1/model.py", "1/model.dali", "1/model.onnx", "1/model.plan")
            paths += [*(output / name / file for file in files), *(output / name).glob("1/codec/*")]
    return checksums(output, paths)


def keep_newer_sources(record: Path, files: Iterable[str]) -> None:
    """An empty record has no checksums, but it was written last. So a newer config or script may have been edited."""
    for name in files:
        path = record.parent / name
        if path.suffix in (".pbtxt", ".py") and path.stat().st_mtime > record.stat().st_mtime:
            kept = shutil.copyfile(path, record.with_name(f"{Path(name).parts[0]}.previous{path.suffix}"))
            print(f"{path} may have been edited, so it is kept as {kept}.", file=sys.stderr)


def remove_empty(folders: list[Path]) -> None:
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()
