"""`unspool add-model`."""

import argparse
import dataclasses
import shlex
from pathlib import Path
from typing import Any

from unspool.cli import positive
from unspool.cli.serving import whole_number
from unspool.common.errors import InputError

BAND_WORDS = ("rgb", "gray", "all")


def add_commands(subparsers: Any) -> None:
    summary = "put your ONNX network behind the decoders, as a model that takes files"
    command = subparsers.add_parser("add-model", help=summary, description=summary)
    command.set_defaults(run=run)
    add, sides = command.add_argument, {"type": whole_number(1), "nargs": "+", "metavar": "N"}
    add("graph", type=Path, metavar="NET.onnx", help="it takes one batch of images or of clips")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the repository to give to --extra-models")
    add("--name", help="of the model (default: the graph's file name)")
    add("--max-batch", type=whole_number(1), metavar="N", help="default: 256, or fewer for large inputs")
    add("--force", action="store_true", help="replace this model's files even if they have been edited")
    add = command.add_argument_group("preprocessing").add_argument
    add("--size", **sides, help="height and width to stretch to, or the shorter side (default: the graph's)")
    add("--crop", **sides, help="height and width of the centre to take then, or one number for both")
    add("--bands", nargs="+", metavar="BAND", help="rgb, gray, all, or numbers from 0 (default: what the graph takes)")
    add("--white-level", type=positive(float), metavar="N", help="the sample that becomes 1.0, such as 4095")
    add("--mean", type=float, nargs="+", metavar="X", help="subtracted from values of 0 to 1")
    add("--std", type=float, nargs="+", metavar="X", help="divides them then")
    layouts = ("NCHW", "NHWC", "NCTHW", "NTCHW", "NTHWC")
    add("--layout", type=str.upper, choices=layouts, help="the input's axes, if its shape leaves them in doubt")
    add("--frames", type=whole_number(1), metavar="N", help="spread evenly over each clip (default: the graph's)")
    add = command.add_argument_group("large images").add_argument
    add("--tile", **sides, help="run on tiles of this height and width, and stitch the results")
    add("--overlap", type=whole_number(0), metavar="N", help="pixels at a tile's border that are only context (1/8)")


def chosen_bands(words: list[str] | None) -> str | tuple[int, ...] | None:
    if words is None:
        return None
    if len(words) == 1 and words[0].lower() in BAND_WORDS:
        return words[0].lower()
    if not all(word.isdecimal() for word in words):
        raise InputError(f"--bands is {' '.join(words)}; give rgb, gray, all, or numbers such as 2 1 0.")
    return tuple(map(int, words))


def run(args: argparse.Namespace) -> None:
    from unspool.serving.adding.network import Choices
    from unspool.serving.adding.writing import add_model
    from unspool.serving.model_paths import check_model_name

    name = args.graph.stem if args.name is None else args.name
    check_model_name(name, "--name")
    for flag in ("size", "crop", "tile"):
        if len(getattr(args, flag) or ()) > 2:
            raise InputError(f"--{flag} is {getattr(args, flag)}; give a height and a width, or one number.")
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Choices)}
    choices = dataclasses.replace(Choices(**given), bands=chosen_bands(args.bands))
    network = add_model(args.graph, args.output, name, choices, args.force)
    outputs = ", ".join(f"{output} {list(shape)}" for output, (_, shape) in network.outputs.items())
    print(f"{name}: {network.input.name} {list(network.input.shape)} ({network.input.axes}) -> {outputs}")
    if size := network.input.size:
        how = f"stretched to {size[0]}x{size[1]}" if len(size) == 2 else f"resized to a shorter side of {size[0]}"
        print(f"Each picture is {how}{', and its centre is taken' * bool(network.input.crop)}.")
    if args.bands is None and network.input.bands in ("rgb", "gray"):
        print(
            f"Each picture is made {network.input.bands}, and any further bands are left out. --bands chooses others."
        )
    if not (args.mean or args.std or network.input.dtype.kind == "u"):
        print("Without --mean and --std, the network gets values from 0 to 1.")
    print(f"Serve it with: unspool serve --extra-models {shlex.quote(str(args.output))}")
