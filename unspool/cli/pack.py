"""The `unspool pack` command."""

import argparse
import re
import sys
import warnings
from typing import Any

from unspool.common.cores import core_count
from unspool.common.errors import InputError


def add_commands(subparsers: Any) -> None:
    summary = "convert an image folder or shards to WebDataset shards of .nic files"
    parser = subparsers.add_parser("pack", help=summary, description=f"C{summary[1:]}. Run it again to resume.")
    add = parser.add_argument
    add("source", metavar="SRC", help="images, WebDataset tars, a Squirrel store or parquet: a path, URL or pattern")
    add("destination", metavar="DST", help="a new folder, or one that an earlier run left unfinished")
    add("-q", "--quality", type=_quality, help="from 1 to 6 (default: the lowest that costs classifiers little)")
    add("--tune", choices=("vision", "psnr"), help="spend bytes on what models see (the default) or what people see")
    add("--effort", type=int, choices=(1, 2, 3), default=1, help="more is slower to encode, and smaller (default: 1)")
    add("--max-error", type=int, metavar="E", help="keep every band, and each sample within E; 0 is lossless")
    add("--keep-bands", action="store_true", help="keep 16-bit samples and every band, instead of making 8-bit RGB")
    add("--max-side", type=_positive, metavar="PIXELS", help="shrink larger images, with their masks and boxes")
    add("--masks", metavar="DIR", help="a folder with a mask for each image, under the image's name")
    add("--coco", metavar="FILE", help="COCO's JSON, with the boxes or captions of the images")
    add("--shard", type=_job, default=(0, 1), metavar="I/N", help="do the I-th of N parts, counting from 0")
    add("--samples-per-shard", type=_positive, default=1000, metavar="N", help="for a folder (default: 1000)")
    add("--image-field", default="image", metavar="NAME", help="the member, key or column that holds the image")
    add("--label-field", default="label", metavar="NAME", help="the member, key or column that holds the label")
    add("--checkpoint", metavar="DIR", help="a codec other than the shipped one")
    add("--device", choices=("auto", "cpu", "gpu"), default="auto")
    add("--threads", type=_positive, default=core_count(8), metavar="N", help="images at once")
    parser.set_defaults(run=_pack)


def _quality(text: str) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text) or not 1 <= float(text) <= 6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 6")
    return float(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _job(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1; four jobs are 0/4 to 3/4")
    return int(match[1]), int(match[2])


def _pack(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from unspool.loading.pack.options import PackOptions
    from unspool.loading.pack.packing import pack_files

    def warn(message: object, *_: object, **__: object) -> None:
        tqdm.write(f"Warning: {message}", sys.stderr)

    given = {name: value for name, value in vars(args).items() if name in PackOptions.__dataclass_fields__}
    options = PackOptions(**given, job=args.shard[0], jobs=args.shard[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("always", category=UserWarning, module="unspool")
        warnings.showwarning = warn
        report = pack_files(args.source, args.destination, options, keep_bands_is="--keep-bands")
    if report.left_out:
        print(f"Left out {len(report.left_out):,}:", *report.left_out, sep="\n  ", file=sys.stderr)
    if report.receipts and not report.samples:
        raise InputError(f"Nothing that this job read from {args.source} could be converted. See the list above.")
    print(report)
    for doubt in report.doubts():
        warn(doubt)
