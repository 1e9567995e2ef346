"""The `unspool-client` command."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from unspool_client.client import Client
from unspool_client.errors import InputError, ServerError
from unspool_client.image_files import beyond_png, lost_in_png
from unspool_client.saving import check_image_output, check_outputs, save, save_arrays, save_image

IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".npy")


def main(arguments: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(arguments)
    try:
        secret = args.secret_file.read_text("utf-8-sig", "replace") if args.secret_file else None
        options = {
            name: getattr(args, name) for name in ("timeout", "retries", "shared_memory", "tls", "ca_file", "prefix")
        }
        with Client(args.url, secret=secret, **options) as client:
            args.run(client, args)
    except (InputError, ServerError, OSError) as error:
        tell(with_flags(str(error)))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def tell(message: str) -> None:
    print(f"unspool-client: {message}", file=sys.stderr)


def with_flags(message: str) -> str:
    """The server's advice names inputs, which are flags here."""
    return re.sub(r" (page|level|stream)=(\d+)", r" --\1 \2", message).replace(" rotate=False", " --no-rotate")


def connection_options(*, defaults: bool) -> argparse.ArgumentParser:
    """These go before or after the verb. After it they have no defaults, which would undo what came before."""
    parser = argparse.ArgumentParser(add_help=False)
    group = parser.add_argument_group("connection")

    def add(flag: str, default: object, **options: Any) -> None:
        group.add_argument(flag, default=default if defaults else argparse.SUPPRESS, **options)

    url = os.environ.get("UNSPOOL_URL") or "localhost:8001"
    add("--url", url, help="host:port for gRPC or http://host:port (default: $UNSPOOL_URL, or localhost:8001)")
    add("--timeout", 300, type=float, metavar="SECONDS", help="for each call, retries included (default: 300)")
    add("--retries", None, type=int, metavar="N", help="if the server is down or busy (default: 30; 4 at first)")
    add("--no-shared-memory", True, dest="shared_memory", action="store_false", help="never use /dev/shm")
    add("--secret-file", None, type=Path, metavar="FILE", help="the server's secret (default: $UNSPOOL_SECRET)")
    add("--tls", False, action="store_true", help="use TLS for gRPC")
    add("--ca-file", None, type=Path, metavar="PEM", help="the certificate that signed the server's; implies --tls")
    add("--prefix", "", help="the --prefix that the server's models were built with")
    return parser


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "unspool-client", description="Call an Unspool server.", parents=[connection_options(defaults=True)]
    )
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def verb(run: Callable[..., None], files: str | int | None, output: str | None = None) -> Callable[..., Any]:
        name, parents = run.__name__.replace("_", "-"), [connection_options(defaults=False)]
        command = verbs.add_parser(name, help=run.__doc__, description=run.__doc__, parents=parents)
        command.set_defaults(run=run)
        if run is predict:
            command.add_argument("model", metavar="MODEL")
        if files:
            command.add_argument("files", type=Path, nargs=files, metavar="FILE")
        if output:
            command.add_argument("-o", "--output", type=Path, help=output)
            command.add_argument("-f", "--force", action="store_true", help="replace outputs that exist")
        return command.add_argument

    quality: dict[str, Any] = {"type": float, "default": 3, "help": "1 to 6 (default: 3)"}
    region: dict[str, Any] = {"type": int, "nargs": 4, "metavar": ("TOP", "LEFT", "HEIGHT", "WIDTH")}
    page: dict[str, Any] = {"type": int, "metavar": "N", "help": "of a file that has several, from 0"}
    level: dict[str, Any] = {
        "type": int,
        "default": 0,
        "metavar": "N",
        "help": "of a pyramid (default: 0, the largest)",
    }
    stream: dict[str, Any] = {"type": int, "metavar": "N", "help": "of a clip that has several video streams, from 0"}
    several = "a {0} file, or a folder for several (default: NAME{1} in this folder)"

    def add_tensor_options(add: Callable[..., Any]) -> None:
        add("--dtype", choices=("float32", "float16"), default="float32")
        add("--mean", type=float, nargs="+")
        add("--std", type=float, nargs="+")
        add("--white-level", type=float)
        add("--page", **page)
        add("--level", **level)

    verb(status, None)
    add = verb(inspect, "+")
    add("--page", **page)
    add("--level", **level)
    add("--stream", **stream)
    add = verb(reconstruct, 1, "a .png, .tif or .npy file (default: print the size only)")
    add("-q", "--quality", **quality)
    add("--page", **page)
    add = verb(compress, "+", several.format(".nic", ".nic"))
    add("-q", "--quality", **quality)
    add("--tune", choices=("psnr", "vision"), default="psnr", help="for people or for models (default: psnr)")
    add("--effort", type=int, choices=(1, 2, 3), default=1, help="more is slower and smaller (default: 1)")
    add("--max-error", type=int, metavar="N", help="keep every sample within N, in place of those; 0 is lossless")
    add("--page", **page)
    add = verb(decompress, "+", several.format(".png, .tif or .npy", ".png"))
    add("--region", **region)
    add("--page", **page)
    add("--format", choices=("png", "tif", "npy"), help="in a folder (default: png, or tif if a PNG would mislead)")
    add = verb(read_tiffs, "+", "a .npy file (default: print the shape only)")
    add_tensor_options(add)
    add("--region", **region)
    add = verb(read_images, "+", "a .npy file (default: print the shape only)")
    add("--size", type=int, nargs="+", metavar="N", help="height and width to stretch to, or the shorter side")
    add("--crop", type=int, nargs="+", metavar="N", help="height and width of the centre to take, or one for both")
    add("--bands", nargs="+", metavar="BAND", help="rgb, gray, all, or numbers from 0")
    add_tensor_options(add)
    add = verb(predict, "+", "a .npz file of the outputs, or a .npy file for one (default: print a summary)")
    add("--page", **page)
    add("--level", **level | {"default": None})
    add("--stream", **stream)
    add("--no-rotate", dest="rotate", action="store_const", const=False, help="ignore clips' rotation metadata")
    add = verb(read_frames, "+", several.format(".npy", ".npy"))
    add("--indices", type=int, nargs="+", action="append", help="once for all clips, or once for each")
    add("--seconds", type=float, nargs="+", action="append", help="in place of --indices")
    add("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"))
    add("--stream", **stream)
    add("--no-rotate", dest="rotate", action="store_false", help="ignore rotation metadata")
    return parser


