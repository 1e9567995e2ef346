"""`unspool encode`"""

import argparse
from pathlib import Path

from unspool.cli.coding.conversion import Conversion, in_the_way
from unspool.cli.coding.folders import Folder, is_image, nic_paths
from unspool.cli.coding.originals import largest_error, not_kept, read_original
from unspool.codec import MAGIC, EncodeOptions, Header, read_tags
from unspool.codec.format.bitstream import parse
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool.images.nic import encode_picture


class Encoding(Conversion):
    verb = "encoded"

    def __init__(self, args: argparse.Namespace) -> None:
        self._options = EncodeOptions(args.quality, args.tune, args.effort, args.max_error)
        self._is_exact = args.max_error is not None
        self._targets: dict[Path, Path] = {}
        super().__init__(args)
        if self._is_exact and self._options != EncodeOptions(max_error=args.max_error):
            self.notes["--quality, --tune and --effort do not apply where there is an error bound."] = None

    def find(self, root: Path, output: Path) -> Folder:
        folder = Folder(root, is_image, "an image")
        self._targets = nic_paths(folder.files, root, output)
        return folder

    def usual_output(self, source: Path, output: Path) -> Path:
        return self._targets.get(source) or output / source.with_suffix(".nic").name

    def is_done(self, source: Path, target: Path) -> bool:
        """A sound file is never replaced unasked, since its own original may be gone."""
        try:
            stream = parse(target, str(target))
            stream.check_tiles()
        except InputError:
            with target.open("rb") as file:
                if (MAGIC + b"\2").startswith(file.read(5)):
                    return False
            raise in_the_way(target, "is not this command's") from None
        if not self._has_these_settings(stream.header):
            raise in_the_way(target, "was made with other settings")
        # A copy can keep an old modification time, but not an old change time.
        made, status = target.stat().st_mtime_ns, source.stat()
        if self._is_exact and status.st_ctime_ns >= made:
            is_current = self._holds(source, target, stream.header)
        else:
            is_current = status.st_mtime_ns <= made
        if not is_current:
            raise in_the_way(target, f"{source} has changed since")
        return True

    def _has_these_settings(self, header: Header) -> bool:
        if self._is_exact:
            return header.max_error == self._options.max_error
        wanted = round(1000 * self._options.quality), self._options.tune, self.codec.checkpoint.identity
        return (round(1000 * header.quality), header.tune, header.identity) == wanted

    def _holds(self, source: Path, target: Path, header: Header) -> bool:
        picture = read_original(source, self.args.page, takes_stacks=True)
        try:
            error = largest_error(self.codec, picture, target, header)
        except InputError:
            return False
        return error <= self.args.max_error and read_tags(target) == picture.tags

    def convert(self, source: Path, target: Path) -> str:
        picture = read_original(source, self.args.page, takes_stacks=self._is_exact)
        data = encode_picture(self.codec, picture, self._options, str(source))
        with atomic_output(target) as temporary:
            temporary.write_bytes(data)
        self.drop(source, not_kept(source, picture))
        if picture.pixels.itemsize > 1 and not self._is_exact:
            self.notes[
                "This is lossy. To measure from 16-bit samples, bound their error: --max-error 0 is lossless."
            ] = None
        return f"{len(data):,} bytes, {8 * len(data) / picture.pixels[..., 0].size:.3f} bits per pixel"
