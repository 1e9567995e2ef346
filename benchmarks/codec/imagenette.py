"""Does a network trained on a pack learn as well? ResNet-18 from scratch, through `Loader`.

python -m benchmarks.codec.imagenette imagenette/

It trains on the originals in train/, on their pack, and on JPEGs of the pack's size, with the same seeds for each, and
tests on the originals in val/. Each run is a process of its own, so that the runs share the cores and the GPU.
"""

import argparse
import bisect
import multiprocessing
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import models, transforms

from benchmarks.measure import save
from unspool.common.cores import core_count
from unspool.common.devices import resolve_device
from unspool.torch import Loader

NORMALIZE = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
LEARNING_RATE, WEIGHT_DECAY, SMALLEST_CROP = 4e-3, 0.05, 0.35
Backward = Callable[[Tensor, Tensor], None]


def backward_pass(model: nn.Module, shape: tuple[int, ...], device: torch.device) -> Backward:
    """A function that leaves a batch's gradients in the model. On a GPU it replays a CUDA graph, in bfloat16."""

    def backward(images: Tensor, labels: Tensor) -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
            loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()

    if device.type != "cuda":
        return backward
    fixed_images = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    fixed_labels = torch.zeros(shape[0], dtype=torch.int64, device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            backward(fixed_images, fixed_labels)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        backward(fixed_images, fixed_labels)

    def replay(images: Tensor, labels: Tensor) -> None:
        fixed_images.copy_(images)
        fixed_labels.copy_(labels)
        graph.replay()
        torch.cuda.current_stream().synchronize()  # or batches would pile up on the GPU

    return replay


def top1(data: Path, seed: int, args: argparse.Namespace) -> float:
    """Train one network, and return its accuracy on the original validation images, in percent."""
    torch.manual_seed(seed)
    torch.set_num_threads(max(1, core_count() // args.jobs))
    shared = {
        "num_workers": max(1, round(core_count() / args.jobs)),
        "device": args.device,
        "checkpoint": args.checkpoint,
    }
    crops = [transforms.RandomResizedCrop(args.size, (SMALLEST_CROP, 1)), transforms.RandomHorizontalFlip()]
    centres = [transforms.Resize(args.size * 8 // 7), transforms.CenterCrop(args.size)]
    training = {"transform": transforms.Compose(crops + NORMALIZE), "shuffle": True, "drop_last": True, "seed": seed}
    with closing(Loader(data, args.batch_size, **training, **shared)) as loader:
        model = models.resnet18(num_classes=len(loader.classes), zero_init_residual=True)
        model.to(loader.device, memory_format=torch.channels_last)
        # Before the loader's threads start, since no other thread may use CUDA while a graph is captured.
        backward = backward_pass(model, (args.batch_size, 3, args.size, args.size), loader.device)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY, fused=args.device == "gpu")
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, LEARNING_RATE, args.epochs * len(loader), pct_start=0.2
        )
        for _ in range(args.epochs):
            for images, labels in loader:
                backward(images, labels)
                optimizer.step()
                schedule.step()
    model.eval()
    testing = Loader(args.data / "val", args.batch_size, transform=transforms.Compose(centres + NORMALIZE), **shared)
    with closing(testing), torch.inference_mode():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in testing])
    return round(100 * right.float().mean().item(), 2)


def pack(originals: Path, folder: Path, args: argparse.Namespace) -> int:
    """Return the bytes of its `.nic` files."""
    options = [f"--{name}={value}" for name in ("device", "checkpoint", "quality") if (value := getattr(args, name))]
    subprocess.run([sys.executable, "-m", "unspool", "pack", originals, folder, *options], check=True)
    total = 0
    for path in folder.glob("*.tar"):
        with tarfile.open(path) as shard:
            total += sum(member.size for member in shard if member.name.endswith(".nic"))
    return total


def read(path: Path) -> np.ndarray:
    with Image.open(path) as picture:
        return np.asarray(picture.convert("RGB"))


def write_jpegs(images: dict[Path, np.ndarray], folder: Path, size: int) -> tuple[int, int]:
    """With optimized tables, at the lowest quality that takes `size` bytes or more. Return it, and the bytes."""

    def encode(quality: int, every: int = 1) -> list[bytes]:
        chosen = list(images.values())[::every]
        return list(pool.map(lambda image: imagecodecs.jpeg8_encode(image, level=quality, optimize=True), chosen))

    with ThreadPoolExecutor(core_count()) as pool:
        every = 1 + len(images) // 2000
        quality = bisect.bisect_left(range(100), size, 1, key=lambda level: every * sum(map(len, encode(level, every))))
        files = encode(quality)
    for path, file in zip(images, files, strict=True):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).with_suffix(".jpg").write_bytes(file)
    return quality, sum(map(len, files))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, help="holds the class folders train/ and val/")
    add("--epochs", type=int, default=20)
    add("--size", type=int, default=128, help="of the crops, in pixels (default: %(default)s)")
    add("--batch-size", type=int, default=128)
    add("--seeds", type=int, default=3)
    add("--jobs", type=int, help="runs at once (default: all of them on a GPU, and one on the CPU)")
    add("--quality", type=float, help="default: pack's own")
    add("--checkpoint", type=Path)
    add("--device", default="auto")
    args = parser.parse_args()
    args.device = resolve_device(args.device)
    args.jobs = args.jobs or (3 * args.seeds if args.device == "gpu" else 1)
    return args


def main() -> None:
    args, start = parse_arguments(), time.perf_counter()
    originals = args.data / "train"
    paths = sorted(originals.glob("*/*.*"))
    settings = {name: getattr(args, name) for name in ("epochs", "size", "batch_size", "quality")}
    sources: dict[str, dict[str, Any]] = {"originals": {"bytes": sum(path.stat().st_size for path in paths)}}
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as processes,
        ThreadPoolExecutor(1) as packer,
    ):

        def launch(source: str, data: Path) -> dict[Any, tuple[str, int]]:
            return {processes.submit(top1, data, seed, args): (source, seed) for seed in range(args.seeds)}

        packing = packer.submit(pack, originals, Path(scratch, "pack"), args)
        runs = launch("originals", originals)
        for _ in range(args.jobs - args.seeds):
            processes.submit(int)  # starts a process, which imports PyTorch while the pack is made
        images = {path.relative_to(originals): read(path) for path in paths}
        sources["pack"] = {"bytes": packing.result()}
        runs |= launch("pack", Path(scratch, "pack"))
        quality, size = write_jpegs(images, Path(scratch, "jpeg"), sources["pack"]["bytes"])
        sources["jpeg"] = {"bytes": size, "quality": quality}
        runs |= launch("jpeg", Path(scratch, "jpeg"))
        for run in as_completed(runs):
            source, seed = runs[run]
            accuracies = sources[source].setdefault("top1_by_seed", {})
            accuracies[seed] = run.result()
            sources[source]["top1"] = round(statistics.mean(accuracies.values()), 2)
            sources[source]["top1_deviation"] = (
                round(statistics.stdev(accuracies.values()), 2) if len(accuracies) > 1 else None
            )
            save("imagenette", settings | sources)
            print(f"{source}, seed {seed}: {run.result():.2f}% after {time.perf_counter() - start:.0f} s", flush=True)
    for source, facts in sources.items():
        spread = f" ± {facts['top1_deviation']}" if args.seeds > 1 else ""
        print(f"{source:10}{facts['bytes'] / 1e6:7.1f} MB, top-1 {facts['top1']}{spread}")


if __name__ == "__main__":
    main()