def one_output(args: argparse.Namespace, suffixes: Sequence[str]) -> Path | None:
    check_outputs([args.output] if args.output else [], args.files, suffixes, args.force)
    return args.output


def output_for_each(args: argparse.Namespace, defaults: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    output = args.output or Path()
    if output.is_dir() or not output.suffix:
        paths = [output / (file.stem + suffix) for file, suffix in zip(args.files, defaults, strict=True)]
    elif len(args.files) == 1:
        paths = [output]
    else:
        raise InputError(f"{output} names one file, but there are {len(args.files)} inputs. Give a folder.")
    check_outputs(paths, args.files, suffixes, args.force)
    return paths


def summary(described: Any) -> str:
    return f"{'x'.join(map(str, described.shape))} {described.dtype}"


def status(client: Client, args: argparse.Namespace) -> None:
    """say whether the server is ready, and which models it has"""
    found = client.status()
    if not found.ready:
        raise ServerError(f"{args.url} is running but not ready. See its log.")
    print(f"{args.url} is ready: Triton {found.triton_version} with {', '.join(found.models)}")


def inspect(client: Client, args: argparse.Namespace) -> None:
    """print each file's shape and sample type"""
    for file, info in zip(
        args.files, client.inspect(args.files, page=args.page, level=args.level, stream=args.stream), strict=True
    ):
        print(f"{file}: {summary(info)}")


def write_image(output: Path, image: Any, info: Any) -> None:
    for loss in save_image(output, image, info):
        tell(f"{output} does not keep {loss}. A .tif file would.")


def reconstruct(client: Client, args: argparse.Namespace) -> None:
    """send an image through the codec and back"""
    if output := one_output(args, IMAGE_SUFFIXES):
        (info,) = client.inspect(args.files, page=args.page)
        check_image_output(output, info)
    result = client.reconstruct(args.files[0], args.quality, page=args.page)
    if output:
        write_image(output, result.image, info)
    print(f"{output or args.files[0]}: {summary(result.image)}, {result.bits_per_pixel:.3f} bits per pixel")


def compress(client: Client, args: argparse.Namespace) -> None:
    """encode images as .nic files"""
    may_not_know = args.max_error is None
    for file, output in zip(args.files, output_for_each(args, [".nic"] * len(args.files), [".nic"]), strict=True):
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notices:
            data = client.compress(file, args.quality, args.tune, args.effort, args.max_error, page=args.page)
        save(output, data)
        print(f"{output}: {len(data):,} bytes")
        for notice in notices:
            tell(f"{file}: {notice.message}")
        if may_not_know and client.inspect([data])[0].dtype.itemsize > 1:
            tell(f"{file} has 16-bit samples, and this coding is lossy. --max-error 0 keeps them exactly.")
            may_not_know = False


def decompress(client: Client, args: argparse.Namespace) -> None:
    """decode .nic files"""
    infos = [client.inspect([file], page=args.page)[0] for file in args.files]
    formats = [args.format or ("tif" if beyond_png(info) or lost_in_png(info) else "png") for info in infos]
    outputs = output_for_each(args, [f".{kind}" for kind in formats], IMAGE_SUFFIXES)
    for output, info in zip(outputs, infos, strict=True):
        check_image_output(output, info)
    for file, output, info in zip(args.files, outputs, infos, strict=True):
        (image,) = client.decompress([file], region=args.region, page=args.page)
        write_image(output, image, info)
        print(f"{output}: {summary(image)}")
    if tagged := [file for file, info in zip(args.files, infos, strict=True) if info.has_metadata]:
        tell(f"{tagged[0]} also holds its source's metadata, which only `unspool decode` writes.")


def read_tiffs(client: Client, args: argparse.Namespace) -> None:
    """read TIFFs of one size as an N,C,H,W tensor"""
    output = one_output(args, [".npy"])
    options = {name: getattr(args, name) for name in ("dtype", "mean", "std", "white_level", "page", "level", "region")}
    tensor = client.read_tiffs(args.files, **options)
    if output:
        save(output, tensor)
    print(f"{output or 'tensor'}: {summary(tensor)}")


def read_images(client: Client, args: argparse.Namespace) -> None:
    """read images and .nic files of any sizes as an N,C,H,W tensor"""
    output, bands = one_output(args, [".npy"]), args.bands
    if bands:
        bands = list(map(int, bands)) if all(map(str.isdecimal, bands)) else " ".join(bands)
    options = {name: getattr(args, name) for name in ("dtype", "mean", "std", "white_level", "page", "level")}
    tensor = client.read_images(args.files, args.size, args.crop, bands, **options)
    if output:
        save(output, tensor)
    print(f"{output or 'tensor'}: {summary(tensor)}")


def predict(client: Client, args: argparse.Namespace) -> None:
    """call one of your own models with files"""
    output = one_output(args, [".npz", ".npy"])
    inputs = {name: getattr(args, name) for name in ("page", "level", "stream", "rotate")}
    results = client.predict(args.model, args.files, **inputs)
    if output:
        save_arrays(output, results)
    for position, file in enumerate(args.files):
        print(f"{file}:", "; ".join(f"{name} {glimpse(rows[position])}" for name, rows in results.items()))


def glimpse(values: Any) -> str:
    if values.size == 1:
        return str(values.item())
    if values.ndim != 1 or values.dtype.kind != "f":
        return summary(values)
    return "largest at " + ", ".join(f"{index} ({values[index]:.3g})" for index in (-values).argsort()[:5])


def read_frames(client: Client, args: argparse.Namespace) -> None:
    """read chosen frames of clips, each as a T,H,W,3 array"""
    outputs = output_for_each(args, [".npy"] * len(args.files), [".npy"])
    indices, seconds = (
        lists * len(args.files) if lists and len(lists) == 1 else lists for lists in (args.indices, args.seconds)
    )
    clips = client.read_frames(
        args.files, indices, seconds=seconds, size=args.size, rotate=args.rotate, stream=args.stream
    )
    for output, frames in zip(outputs, clips, strict=True):
        save(output, frames)
        print(f"{output}: {summary(frames)}")
