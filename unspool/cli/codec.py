"""The arguments of `encode`, `decode`, `verify` and `info`. Their work is imported only when one of them runs."""

import argparse
from pathlib import Path
from typing import Any


def _encode(args: argparse.Namespace) -> None:
    from unspool.cli.coding.encode import Encoding

    Encoding(args).run()


def _decode(args: argparse.Namespace) -> None:
    from unspool.cli.coding.decode import Decoding

    Decoding(args).run()


def _verify(args: argparse.Namespace) -> None:
    from unspool.cli.coding.verify import verify

    verify(args)


def _info(args: argparse.Namespace) -> None:
    from unspool.cli.coding.info import describe

    for path in args.inputs:
        print(path, *(f"  {name + ':':14}{value}" for name, value in describe(path).items()), sep="\n")


def add_commands(commands: Any) -> None:
    encode = commands.add_parser("encode", help="compress an image, or a folder of them, to .nic")
    encode.add_argument("-q", "--quality", type=float, default=3, help="1.0 to 6.0 (default 3)")
    encode.add_argument("--tune", choices=["psnr", "vision"], default="psnr", help="for people (default) or for models")
    encode.add_argument(
        "--effort", type=int, choices=[1, 2, 3], default=1, help="more is slower and smaller (default 1)"
    )
    encode.add_argument(
        "--max-error",
        type=int,
        metavar="E",
        help="keep every sample within E, so 0 is lossless; the three options above then do not apply",
    )
    encode.add_argument("--page", type=int, help="one page of a stack, from 0 (default with --max-error: all)")
    encode.set_defaults(run=_encode)

    decode = commands.add_parser("decode", help="decompress a .nic file, or a folder of them, to PNG or TIFF")
    decode.add_argument("--region", type=int, nargs=4, metavar=("TOP", "LEFT", "HEIGHT", "WIDTH"))
    decode.add_argument("--page", type=int, help="one page of a stack, from 0 (default: all)")
    decode.add_argument("--format", choices=["png", "tif"], help="of outputs that you do not name (default: what fits)")
    decode.set_defaults(run=_decode)

    for command in (encode, decode):
        command.add_argument("input", type=Path)
        output = command.add_mutually_exclusive_group()
        output.add_argument("output", type=Path, nargs="?", help="default: the input's name with a new suffix")
        output.add_argument("-o", "--output", type=Path, dest="output_option", metavar="OUTPUT")
        command.add_argument("--overwrite", action="store_true", help="replace outputs that exist")

    verify = commands.add_parser("verify", help="compare a .nic file with its original, or a folder with a folder")
    verify.add_argument("original", type=Path)
    verify.add_argument("file", type=Path, help="what `encode` made of it")
    verify.add_argument("--page", type=int, help="the original's page that was encoded")
    verify.add_argument("--max-error", type=int, metavar="E", help="also fail past this error, whatever was recorded")
    verify.set_defaults(run=_verify)

    for command in (encode, decode, verify):
        command.add_argument("--checkpoint", type=Path, help="default: the shipped codec")
        command.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")

    info = commands.add_parser("info", help="check and describe .nic files")
    info.add_argument("inputs", type=Path, nargs="+")
    info.set_defaults(run=_info)
