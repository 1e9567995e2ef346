"""Images a second while a model trains from each loader, on real files, with the peers in the same run.

    python -m benchmarks.loading.speed --images IMAGENET_JPEGS

The files are repeated through hard links, so every loader reads from the page cache. Each loader has a process of its
own, in which the models also train on a constant batch, to show how much of their rate it costs.
"""

import argparse
import multiprocessing
import sys
import tarfile
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from io import BytesIO
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any, TypeAlias

import psutil
import torch
import torchvision
from nvidia.dali import fn, pipeline_def, types
from torch.utils.data import DataLoader
from torchvision import transforms

import unspool
from benchmarks import measure
from benchmarks.loading.photos import as_jpeg, find_photos, imagenet_sized
from unspool.common.cores import core_count
from unspool.torch import Loader

Batches: TypeAlias = Iterator[tuple[torch.Tensor, torch.Tensor]]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = 1000


def crop_and_flip(size: int) -> Any:
    parts = transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    return transforms.Compose([*parts, transforms.Normalize(MEAN, STD)])


def timm_recipe(size: int) -> Any:
    from timm.data import create_transform

    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(size, is_training=True, interpolation="bicubic", **policy)


def endlessly(loader: Iterable[Any]) -> Batches:
    return chain.from_iterable(repeat(loader))


def unspool_loader(folder: str, recipe: Callable[[int], Any]) -> Callable[[Path, argparse.Namespace], Batches]:
    return lambda inputs, args: endlessly(
        Loader(inputs / folder, args.batch_size, transform=recipe(args.size), shuffle=True, drop_last=True)
    )


def torchvision_loader(inputs: Path, args: argparse.Namespace) -> Batches:
    dataset = torchvision.datasets.ImageFolder(inputs / "classes", crop_and_flip(args.size))
    options = {"num_workers": core_count(16), "pin_memory": torch.cuda.is_available(), "persistent_workers": True}
    return endlessly(
        DataLoader(dataset, args.batch_size, True, drop_last=True, multiprocessing_context="fork", **options)
    )


