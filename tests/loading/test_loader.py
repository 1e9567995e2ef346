import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock
from torch.utils.data import DataLoader
from torchdata import nodes
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tests.codec.files import rewritten
from tests.loading import datasets
from tests.loading import test_operator as operator_tests
from unspool import InputError
from unspool.codec import read_header
from unspool.common.devices import to_host
from unspool.dali import neural_codec
from unspool.loading.fields.shared_codec import shared_codec
from unspool.loading.runtime.workers import Workers
from unspool.torch import Loader, is_image_file, load_image

AUGMENT = transforms.Compose(
    [
        transforms.RandomResizedCrop(16),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.3, 0.3),
        transforms.ToTensor(),
    ]
)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    return datasets.write_tars(tmp_path_factory.mktemp("tars"), [7, 1, 12, 3])


def on_gpu(case):
    return pytest.param(case, "gpu", marks=pytest.mark.gpu)


def shuffled(data, device="cpu", **options):
    return Loader(data, 5, **{"transform": AUGMENT, "shuffle": True, "device": device, "num_workers": 2, **options})


def labels(batches):
    return [label for _, batch in batches for label in batch.tolist()]


def pixels(batches):
    return torch.cat([images for images, _ in batches]).permute(0, 2, 3, 1).cpu().numpy()


def assert_equal(batches, expected):
    torch.testing.assert_close(list(batches), list(expected), rtol=0, atol=0)


def test_each_epoch_has_every_sample_once_in_its_own_order(tars, device):
    loader = shuffled(tars, device)
    first, second = list(loader), list(loader)
    assert len(loader) == len(first) == 5 and len(loader.dataset) == 23
    assert sorted(labels(first)) == sorted(labels(second)) == list(range(23))
    assert labels(first) != labels(second)
    images, targets = first[-1]
    assert (images.shape, images.dtype, targets.dtype) == ((3, 3, 16, 16), torch.float32, torch.int64)
    assert images.device.type == targets.device.type == {"cpu": "cpu", "gpu": "cuda"}[device]
    loader.set_epoch(0)
    assert_equal(loader, first)
    assert len(labels(shuffled(tars, device, drop_last=True))) == 20


def test_formats_mix_in_a_batch(codec, device, tmp_path):
    pictures = [datasets.picture(n) for n in range(7)]
    nics = [codec.encode(image) for image in (pictures[1], pictures[4][..., 0], pictures[6].astype(np.uint16) * 257)]
    colour, gray, deep = map(to_host, codec.decode_batch(nics))
    jpeg = datasets.as_file(pictures[0], "JPEG", quality=98, subsampling=0)
    files = [
        jpeg,
        nics[0],
        datasets.as_file(pictures[2]),
        datasets.as_file(pictures[3], "TIFF"),
        nics[1],
        jpeg,
        nics[2],
    ]
    expected = [pictures[0], colour, pictures[2], pictures[3], np.dstack([gray] * 3), pictures[0], deep / 257]
    batches = list(Loader(datasets.write_images(tmp_path / "a.tar", files, "jpg"), 7, device=device, num_workers=1))
    assert labels(batches) == list(range(7))
    assert min(map(datasets.psnr, pixels(batches), expected)) > 40


def test_versions_weights_and_methods_mix_in_the_loader_and_the_operator(codec, device, tmp_path):
    old = (Path(__file__).parents[1] / "codec/golden/rgb-two-tiles.nic").read_bytes()
    kinds = [{"max_error": 0}, {}, {"max_error": 3}]
    new = [codec.encode(datasets.picture(n), **kind) for n, kind in enumerate(kinds)]
    files = [new[0], old, new[1], new[2], old, new[1]]
    assert {read_header(file).version for file in files} == {1, 2}
    expected = [to_host(codec.decode(file)) for file in files]
    ((images, _),) = Loader(datasets.write_images(tmp_path / "a.tar", files, "nic"), 6, device=device, num_workers=1)
    operator_tests.assert_same([image.permute(1, 2, 0).cpu().numpy() for image in images], expected)
    (images,) = operator_tests.build(lambda: neural_codec(operator_tests.feed(files)), device, 6).run()
    operator_tests.assert_same(operator_tests.arrays(images), expected)


def test_nic_batches_stay_right_while_others_are_being_decoded(codec, device, tmp_path):
    files = [codec.encode(datasets.picture(n, 32 + n, 48)) for n in range(6)]
    crop = transforms.CenterCrop(32)
    expected = torch.stack(
        [crop(torch.from_numpy(to_host(image)).permute(2, 0, 1)) for image in codec.decode_batch(files)]
    )
    path = datasets.write_images(tmp_path / "a.tar", files * (200 if device == "gpu" else 4), "nic")
    for images, numbers in list(shuffled(path, device, transform=crop)):
        assert (images.cpu().int() - expected[numbers.cpu() % 6].int()).abs().max() <= 1


