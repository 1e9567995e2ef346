"""What `encode` and `decode` have in common: choosing outputs, resuming a folder and naming what is not kept."""

import argparse
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from unspool.cli.coding.folders import Folder, count
from unspool.codec import Codec
from unspool.common.errors import InputError


class Conversion(ABC):
    verb: str  # in the past tense

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.codec = args, Codec(args.checkpoint, args.device)
        self.notes: dict[str, None] = {}
        self._dropped: dict[str, list[Path]] = {}

    @abstractmethod
    def find(self, root: Path, output: Path) -> Folder: ...

    @abstractmethod
    def usual_output(self, source: Path, output: Path) -> Path:
        """For a file in the input folder, with that folder's `output`, or for a lone file, with its own folder."""

    @abstractmethod
    def is_done(self, source: Path, target: Path) -> bool:
        """For a target that exists. False if it may be replaced, and an InputError if it is something else's."""

    @abstractmethod
    def convert(self, source: Path, target: Path) -> str:
        """Write the target, and describe it."""

    def drop(self, source: Path, names: Iterable[str]) -> None:
        for name in names:
            self._dropped.setdefault(name, []).append(source)

    def run(self) -> None:
        source, chosen = self.args.input, self.args.output or self.args.output_option
        if source.is_dir():
            self._convert_folder(source, chosen or source)
        else:
            target = self._lone_output(source, chosen)
            print(f"{target}: {self.convert(source, target)}")
            self._print_notes()

    def _lone_output(self, source: Path, chosen: Path | None) -> Path:
        """One that the user did not name may be an original, so it is not replaced."""
        is_named = chosen is not None and not chosen.is_dir()
        path = chosen if chosen and is_named else self.usual_output(source, chosen or source.parent)
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"{path} is the input. Name another output.")
        if path.exists() and not (is_named or self.args.overwrite):
            raise InputError(f"{path} exists. Name an output, or name this one to replace it.")
        if not path.parent.is_dir():
            raise InputError(f"{path.parent} is not a folder. Create it, or name another output.")
        return path

    def _convert_folder(self, root: Path, output: Path) -> None:
        if output.exists() and not output.is_dir():
            raise InputError(f"{output} is a file, and {root} is a folder. Name a folder for the output.")
        folder, tally, sources = self.find(root, output), Counter[str](), dict[Path, Path]()

        def convert(source: Path) -> None:
            target = self.usual_output(source, output)
            if sources.setdefault(target, source) != source:
                raise InputError(f"{source} and {sources[target]} would both become {target}. Rename one.")
            if target.exists() and not self.args.overwrite and self.is_done(source, target):
                tally.update(kept=1)
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            self.convert(source, target)
            tally.update(made=1, read=source.stat().st_size, written=target.stat().st_size)

        folder.each(convert, root.name)
        print(
            f"{output}: {self.verb} {count(tally['made'], 'file')}, from {tally['read']:,} to {tally['written']:,} "
            f"bytes. Skipped {tally['kept']:,} already {self.verb}."
        )
        self._print_notes()
        folder.finish(expected=sources)

    def _print_notes(self) -> None:
        for name, sources in self._dropped.items():
            more = f" and {count(len(sources) - 1, 'other file')}" if len(sources) > 1 else ""
            print(f"Not kept: {name}, of {sources[0]}{more}.", file=sys.stderr)
        for note in self.notes:
            print(note, file=sys.stderr)


def in_the_way(target: Path, reason: str) -> InputError:
    return InputError(f"{target} exists, and {reason}. Name another output folder, or pass --overwrite.")