def stock_dali(inputs: Path, args: argparse.Namespace) -> Batches:
    """DALI's usual ImageNet pipeline, on the shards that Unspool reads: its reader of loose files would hold it up."""
    gpu = torch.cuda.is_available()
    hints = {"preallocate_height_hint": 500, "preallocate_width_hint": 500}
    decoder = {"device": "mixed", "hw_decoder_load": 0.9, "affine": False, **hints} if gpu else {}

    @pipeline_def(batch_size=args.batch_size, num_threads=core_count(16), device_id=0 if gpu else None)
    def define() -> Any:
        paths = sorted(map(str, (inputs / "jpeg").iterdir()))
        files, _ = fn.readers.webdataset(paths=paths, ext=["jpg", "cls"], random_shuffle=True, name="reader")
        images = fn.resize(fn.decoders.image_random_crop(files, **decoder), size=(args.size, args.size))
        scaling = {"mean": [255 * value for value in MEAN], "std": [255 * value for value in STD]}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), dtype=types.FLOAT, **scaling)

    # Its labels are text, which it cannot parse. Constant ones are in its favour.
    pipeline, labels = define(), torch.zeros(args.batch_size, dtype=torch.int64, device="cuda" if gpu else "cpu")
    for _ in range(pipeline.epoch_size("reader") // args.batch_size):
        pipeline.run()  # it maps the shards, so its first epoch pays for a page fault on every file
    return ((torch.from_dlpack(pipeline.run()[0].as_tensor()), labels) for _ in count())


LOADERS = {
    "unspool pack": unspool_loader("nic", crop_and_flip),
    "unspool pack, timm recipe": unspool_loader("nic", timm_recipe),
    "unspool jpeg": unspool_loader("jpeg", crop_and_flip),
    "dali jpeg": stock_dali,
    "torchvision jpeg": torchvision_loader,
}


def trainer(name: str, device: str) -> Callable[[torch.Tensor, torch.Tensor], None]:
    model = getattr(torchvision.models, name)().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)

    def train(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(
                model(images.contiguous(memory_format=torch.channels_last)), labels
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return train


def cpu_seconds() -> float:
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def throughput(batches: Batches, use: Callable[..., None], args: argparse.Namespace, device: str) -> dict[str, Any]:
    def run() -> None:
        for images, labels in islice(batches, args.batches):
            measure.check(images.shape == (args.batch_size, 3, args.size, args.size), "A batch's shape")
            use(images.to(device, non_blocking=True), labels.to(device, non_blocking=True))
        if device == "cuda":
            torch.cuda.synchronize()

    run()  # also uses up what the loader had read ahead
    start, cpu_before = time.perf_counter(), cpu_seconds()
    rates = [args.batches * args.batch_size / seconds for seconds in measure.seconds(run, runs=args.runs, warmup=0)]
    cores = (cpu_seconds() - cpu_before) / (time.perf_counter() - start)
    return {"images_per_second": measure.spread(rates), "cpu_cores": round(cores, 1)}


def gpu_megabytes(device: str) -> dict[str, int]:
    if device != "cuda":
        return {}
    used = measure.gpu_memory()
    return {"all": round(used / 1e6), "outside PyTorch": round((used - torch.cuda.memory_reserved()) / 1e6)}


def run_loader(name: str, inputs: Path, args: argparse.Namespace) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    constant = (
        torch.randn(args.batch_size, 3, args.size, args.size, device=device),
        torch.arange(args.batch_size, device=device) % CLASSES,
    )
    before, batches = gpu_megabytes(device), LOADERS[name](inputs, args)
    results: dict[str, Any] = {"no model": throughput(batches, lambda *_: None, args, device)}
    results["gpu_megabytes"] = {part: used - before[part] for part, used in gpu_megabytes(device).items()}
    for model in args.models:
        train = trainer(model, device)
        alone, fed = (throughput(source, train, args, device) for source in (repeat(constant), batches))
        share = fed["images_per_second"]["median"] / alone["images_per_second"]["median"]
        results[model] = fed | {"on_a_constant_batch": alone["images_per_second"], "share_of_that": round(share, 3)}
    return results


def prepare(inputs: Path, args: argparse.Namespace) -> dict[str, int]:
    """Gives the bytes of one copy of each kind of shard."""
    if args.images:
        files = [path.read_bytes() for path in find_photos([args.images])[: args.distinct]]
    else:
        files = list(map(as_jpeg, imagenet_sized([], args.distinct)))
    (inputs / "source").mkdir()
    with tarfile.open(inputs / "source" / "jpeg.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        for number, file in enumerate(files):
            for name, content in ((f"{number}.jpg", file), (f"{number}.cls", b"%d" % (number % CLASSES))):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, BytesIO(content))
    measure.check(unspool.pack(inputs / "source" / "jpeg.tar", inputs / "nic-once").samples == len(files), "The pack")
    copies = range(-(-args.samples // len(files)))
    shards = {"jpeg": inputs / "source" / "jpeg.tar", "nic": inputs / "nic-once" / "shard-000000.tar"}
    for kind, shard in shards.items():
        (inputs / kind).mkdir()
        for copy in copies:
            (inputs / kind / f"{copy:05d}.tar").hardlink_to(shard)
    for number, file in enumerate(files):
        (folder := inputs / "classes" / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}-0.jpg").write_bytes(file)
        for copy in copies[1:]:
            (folder / f"{number}-{copy}.jpg").hardlink_to(folder / f"{number}-0.jpg")
    return {"distinct_images": len(files)} | {f"{kind}_bytes": shard.stat().st_size for kind, shard in shards.items()}


def in_own_process(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs (default: crops of scikit-image's photos)")
    parser.add_argument("--distinct", type=int, default=1000, help="files to take from it")
    parser.add_argument("--samples", type=int, default=50_000, help="in an epoch")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--size", type=int, default=224, help="of the crops")
    parser.add_argument("--batches", type=int, default=20, help="in a timed run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--models", nargs="*", default=["resnet50", "resnet18"], help="torchvision's")
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=list(LOADERS))
    args = parser.parse_args()

    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = in_own_process(prepare, Path(folder), args) | {"batch_size": args.batch_size, "size": args.size}
        for name in args.loaders:
            try:
                results[name] = in_own_process(run_loader, name, Path(folder), args)
            except Exception as error:
                traceback.print_exc()
                results[name] = {"error": str(error)}
            print(f"{name}: {results[name]}", flush=True)
            measure.save("loading-training", {**settings, "loaders": results})
    sys.exit(any("error" in found for found in results.values()))


if __name__ == "__main__":
    main()
