"""Small datasets whose samples can be told apart: a sample's label is its number."""

import gzip
import io
import os
import sys

import msgpack
import numpy as np
import skimage.data
import webdataset
from PIL import Image

PHOTO = skimage.data.astronaut()


def child_environment(**variables):
    """Lets a child process import what this one can, whether or not it is installed."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}


def picture(number, height=40, width=48):
    top, left = 37 * number % (512 - height), 91 * number % (512 - width)
    return np.ascontiguousarray(PHOTO[top : top + height, left : left + width])


def as_file(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def psnr(first, second):
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2), 1e-9))


def write_tar(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, webdataset.TarWriter(file, compress=path.suffix != ".tar") as writer:
        for sample in samples:
            writer.write(sample)
    return path


def write_images(path, files, extension="png"):
    return write_tar(path, ({"__key__": f"key{n}", extension: file, "cls": n} for n, file in enumerate(files)))


def _numbers(sizes):
    ends = np.cumsum(sizes).tolist()
    return [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]


def write_tars(folder, sizes, suffix=".tar"):
    for shard, numbers in enumerate(_numbers(sizes)):
        samples = ({"__key__": f"key{n}", "png": as_file(picture(n)), "cls": n} for n in numbers)
        write_tar(folder / f"part-{shard:03d}{suffix}", samples)
    return folder


def packed_array(array):
    return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}


def write_squirrel(folder, sizes):
    folder.mkdir(parents=True, exist_ok=True)
    for shard, numbers in enumerate(_numbers(sizes)):
        samples = (msgpack.packb({"image": packed_array(picture(n)), "label": n, "note": "é"}) for n in numbers)
        (folder / f"part-{shard:03d}.gz").write_bytes(gzip.compress(b"".join(samples)))
    return folder


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_folders(folder, sizes):
    return write_files(folder, {f"class{n:03d}/image.png": as_file(picture(n)) for n in range(sum(sizes))})


def awkward_photographs():
    """File names and contents, each with the picture that a viewer shows."""
    shown = picture(2, 64, 96)
    image = Image.fromarray(shown)
    turned = Image.Exif()
    turned[274] = 6
    palette, gray = image.quantize(64), image.convert("L")
    alpha = np.dstack([shown, np.broadcast_to(np.where(np.arange(96) < 48, 255, 0).astype(np.uint8), (64, 96))])
    best = {"quality": 98, "subsampling": 0}
    return {
        "turned.jpg": (as_file(np.rot90(shown).copy(), "JPEG", exif=turned, **best), shown),
        "cmyk.jpg": (as_file(image.convert("CMYK"), "JPEG", **best), shown),
        "cmyk-too.tif": (as_file(image.convert("CMYK"), "TIFF"), shown),
        "progressive.JPEG": (as_file(shown, "JPEG", progressive=True, **best), shown),
        "rgb.jpg": (as_file(shown, "JPEG", keep_rgb=True, quality=98), shown),
        "gray.jpg": (as_file(gray, "JPEG", quality=98), np.asarray(gray.convert("RGB"))),
        "palette.png": (as_file(palette), np.asarray(palette.convert("RGB"))),
        "alpha.PNG": (as_file(alpha), np.where(alpha[..., 3:], shown, 255)),
        "really-png.jpg": (as_file(shown), shown),
        "deep.tiff": (as_file(np.asarray(gray).astype(np.uint16) * 257, "TIFF"), np.asarray(gray.convert("RGB"))),
        f"写真 café.v2 {'long' * 30}.jpg": (as_file(shown, "JPEG", **best), shown),
    }