@pytest.mark.parametrize("transform", [None, transforms.RandomResizedCrop((64, 96), (3, 3), (1.5, 1.5))])
def test_photographs_come_out_as_a_viewer_shows_them(transform, device, tmp_path):
    photographs = dict(sorted(datasets.awkward_photographs().items()))
    datasets.write_files(tmp_path, {f"class/{name}": file for name, (file, _) in photographs.items()})
    images = pixels(Loader(tmp_path, 16, transform=transform, device=device, num_workers=0))
    for image, (name, (_, shown)) in zip(images, photographs.items(), strict=True):
        assert datasets.psnr(image, shown) > 38, name


@pytest.mark.parametrize(("stop", "device"), [(0, "cpu"), (2, "cpu"), (5, "cpu"), on_gpu(2)])
def test_resuming_gives_the_same_pixels(stop, tars, device):
    reference, loader = shuffled(tars, device), shuffled(tars, device)
    reference.set_epoch(3)
    expected = [*reference, *reference]
    loader.set_epoch(3)
    assert_equal(islice(loader, stop), expected[:stop])
    resumed = shuffled(tars, device, num_workers=0, in_memory=True)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(3)  # as a training script does at the top of its loop
    assert_equal([*resumed, *resumed], expected[stop:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"seed": 1}, "seed 1"),
        ({"dataset": "other"}, "dataset 'other'"),
        ({"step": 6}, "batch 6 of 5"),
        ({"epoch": "x"}, "epoch is 'x'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message, tars):
    loader = shuffled(tars, num_workers=0)
    with pytest.raises(InputError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize("write", [datasets.write_tars, datasets.write_folders])
def test_in_memory_needs_the_files_only_once(write, tmp_path):
    loader = shuffled(write(tmp_path / "data", [7, 4]), in_memory=True)
    first = labels(loader)
    for file in (tmp_path / "data").rglob("*.*"):
        file.write_bytes(b"")
    assert sorted(labels(loader)) == sorted(first) == list(range(11))
    loader.close()
    assert not loader.dataset.cache.folder.exists()


def test_as_a_torchdata_source(tars):
    def graph():
        source = nodes.IterableWrapper(shuffled(tars))
        return nodes.Loader(nodes.Prefetcher(nodes.Mapper(source, lambda batch: (-batch[0], batch[1])), 2))

    expected, stopped, resumed = [(-images, targets) for images, targets in shuffled(tars)], graph(), graph()
    assert_equal(islice(stopped, 2), expected[:2])
    resumed.load_state_dict(stopped.state_dict())
    assert_equal(resumed, expected[2:])
    again = labels(resumed)
    assert sorted(again) == list(range(23)) and again != labels(expected)


def test_image_folder_reads_nic_files_and_agrees_on_labels(tmp_path):
    codec = shared_codec(None, "cpu")
    nic = codec.encode(datasets.picture(0))
    files = {
        "b/x.NIC": nic,
        "a b/y.png": datasets.as_file(datasets.picture(1)),
        "a/deep/z.nic": nic,
        "a/notes.txt": b"",
    }
    options = {"loader": load_image, "is_valid_file": is_image_file}
    folder = ImageFolder(datasets.write_files(tmp_path, files), transforms.PILToTensor(), **options)
    np.testing.assert_array_equal(folder[0][0].permute(1, 2, 0), codec.decode(nic))
    loader = Loader(tmp_path, 3, device="cpu", num_workers=0)
    assert loader.classes == folder.classes
    torch.testing.assert_close(list(loader), list(DataLoader(folder, 3, num_workers=1)), rtol=0, atol=1)


RANK_SCRIPT = """
import json, pathlib, sys, torch, torch.distributed as dist
from unspool.torch import Loader

dist.init_process_group("gloo")
loader = Loader(sys.argv[1], 4, shuffle=True, device="cpu", num_workers=1, in_memory=True, on_error="skip")
epochs = [[], []]
for steps in epochs:
    for _, labels in loader:
        dist.all_reduce(torch.ones(1))
        steps.append(labels.tolist())
pathlib.Path(sys.argv[2], f"{dist.get_rank()}.json").write_text(json.dumps([len(loader), epochs]))
dist.destroy_process_group()
"""


def test_torchrun_ranks_get_disjoint_samples_and_equal_steps(tmp_path):
    data = datasets.write_tars(tmp_path / "data", [14, 1, 2])
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, tmp_path / "rank.py", data, tmp_path]
    subprocess.run(command, check=True, timeout=200, env=datasets.child_environment(GLOO_SOCKET_IFNAME="lo"))
    (length, first), (other_length, second) = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for steps, other_steps in zip(first, second, strict=True):
        assert len(steps) == len(other_steps) == length == other_length == 3
        assert sorted(label for step in steps + other_steps for label in step) == list(range(17))
    assert first[0] != first[1]


def test_skipping_keeps_the_ranks_in_step(tmp_path):
    files = [b"bad" if n < 2 else datasets.as_file(datasets.picture(n)) for n in range(8)]
    path = datasets.write_images(tmp_path / "a.tar", files)
    options = {"world_size": 2, "on_error": "skip", "device": "cpu", "num_workers": 0}
    steps = [[batch.tolist() for _, batch in Loader(path, 2, rank=rank, **options)] for rank in (0, 1)]
    assert steps == [[[2], [2, 3]], [[4, 5], [6, 7]]]


def damaged_files(codec):
    nic, jpeg = codec.encode(datasets.picture(1)), datasets.as_file(datasets.picture(1), "JPEG")
    scan = jpeg.index(b"\xff\xda")
    return {
        "flipped nic": nic[:-5] + bytes([nic[-5] ^ 1]) + nic[-4:],
        "short nic": nic[:-5],
        "bad stream": rewritten(nic, lambda tiles: [tile[:-1] for tile in tiles]),  # with the right checksums
        "short jpeg": jpeg[:-20],
        "bad scan": jpeg[: scan + 4] + b"\x09" + jpeg[scan + 5 :],  # only a decoder finds this
        "empty": b"",
    }


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        *((kind, "cpu") for kind in ("flipped nic", "short nic", "bad stream", "short jpeg", "bad scan", "empty")),
        *map(on_gpu, ("bad stream", "bad scan")),
    ],
)
def test_a_bad_sample_is_named_or_skipped(kind, device, tmp_path):
    files = [datasets.as_file(datasets.picture(n), "JPEG") for n in range(6)]
    files[3] = damaged_files(shared_codec(None, "cpu"))[kind]
    path = datasets.write_images(tmp_path / "x.tar", files, "jpg")
    batches = iter(Loader(path, 2, device=device, num_workers=1))
    assert labels(islice(batches, 1)) == [0, 1]
    with pytest.raises(InputError, match=r"x\.tar, sample key3"):
        next(batches)
    loader = Loader(path, 2, device=device, num_workers=1, on_error="skip")
    for _ in range(2):
        assert labels(loader) == [0, 1, 2, 4, 5]
        assert len(loader.skipped) == 1 and "key3" in loader.skipped[0]
    assert loader.state_dict()["skipped"] == []


