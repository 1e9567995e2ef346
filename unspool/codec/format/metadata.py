"""The chunk that holds the source's metadata, as TIFF tags."""

import zlib

from unspool.codec.format.bitstream import parse
from unspool.codec.format.fields import Fields, varints
from unspool.codec.format.header import invalid
from unspool.common.band_meaning import Tags
from unspool.common.errors import InputError
from unspool.common.sources import Source, source_name

TAGS_CHUNK = b"tags"
MOST_BYTES = 2**28  # once inflated


def pack_tags(tags: Tags, name: str) -> bytes:
    plain = b"".join(varints(code, kind, len(value)) + value for code, (kind, value) in sorted(tags.items()))
    if len(plain) > MOST_BYTES:
        raise InputError(f"{name} has {len(plain):,} bytes of metadata, and a .nic file holds {MOST_BYTES:,}.")
    return zlib.compress(plain, 9, -15)


def read_tags(source: Source, name: str | None = None) -> Tags:
    """The metadata that a `.nic` file kept of its source. No tile is read."""
    stream = parse(source, name or source_name(source))
    if TAGS_CHUNK not in stream.chunks:
        return {}
    tags: Tags = {}
    inflater = zlib.decompressobj(-15)
    try:
        fields = Fields(inflater.decompress(stream.chunks[TAGS_CHUNK], MOST_BYTES + 1))
        if not inflater.eof:
            raise ValueError("it does not end")
        while fields.left:
            code, kind = fields.varint(), fields.varint()
            if code >= 2**16 or code <= next(reversed(tags), -1):
                raise ValueError(f"tag {code} is out of order")
            tags[code] = kind, bytes(fields.take(fields.varint()))
    except (zlib.error, ValueError) as error:
        raise invalid(stream.name, f"unreadable metadata ({error})") from None
    return tags
