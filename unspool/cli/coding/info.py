"""`unspool info`"""

from pathlib import Path

from unspool.codec import Header, read_tags
from unspool.codec.format.bitstream import parse
from unspool.tiff.metadata import names_of


def describe(path: Path) -> dict[str, object]:
    stream = parse(path, str(path))
    stream.check_tiles()
    header, size = stream.header, len(stream.data)
    facts = {
        "format": f".nic version {header.version}, checksums correct",
        "pages": header.pages if header.is_stack else None,
        "height": header.height,
        "width": header.width,
        "bands": header.bands,
        "type": header.dtype,
        "meaning": header.meaning,
        "nodata": header.nodata,
        "metadata": ", ".join(names_of(read_tags(path))) or None,
        "method": header.method,
        **(_learned(header) if header.max_error is None else _exact(header)),
        "size": f"{size:,} bytes, {8 * size / (header.pages * header.height * header.width):.3f} bits per pixel",
    }
    return {name: value for name, value in facts.items() if value is not None}


def _learned(header: Header) -> dict[str, object]:
    ranges = zip(header.ranges[::2], header.ranges[1::2], strict=True)
    return {
        "tune": header.tune,
        "quality": f"{header.quality:g}",
        "weights": header.identity,
        "value ranges": ", ".join(f"{low}-{high}" for low, high in ranges),
        "tiles": f"{len(header.groups) * header.plane_tiles} of {header.tile} pixels, {header.lanes} lanes each",
    }


def _exact(header: Header) -> dict[str, object]:
    return {
        "max error": header.max_error or "0 (lossless)",
        "tiles": f"{header.pages * header.plane_tiles} of {header.tile} pixels",
    }
