"""The `encode`, `decode` and `info` commands."""

import argparse
from pathlib import Path
from typing import Any

import unspool
from unspool.common.devices import to_host
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output


def _output(args: argparse.Namespace, suffix: str) -> Path:
    """The path asked for, or the input's with another suffix. That one may be the original, so it is not replaced."""
    chosen = args.output or args.output_option
    path = chosen or args.input.with_suffix(suffix)
    if path.exists() and path.samefile(args.input):
        raise InputError(f"{path} is the input. Name another output.")
    if not chosen and path.exists():
        raise InputError(f"{path} exists. Name an output, or name this one to replace it.")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent} is not a folder. Create it, or name another output.")
    return path


def _encode(args: argparse.Namespace) -> None:
    from unspool.images import read_image

    image, path = read_image(args.input), _output(args, ".nic")
    data = unspool.Codec(args.checkpoint, args.device).encode(image, args.quality)
    with atomic_output(path) as temporary:
        temporary.write_bytes(data)
    print(f"{path}: {len(data):,} bytes, {8 * len(data) / image.shape[0] / image.shape[1]:.3f} bits per pixel")


def _decode(args: argparse.Namespace) -> None:
    from unspool.codec import read_header
    from unspool.images import write_image

    path = _output(args, ".png" if read_header(args.input).bands in (1, 3) else ".tif")
    image = to_host(unspool.Codec(args.checkpoint, args.device).decode(args.input, args.region))
    write_image(path, image)
    print(f"{path}: height {image.shape[0]}, width {image.shape[1]}, {image.dtype}")


def _info(args: argparse.Namespace) -> None:
    from unspool.codec.format.bitstream import parse

    for path in args.inputs:
        stream = parse(path, str(path))
        stream.check_tiles()
        header, size = stream.header, len(stream.data)
        facts = {
            "format": f".nic version {header.version}, checksums correct",
            "height": header.height,
            "width": header.width,
            "bands": header.bands,
            "type": header.dtype,
            "value ranges": ", ".join(
                f"{low}-{high}" for low, high in zip(header.ranges[::2], header.ranges[1::2], strict=True)
            ),
            "quality": f"{header.quality:g}",
            "weights": header.identity,
            "tiles": f"{len(stream.checksums)} of {header.tile} pixels, {header.lanes} lanes each",
            "size": f"{size:,} bytes, {8 * size / header.height / header.width:.3f} bits per pixel",
        }
        print(path, *(f"  {name + ':':14}{value}" for name, value in facts.items()), sep="\n")


def add_commands(commands: Any) -> None:
    encode = commands.add_parser("encode", help="compress a TIFF, PNG or JPEG to a .nic file (lossy)")
    encode.add_argument("-q", "--quality", type=float, default=3, help="1.0 to 6.0 (default 3)")
    encode.set_defaults(run=_encode)

    decode = commands.add_parser("decode", help="decompress a .nic file to a PNG or TIFF")
    decode.add_argument("--region", type=int, nargs=4, metavar=("TOP", "LEFT", "HEIGHT", "WIDTH"))
    decode.set_defaults(run=_decode)

    for command in (encode, decode):
        command.add_argument("input", type=Path)
        output = command.add_mutually_exclusive_group()
        output.add_argument("output", type=Path, nargs="?", help="default: the input's name with a new suffix")
        output.add_argument("-o", "--output", type=Path, dest="output_option", metavar="OUTPUT")
        command.add_argument("--checkpoint", type=Path, help="default: the shipped codec")
        command.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")

    info = commands.add_parser("info", help="check and describe .nic files")
    info.add_argument("inputs", type=Path, nargs="+")
    info.set_defaults(run=_info)
