"""Training loaders on ImageNet-sized photographs, with RandomResizedCrop(224), a flip and Normalize.

    python -m benchmarks.loading --photos DIR

A few hundred distinct crops are repeated through hard links, so every loader reads from the page cache. They are
kept in TMPDIR for the next run.
"""

import argparse
import contextlib
import gzip
import io
import sys
import tarfile
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import psutil
import torch
from nvidia.dali import Pipeline, fn, pipeline_def, types
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks import measure
from benchmarks.loading_photos import add_photo_options, as_jpeg, imagenet_sized
from unspool.codec import load_checkpoint
from unspool.common.cores import core_count
from unspool.common.devices import resolve_device
from unspool.dali import ShardSource
from unspool.images import read_image
from unspool.loading.data.dataset import digest
from unspool.loading.runtime.pipelines import HARDWARE_DECODER_LOAD
from unspool.loading.runtime.shared_codec import shared_codec
from unspool.torch import Loader

Epoch: TypeAlias = Callable[[], Iterable[torch.Tensor]]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRANSFORM = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)
CORES = core_count()
CASES = ("unspool nic", "dali jpeg", "torchvision jpeg", "unspool jpeg", "shard workers")
WARM_UP_BATCHES = 12


def write_shards(folder: Path, files: list[bytes], extension: str, copies: int, *, gzipped: bool = False) -> Path:
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for number, file in enumerate(files):
            for name, content in ((f"{number}.{extension}", file), (f"{number}.cls", b"%d" % number)):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    folder.mkdir()
    first, *others = (folder / f"{copy:05d}{'.tar.gz' if gzipped else '.tar'}" for copy in range(copies))
    first.write_bytes(gzip.compress(tar.getvalue(), 1) if gzipped else tar.getvalue())
    for path in others:
        path.hardlink_to(first)
    return folder


def write_class_folders(folder: Path, files: list[bytes], copies: int) -> Path:
    for number, file in enumerate(files):
        (folder / str(number)).mkdir(parents=True)
        first, *others = (folder / str(number) / f"{copy}.jpg" for copy in range(copies))
        first.write_bytes(file)
        for path in others:
            path.hardlink_to(first)
    return folder


@contextlib.contextmanager
def unspool_loader(folder: Path, batch_size: int) -> Iterator[Epoch]:
    with contextlib.closing(Loader(folder, batch_size, transform=TRANSFORM, shuffle=True)) as loader:
        yield lambda: (images for images, _ in loader)


@contextlib.contextmanager
def torchvision_loader(folder: Path, batch_size: int) -> Iterator[Epoch]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"num_workers": min(16, CORES), "pin_memory": device == "cuda", "persistent_workers": True}
    dataset, order = datasets.ImageFolder(folder, TRANSFORM), []
    loader = DataLoader(dataset, batch_size, sampler=order, **options)

    def epoch() -> Iterator[torch.Tensor]:
        # The first pass, which is not timed, only has to start the workers.
        order[:] = torch.randperm(len(dataset))[: None if order else 1].tolist()
        return (images.to(device, non_blocking=True) for images, _ in loader)

    yield epoch


