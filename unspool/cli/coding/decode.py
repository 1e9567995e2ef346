"""`unspool decode`"""

from pathlib import Path

from unspool.cli.coding.conversion import Conversion, in_the_way
from unspool.cli.coding.folders import Folder, is_nic
from unspool.common.errors import InputError
from unspool.images import describe_image, write_picture
from unspool.images.nic import decode_picture, usual_suffix


class Decoding(Conversion):
    verb = "decoded"

    def find(self, root: Path, output: Path) -> Folder:
        return Folder(root, is_nic, "a .nic file")

    def usual_output(self, source: Path, output: Path) -> Path:
        suffix = f".{self.args.format}" if self.args.format else usual_suffix(source)
        relative = source.relative_to(self.args.input) if source != self.args.input else Path(source.name)
        # a.tif.nic was named so beside a.png.nic, and becomes a.tif again.
        return output / relative.with_suffix("" if relative.stem.endswith(suffix) else suffix)

    def is_done(self, source: Path, target: Path) -> bool:
        header = self.codec.verify(source)
        size = tuple(self.args.region[2:]) if self.args.region else (header.height, header.width)
        try:
            fits = describe_image(target, page=0).shape[:2] == size
        except InputError:
            fits = False
        if not fits or target.stat().st_mtime_ns < source.stat().st_mtime_ns:
            raise in_the_way(target, f"was not decoded from {source} like this")
        return True

    def convert(self, source: Path, target: Path) -> str:
        picture = decode_picture(self.codec, source, self.args.region, self.args.page)
        top, left, *_ = self.args.region or (0, 0)
        self.drop(source, write_picture(target, picture, origin=(top, left)))
        *pages, height, width, _ = picture.pixels.shape
        return f"{f'{pages[0]} pages, ' if pages else ''}height {height}, width {width}, {picture.pixels.dtype}"
