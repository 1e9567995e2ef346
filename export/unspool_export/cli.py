"""The `unspool-export` command."""

import argparse
from pathlib import Path

from unspool.cli import positive, run_command
from unspool.common.devices import gpu_count
from unspool.common.errors import InputError, SetupError


def _train(args: argparse.Namespace) -> None:
    import torch

    from unspool_export import runs
    from unspool_export.crops import load_images
    from unspool_export.training import TrainingSchedule

    if args.crop % 64:
        raise InputError(f"--crop is {args.crop}; give a multiple of 64.")
    if args.feature_loss and args.batch_size < 2:
        raise InputError("--feature-loss needs crops for both tunings in each batch; give a --batch-size of 2 or more.")
    on_gpu = args.device == "gpu" or (args.device == "auto" and gpu_count() > 0)
    if on_gpu and not torch.cuda.is_available():
        raise SetupError("PyTorch cannot use a GPU here. Install a CUDA build of it, or add --device cpu.")
    runs.check_output(args.output, resume=args.resume)
    device = torch.device("cuda" if on_gpu else "cpu")
    images = load_images(args.images, args.crop, megapixels=args.megapixels, halve_jpegs=args.halve_jpegs)
    rate = args.learning_rate or (1e-3 if args.start == "scratch" else 2e-4)
    schedule = TrainingSchedule(args.steps, args.minutes or (None if args.steps else 5), rate, args.batch_size)
    compiled = on_gpu and args.compile
    options = runs.RunOptions(args.start, args.resume, args.lighten, args.feature_loss, args.crop, device, compiled)
    runs.run(images, args.output, schedule, options)
    if args.export:
        _onnx(argparse.Namespace(state=args.output, output=args.output, check=False))


def _onnx(args: argparse.Namespace) -> None:
    from unspool_export import checkpoints, runs

    networks, state = runs.load_state(args.state)
    _refuse_to_replace(args.output)
    checkpoint = checkpoints.export(networks, state["histograms"], state["tunes"], args.output)
    print(f"Wrote {args.output}, weights {checkpoint.identity}")
    if args.check:
        from unspool_export.agreement import check_graphs

        check_graphs(checkpoint)


def _refuse_to_replace(folder: Path) -> None:
    if (folder / "codec.json").exists():
        raise InputError(f"{folder} already holds a checkpoint, which its files need. Choose a new folder.")


def _check(args: argparse.Namespace) -> None:
    from unspool.codec import load_checkpoint
    from unspool_export.agreement import check_graphs

    check_graphs(load_checkpoint(args.checkpoint))


def _evaluate(args: argparse.Namespace) -> None:
    from unspool import Codec
    from unspool_export.evaluation import evaluate

    options = {name: value for name in ("tune", "effort") if (value := getattr(args, name))}
    evaluate(Codec(args.checkpoint, args.device), args.images, args.output, args.peers, args.classifier, **options)


def _from_compressai(args: argparse.Namespace) -> None:
    from unspool_export.compressai_import import convert

    _refuse_to_replace(args.output)
    print(f"Wrote {args.output}, weights {convert(args.weights, args.output, args.images).identity}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="unspool-export", description="Train, export and evaluate codec weights.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    switch = argparse.BooleanOptionalAction

    train = commands.add_parser("train", help="fine-tune the codec, or train it from scratch, on a folder of images")
    train.add_argument("images", type=Path)
    train.add_argument("output", type=Path, help="folder for the checkpoint and the training state")
    train.add_argument(
        "--start", default="shipped", help="'shipped' (default), 'scratch', a checkpoint or a training.pt"
    )
    train.add_argument("--resume", action="store_true", help="go on with the unfinished run in the output folder")
    train.add_argument(
        "--feature-loss", action="store_true", help='also train tune="vision"; downloads a pretrained ResNet-18 once'
    )
    train.add_argument("--lighten", action="store_true", help="first cut version 1 weights to the faster shipped shape")
    train.add_argument("--steps", type=positive(int))
    train.add_argument("--minutes", type=positive(float), help="default: 5, unless --steps is given")
    train.add_argument("--batch-size", type=positive(int), default=32)
    train.add_argument("--crop", type=positive(int), default=256, help="side of a training crop, in pixels")
    train.add_argument("--learning-rate", type=positive(float), help="default: 2e-4, or 1e-3 from scratch")
    train.add_argument("--megapixels", type=positive(float), default=1000, help="most to load, at 6 bytes a pixel")
    train.add_argument("--halve-jpegs", action="store_true", help="shrink JPEGs to remove their artefacts")
    train.add_argument("--compile", action=switch, default=True, help="use torch.compile on a GPU")
    train.add_argument("--export", action=switch, default=True, help="write the checkpoint at the end")
    train.set_defaults(run=_train)

    onnx = commands.add_parser("onnx", help="export a training state as a checkpoint")
    onnx.add_argument("state", type=Path, help="a training.pt or its folder")
    onnx.add_argument("output", type=Path)
    onnx.add_argument("--check", action="store_true", help="then run the check command on it")
    onnx.set_defaults(run=_onnx)

    check = commands.add_parser("check", help="compare TensorRT with ONNX Runtime, using Polygraphy (needs a GPU)")
    check.set_defaults(run=_check)

    evaluate = commands.add_parser("evaluate", help="plot the codec beside JPEG, WebP and AVIF on a folder of images")
    evaluate.add_argument("images", type=Path)
    evaluate.add_argument("--output", type=Path, default=Path("evaluation"), help="writes OUTPUT.json and OUTPUT.png")
    evaluate.add_argument("--peers", nargs="*", choices=["jpeg", "webp", "avif"], default=["jpeg", "webp", "avif"])
    evaluate.add_argument("--tune", choices=["psnr", "vision"], help="default: psnr")
    evaluate.add_argument("--effort", type=int, choices=[1, 2, 3], help="default: 1")
    evaluate.add_argument(
        "--classifier",
        action="append",
        default=[],
        metavar="NAME",
        help="chart this timm or Transformers model's agreement beside JPEG's, not PSNR: a folder or a name on the Hub",
    )
    evaluate.set_defaults(run=_evaluate)

    convert = commands.add_parser("from-compressai", help="convert a bmshj2018 factorized or hyperprior checkpoint")
    convert.add_argument("weights", type=Path)
    convert.add_argument("output", type=Path)
    convert.add_argument("--images", type=Path, help="typical images, to size the integer activations; optional")
    convert.set_defaults(run=_from_compressai)

    for command in (train, evaluate):
        command.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    for command in (check, evaluate):
        command.add_argument("--checkpoint", type=Path, help="default: the shipped codec")
    run_command(parser)
