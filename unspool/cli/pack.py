"""The `unspool pack` command."""

import argparse
import re
import sys
from typing import TYPE_CHECKING, Any

from unspool.common.cores import core_count
from unspool.common.errors import InputError

if TYPE_CHECKING:
    from unspool.loading.pack.packing import Outcome


def add_commands(subparsers: Any) -> None:
    summary = "convert an image folder or shards to WebDataset shards of .nic files"
    parser = subparsers.add_parser("pack", help=summary, description=f"{summary.capitalize()}. Run it again to resume.")
    add = parser.add_argument
    add("source", metavar="SRC", help="class folders, WebDataset tars or a Squirrel store: a path, URL or pattern")
    add("destination", metavar="DST", help="a new folder, or one that an earlier run left unfinished")
    add("-q", "--quality", type=_quality, default=3.0, help="from 1 to 6 (default: 3)")
    add("--shard", type=_job, default=(0, 1), metavar="I/N", help="do the I-th of N parts, counting from 0")
    add("--samples-per-shard", type=_positive, default=1000, metavar="N", help="for a folder (default: 1000)")
    add("--keep-bands", action="store_true", help="keep 16-bit samples and every band, instead of making 8-bit RGB")
    add("--image-field", default="image", metavar="NAME", help="the member or key of a sample that holds its image")
    add("--label-field", default="label", metavar="NAME", help="the member or key of a sample that holds its label")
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
    from unspool.loading.pack.packing import PackOptions, pack

    options = PackOptions(
        quality=args.quality,
        samples_per_shard=args.samples_per_shard,
        keep_bands=args.keep_bands,
        image_field=args.image_field,
        label_field=args.label_field,
        checkpoint=args.checkpoint,
        device=args.device,
        threads=args.threads,
        job=args.shard[0],
        jobs=args.shard[1],
    )
    _report(pack(args.source, args.destination, options), args)


def _report(outcome: "Outcome", args: argparse.Namespace) -> None:
    def total(field: str) -> Any:
        return sum(receipt[field] for receipt in outcome.receipts)

    left_out = [reason for receipt in outcome.receipts for reason in receipt["left_out"]]
    left_out += [f"{path} is outside the class folders. Move it into one." for path in outcome.outside_classes]
    if left_out:
        print(f"Left out {len(left_out):,}:", *left_out, sep="\n  ", file=sys.stderr)
    if not outcome.receipts:
        print("This job has nothing to do: there are fewer shards than jobs.")
        return
    if not total("samples"):
        raise InputError(f"Nothing that this job read from {args.source} could be converted. See the list above.")
    reused = f" ({outcome.reused:,} done earlier)" if outcome.reused else ""
    print(f"Packed {total('samples'):,} images into {len(outcome.receipts):,} shard(s){reused}.")
    before, after = total("source_bytes"), total("nic_bytes")
    change = f"{abs(before - after):,} bytes ({abs(1 - after / before):.1%}) {'saved' if after <= before else 'more'}"
    print(f"Size: {before:,} bytes to {after:,}, {change}. With labels and tar headers: {total('bytes'):,}.")
    if total("psnr_images"):
        lowest = min(receipt["psnr_min_db"] for receipt in outcome.receipts if receipt["psnr_images"])
        print(f"PSNR: mean {total('psnr_sum_db') / total('psnr_images'):.2f} dB, lowest {lowest:.2f} dB.")
