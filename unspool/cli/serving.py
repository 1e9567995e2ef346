"""`unspool serve` and `unspool build`."""

import argparse
import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unspool.common.errors import InputError

UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}
# The options of `serve` that it passes on to `build`.
BUILD_OPTIONS = ("device", "checkpoint", "models", "instances", "max_queue", "max_result", "prefix")


def add_commands(subparsers: Any) -> None:
    summary = "make the DALI pipeline and the TensorRT engine, and write a repository that Triton can load"
    build = subparsers.add_parser("build", help=summary, description=summary)
    build.add_argument("--output", type=Path, default=Path("build/model_repository"), help="default: %(default)s")
    build.add_argument("--native", action="store_true", help="build for the official container's backends")
    build.add_argument("--force", action="store_true", help="replace built files even if they have been edited since")
    build.add_argument("--pin-imports", action="store_true", help=argparse.SUPPRESS)  # for `serve`
    add_build_options(build)
    build.set_defaults(run=run_build)

    summary = "build the models and serve them with Triton"
    serve = subparsers.add_parser("serve", help=summary, description=summary)
    add_build_options(serve)
    add = serve.add_argument_group("access").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    for protocol, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        add(f"--{protocol}-port", type=whole_number(1, 65535), default=port, metavar="PORT", help=f"default: {port}")
    add("--tls-cert", type=Path, metavar="PEM", help="serve gRPC over TLS; HTTP then answers health checks only")
    add("--tls-key", type=Path, metavar="PEM", help="the certificate's private key")
    add("--secret-file", type=Path, metavar="FILE", help="a secret that clients must send (default: $UNSPOOL_SECRET)")
    add(
        "--shared-memory",
        action=argparse.BooleanOptionalAction,
        help="let clients on this machine pass tensors through /dev/shm (default: only if --host is loopback)",
    )
    add = serve.add_argument_group("Triton").add_argument
    add("--gpu-pool", type=pool_size, metavar="SIZE", help="for tensors between steps (default: what the models need)")
    add(
        "--pinned-pool",
        type=byte_size,
        default=0,
        metavar="SIZE",
        help="for host transfers; it slows Python models (default: 0)",
    )
    add("--drain-seconds", type=whole_number(0), default=2, metavar="N", help="to finish requests in (default: 2)")
    add("--tritonserver", type=Path, metavar="PATH", help="run this Triton (26.04 or later) with its native backends")
    add("--verbose", action="store_true", help="show Triton's whole log")
    add("triton_flags", nargs="*", metavar="-- FLAG", help="further options for tritonserver")
    serve.set_defaults(run=run_serve)


def add_build_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("auto", "cpu", "gpu"), default="auto", help="default: the GPU if there is one")
    add("--checkpoint", type=Path, metavar="DIR", help="the codec to use (default: the shipped one)")
    add("--models", metavar="A,B", help="only these public models; each one costs a process or more (default: all)")
    add("--extra-models", type=Path, action="append", default=[], metavar="DIR", help="a repository of your own models")
    add("--prefix", help="put this before the names of Unspool's models, such as unspool_")
    add("--instances", metavar="A=N,B=N", help="how many processes run a model on each GPU, or on the CPU")
    add("--max-queue", type=whole_number(1), metavar="N", help="requests that may wait for a model; more are refused")
    add("--max-result", type=byte_size, metavar="SIZE", help="the largest result of one request (default: 8GiB)")


def whole_number(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def byte_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([A-Z]*)", text.strip().upper())
    if not match or match[2] not in UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MiB, 2GB or 1000000")
    return round(float(match[1]) * UNITS[match[2]])


def pool_size(text: str) -> int:
    # Triton crashes if the pool has no byte free at a Python model's first GPU tensor.
    if (size := byte_size(text)) < 16_000_000:
        raise argparse.ArgumentTypeError(f"{text!r} is too small: Triton needs a pool. Give 16MB or more")
    return size


def chosen_models(text: str | None) -> tuple[str, ...]:
    from unspool.serving.launcher.configs import PUBLIC_MODELS

    names = PUBLIC_MODELS if text is None else tuple(name.strip() for name in text.split(","))
    if unknown := [name for name in names if name not in PUBLIC_MODELS]:
        raise InputError(f"--models names {unknown}; choose from {', '.join(PUBLIC_MODELS)}.")
    # The client asks `inspect` how to split large calls.
    return (*names, "inspect")


def instance_counts(text: str | None) -> dict[str, int]:
    counts = {}
    for pair in [] if text is None else text.split(","):
        if not (match := re.fullmatch(r"\s*(\w+)=([1-9][0-9]?)\s*", pair)):
            raise InputError(f"--instances has {pair!r}; give a model and a count from 1 to 99, as in compress=2.")
        counts[match[1]] = int(match[2])
    return counts


def extra_repositories(folders: list[Path]) -> list[Path]:
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"--extra-models is {folder}, which is not a folder. Give a Triton model repository.")
        if (folder / "config.pbtxt").exists():
            raise InputError(f"--extra-models is {folder}, which is one model. Give the folder that holds it.")
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def run_build(args: argparse.Namespace) -> None:
    from unspool.common.devices import resolve_device
    from unspool.serving.launcher.repository import BuildOptions, build_repository
    from unspool.serving.model_paths import check_model_name

    if args.prefix:
        check_model_name(args.prefix, "--prefix")
    options = BuildOptions(
        device=resolve_device(args.device),
        checkpoint=args.checkpoint,
        models=chosen_models(args.models),
        instances=instance_counts(args.instances),
        native=args.native,
        max_queue=args.max_queue,
        max_result=args.max_result,
        prefix=args.prefix or "",
        extra_repositories=tuple(extra_repositories(args.extra_models)),
        force=args.force,
        pin_imports=args.pin_imports,
    )
    build_repository(args.output, options)
    print(f"Built the repository for the {options.device.upper()} in {args.output}")


def run_serve(args: argparse.Namespace) -> None:
    from unspool.common.devices import resolve_device
    from unspool.serving.launcher.access import Access, read_secret, resolve_host
    from unspool.serving.launcher.supervisor import ServeOptions, serve

    if bool(args.tls_cert) != bool(args.tls_key):
        raise InputError("TLS needs both --tls-cert and --tls-key.")
    args.device = resolve_device(args.device)
    host = resolve_host(args.host)
    access = Access(
        host=host,
        ports={"grpc": args.grpc_port, "http": args.http_port, "metrics": args.metrics_port},
        shared_memory=ipaddress.ip_address(host).is_loopback if args.shared_memory is None else args.shared_memory,
        secret=read_secret(args.secret_file),
        tls=(args.tls_cert, args.tls_key) if args.tls_cert else None,
    )
    given = {name.replace("_", "-"): getattr(args, name) for name in BUILD_OPTIONS}
    build_arguments = [f"--{name}={value}" for name, value in given.items() if value is not None]
    serve(
        ServeOptions(
            device=args.device,
            access=access,
            build_arguments=[*build_arguments, "--native" if args.tritonserver else "--pin-imports"],
            extra_repositories=extra_repositories(args.extra_models),
            tritonserver=args.tritonserver,
            gpu_pool=args.gpu_pool,
            pinned_pool=args.pinned_pool,
            drain_seconds=args.drain_seconds,
            verbose=args.verbose,
            triton_flags=args.triton_flags,
        )
    )