def test_files_that_only_the_decoders_refuse_are_skipped_together(codec, device, tmp_path):
    bad, good = damaged_files(codec), codec.encode(datasets.picture(0))
    stream, scan = bad["bad stream"], bad["bad scan"]
    path = datasets.write_images(tmp_path / "x.tar", [stream, good, scan, stream, good], "jpg")
    loader = Loader(path, 5, transform=AUGMENT, device=device, num_workers=1, on_error="skip")
    assert labels(loader) == [1, 4]
    assert all(f"key{n}" in reason for n, reason in zip((0, 2, 3), loader.skipped, strict=True))


def children():
    return {child.pid for child in psutil.Process().children()}


def test_a_dead_worker_raises_and_the_next_epoch_works(tmp_path):
    loader, before = shuffled(datasets.write_squirrel(tmp_path, [200])), children()
    batches = iter(loader)
    next(batches)
    os.kill(min(children() - before), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="died with exit code -9"):
        list(batches)
    assert len(labels(loader)) == 200


def test_workers_are_not_forked_while_numba_is_compiling(tars):
    loader, started, finished = shuffled(tars), threading.Event(), threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            started.set()
            time.sleep(0.3)
            finished.set()

    threading.Thread(target=compile_slowly).start()
    started.wait()
    iter(loader)
    assert finished.is_set()


def test_an_abandoned_loader_leaves_nothing_behind(tars):
    before, loader = children(), shuffled(tars)
    batches, folder = iter(loader), loader.dataset.cache.folder
    next(batches)
    workers = [psutil.Process(pid) for pid in children() - before]
    del loader, batches
    deadline = time.monotonic() + 20
    while folder.exists() and time.monotonic() < deadline:  # a batch may still be in flight
        gc.collect()
    assert len(workers) == 2 and not psutil.wait_procs(workers, 20)[1]
    assert not folder.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"num_workers": -1}, "num_workers is -1"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"fields": ["png"]}, "the image and the label"),
        ({"checkpoint": "absent"}, "not a checkpoint"),
    ],
)
def test_bad_arguments(options, message, tars):
    with pytest.raises(InputError, match=message):
        Loader(tars, **{"device": "cpu", **options})


def test_a_workers_large_results_share_memory_only_once_dropped():
    def make(value):
        return workers.submit("full", 2**21, value).result()

    with closing(Workers(np, 1)) as workers:
        first, part = make(1), make(2)[5:]
        address = first.ctypes.data
        del first
        later = [make(3), make(4)]
    assert address in [array.ctypes.data for array in later]
    assert [np.unique(array).tolist() for array in (part, *later)] == [[2], [3], [4]]
