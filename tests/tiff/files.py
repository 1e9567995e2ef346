"""Making TIFFs, whole and damaged."""

import io
import struct

import numpy as np
import tifffile

import unspool
from unspool.common.devices import to_host


def noise(shape, dtype=np.uint16, seed=0):
    generator = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return generator.normal(size=shape).astype(dtype)
    limits = np.iinfo(dtype)
    return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def tiff(pixels, **options):
    """Encode H,W or H,W,C pixels."""
    if pixels.ndim == 3:
        options.setdefault("photometric", "rgb" if pixels.shape[2] == 3 else "minisblack")
        if options.setdefault("planarconfig", "contig") == "separate":
            pixels = pixels.transpose(2, 0, 1)
    if "orientation" in options:
        options["extratags"] = [(274, "H", 1, options.pop("orientation"))]
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, metadata=None, **options)
    return file.getvalue()


def pages(*images_and_options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for image, options in images_and_options:
            writer.write(image, **{"metadata": None, **options})
    return file.getvalue()


def one_strip(data, *, height, width, bits, photometric=1, samples=1, **tags):
    """A TIFF around raw strip bytes, for layouts that tifffile does not write. Tags are given as t<code>=shorts."""
    shorts = {258: [bits], 262: [photometric], 277: [samples]} | {int(key[1:]): value for key, value in tags.items()}
    entries = {code: struct.pack("<HI2H", 3, len(value), *[*value, 0][:2]) for code, value in shorts.items()}
    entries |= {
        code: struct.pack("<HII", 4, 1, n) for code, n in {256: width, 257: height, 273: 8, 279: len(data)}.items()
    }
    directory = b"".join(struct.pack("<H", code) + entries[code] for code in sorted(entries))
    return struct.pack("<4sI", b"II*\0", 8 + len(data)) + data + struct.pack("<H", len(entries)) + directory + bytes(4)


def with_tags(data, **values):
    file = io.BytesIO(data)
    with tifffile.TiffFile(file) as opened:
        for name, value in values.items():
            opened.pages[0].tags[name].overwrite(value)
    return file.getvalue()


def segments(data):
    with tifffile.TiffFile(io.BytesIO(data)) as opened:
        return list(zip(opened.pages[0].dataoffsets, opened.pages[0].databytecounts, strict=True))


def read(source, device, dtype="float32", **options):
    """One file's H,W,C pixels, on the host."""
    batch = unspool.read_tiffs([source], dtype, device=device, **options)
    assert type(batch).__module__.startswith("numpy") == (device == "cpu")
    assert batch.flags.c_contiguous
    return to_host(batch)[0].transpose(1, 2, 0)