@contextlib.contextmanager
def stock_dali(folder: Path, batch_size: int) -> Iterator[Epoch]:
    """DALI's usual ImageNet pipeline, on the shards that Unspool reads: its reader of loose files would hold it up."""
    gpu = torch.cuda.is_available()
    hints = {"preallocate_height_hint": 500, "preallocate_width_hint": 500}
    decoder = {"device": "mixed", "hw_decoder_load": HARDWARE_DECODER_LOAD, "affine": False, **hints} if gpu else {}

    @pipeline_def(batch_size=batch_size, num_threads=min(16, CORES), device_id=0 if gpu else None)
    def define() -> Any:
        paths = sorted(map(str, folder.iterdir()))
        files, labels = fn.readers.webdataset(paths=paths, ext=["jpg", "cls"], random_shuffle=True, name="reader")
        images = fn.resize(fn.decoders.image_random_crop(files, **decoder), size=(224, 224))
        scaling = {"mean": [255 * value for value in MEAN], "std": [255 * value for value in STD]}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), dtype=types.FLOAT, **scaling), labels

    pipeline = define()
    steps = -(-pipeline.epoch_size("reader") // batch_size)
    for _ in range(steps):  # it maps the shards, so its first epoch pays for a page fault on every file
        pipeline.run()
    yield lambda: (torch.from_dlpack(pipeline.run()[0].as_tensor()) for _ in range(steps))


def cpu_seconds() -> float:
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def drain(batches: Iterable[torch.Tensor]) -> int:
    count = 0
    for images in batches:
        if images.shape[1:] != (3, 224, 224) or images.dtype != torch.float32:
            raise ValueError(f"A batch is {images.dtype} {tuple(images.shape)}.")
        count += len(images)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return count


def throughput(epoch: Epoch, seconds: float) -> dict[str, Any]:
    """Whole epochs after a warm-up, each timed from its start."""
    drain(islice(epoch(), WARM_UP_BATCHES))
    rates: list[float] = []
    start, cpu_before = time.perf_counter(), cpu_seconds()
    while not rates or time.perf_counter() - start < seconds:
        begun = time.perf_counter()
        rates.append(drain(epoch()) / (time.perf_counter() - begun))
    cores = (cpu_seconds() - cpu_before) / (time.perf_counter() - start)
    return {"images_per_second": measure.spread(rates), "cpu_cores": round(cores, 1)}


def shard_reader(folder: Path, workers: int) -> Pipeline:
    @pipeline_def(batch_size=64, num_threads=1, device_id=None, py_num_workers=workers)
    def define() -> Any:
        source = ShardSource(folder, 64, fields=["label"])
        options = {"batch": True, "batch_info": True, "parallel": True, "prefetch_queue_depth": 2 * workers}
        return fn.external_source(source, num_outputs=1, **options)[0]

    pipeline = define()
    pipeline.start_py_workers()
    return pipeline


def shard_workers(readers: dict[int, Pipeline]) -> dict[str, Any]:
    """The first epoch over gzipped shards, with nothing decoded, so that inflating them is the bottleneck."""
    rates = {}
    while readers:
        workers, pipeline = readers.popitem()
        pipeline.build()
        count, begun = 0, time.perf_counter()
        with contextlib.suppress(StopIteration):
            while True:
                count += len(pipeline.run()[0])
        rates[workers] = round(count / (time.perf_counter() - begun), 1)
    return {"samples_per_second": rates, "speedup": round(rates[4] / rates[1], 2)}


def prepare(args: argparse.Namespace) -> Path:
    key = digest([[str(folder.resolve()) for folder in args.photos], args.crops, args.samples])
    inputs = Path(tempfile.gettempdir(), f"unspool-bench-loading-{key[:8]}")
    if not inputs.exists():
        pictures = imagenet_sized(args.photos, args.crops)
        with ThreadPoolExecutor(CORES) as pool:
            jpegs = list(pool.map(as_jpeg, pictures))
        bitmaps = [b"P6 %d %d 255 " % picture.shape[1::-1] + picture.tobytes() for picture in pictures[:8]]
        unfinished, copies = Path(tempfile.mkdtemp()), -(-args.samples // args.crops)
        write_shards(unfinished / "gzipped", bitmaps, "ppm", 32, gzipped=True)
        write_shards(unfinished / "shards", jpegs, "jpg", copies)
        write_class_folders(unfinished / "classes", jpegs, copies)
        unfinished.rename(inputs)
    return inputs


def nic_shards(args: argparse.Namespace, inputs: Path) -> Path:
    checkpoint = load_checkpoint()
    folder = inputs / f"nic-{checkpoint.identity}-{checkpoint.step(args.quality)}"
    if not folder.exists():
        with ThreadPoolExecutor(CORES) as pool:
            pictures = list(pool.map(read_image, (inputs / "classes" / str(n) / "0.jpg" for n in range(args.crops))))
        files = shared_codec(None, resolve_device("auto")).encode_batch(pictures, args.quality)
        with tempfile.TemporaryDirectory() as unfinished:
            write_shards(Path(unfinished, "nic"), files, "nic", -(-args.samples // args.crops)).rename(folder)
    return folder


def sizes(shards: Path) -> dict[str, int]:
    """Bytes of the image files alone."""
    copies = list(shards.iterdir())
    with tarfile.open(copies[0]) as archive:
        lengths = [member.size for member in archive if not member.name.endswith(".cls")]
    return {"samples": len(copies) * len(lengths), "dataset_bytes": len(copies) * sum(lengths)}


def run_loader(case: str, args: argparse.Namespace, inputs: Path) -> dict[str, Any]:
    shards = nic_shards(args, inputs) if case == "unspool nic" else inputs / "shards"
    if case == "torchvision jpeg":
        loader = torchvision_loader(inputs / "classes", args.batch_size)
    else:
        loader = (stock_dali if case == "dali jpeg" else unspool_loader)(shards, args.batch_size)
    with loader as epoch:
        return throughput(epoch, args.seconds) | sizes(shards)


def nic_ratios(cases: dict[str, Any]) -> dict[str, float]:
    rates = {
        case: found["images_per_second"]["median"] for case, found in cases.items() if "images_per_second" in found
    }
    nic = rates.pop("unspool nic", None)
    return {case: round(nic / rate, 2) for case, rate in rates.items()} if nic else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_photo_options(parser)
    parser.add_argument("--samples", type=int, default=20_000, help="in an epoch")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=1.5, help="time whole epochs for at least this long")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--prepare", action="store_true", help="only make the inputs")
    args = parser.parse_args()

    inputs = prepare(args)
    if args.prepare:
        nic_shards(args, inputs)
        return
    settings = {"distinct_images": args.crops, "batch_size": args.batch_size, "quality": args.quality}
    # DALI will not fork once CUDA has started, so these workers are started first and wait for their turn.
    readers = {count: shard_reader(inputs / "gzipped", count) for count in (1, 4) if "shard workers" in args.cases}
    cases: dict[str, Any] = {}
    for case in (case for case in CASES if case in args.cases):
        start = time.perf_counter()
        try:
            if case == "shard workers":
                cases[case] = shard_workers(readers)
            else:
                cases[case] = run_loader(case, args, inputs)
        except Exception as error:
            traceback.print_exc()
            cases[case] = {"error": str(error)}
        print(f"{case}: {cases[case]} ({time.perf_counter() - start:.0f} s)", flush=True)
        measure.save("loading", {**settings, "cases": cases, "nic_speed_relative_to": nic_ratios(cases)})
    print(f"unspool nic, as a multiple of each: {nic_ratios(cases)}")
    sys.exit(any("error" in found for found in cases.values()))


if __name__ == "__main__":
    main()
