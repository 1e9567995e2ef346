"""Every public name works in a child that is forked while another thread is using it, and its parent is not disturbed.

The client needs a server, so its cases are in tests/serving/test_client_processes.py.
"""

import contextlib
import gc
import inspect
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from nvidia.dali import fn, pipeline_def
from PIL import Image

import unspool
import unspool.dali
import unspool.tiff
import unspool.torch
import unspool.video
from tests.forking import in_child
from tests.pictures import photograph
from tests.video.clips import encode

FORKS = 3
USES = {}
pytestmark = pytest.mark.filterwarnings("ignore:The pack is larger")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, image = tmp_path_factory.mktemp("forks"), photograph(96, 96)
    found = SimpleNamespace(tiff=folder / "a.tif", nic=folder / "a.nic", photos=folder / "photos", clip=encode())
    tifffile.imwrite(found.tiff, photograph(1200, 1200).astype(np.uint16), compression="lzw", rowsperstrip=64)
    codec = unspool.Codec(device="cpu")
    found.nic.write_bytes(codec.encode(image))
    for number in range(4):
        (found.photos / str(number)).mkdir(parents=True)
        Image.fromarray(image + number).save(found.photos / str(number) / "a.png")
        (found.photos / str(number) / "b.nic").write_bytes(codec.encode(image[::-1] + number))
    return found


def use(*names):
    """Register a generator that sets up in the parent, and yields a function that uses these names."""

    def register(function):
        USES[names] = contextlib.contextmanager(function)

    return register


def first_batch(make_node):
    pipeline = pipeline_def(make_node, batch_size=1, num_threads=1, device_id=None)()
    return np.array(pipeline.run()[0][0])


@use("Codec")
def _(files):
    codec, image = unspool.Codec(device="cpu"), photograph(40, 300)
    yield lambda: codec.decode_batch([files.nic, codec.encode(image), codec.encode(image, max_error=1)])


@use("read_tiffs", "describe_tiff")
def _(files):
    yield lambda: (unspool.tiff.describe_tiff(files.tiff).shape, unspool.read_tiffs([files.tiff] * 2, device="cpu"))


@use("read_images")
def _(files):
    yield lambda: unspool.read_images([files.tiff, files.nic, files.photos / "0/a.png"], size=(32, 32), device="cpu")


@use("read_frames", "describe_clip", "ClipInfo")
def _(files):
    clips = [files.clip] * 2
    yield lambda: (unspool.video.describe_clip(files.clip), unspool.read_frames(clips, [[0, 20], [5]], device="cpu"))


@use("frame_source")
def _(files):
    yield lambda: first_batch(lambda: unspool.video.frame_source([([files.clip], [[3]])], device="cpu"))


@use("ShardSource")
def _(files):
    source = unspool.dali.ShardSource(files.photos, 2)
    yield lambda: source(SimpleNamespace(iteration=1, epoch_idx=0))


@use("load_image", "is_image_file")
def _(files):
    yield lambda: (unspool.torch.is_image_file(files.nic), np.array(unspool.torch.load_image(files.nic)))


@use("Loader")
def _(files):
    def epoch():
        loader.set_epoch(0)
        return [(images.numpy(), labels.numpy()) for images, labels in loader]

    with contextlib.closing(unspool.torch.Loader(files.photos, 4, num_workers=1, device="cpu")) as loader:
        yield epoch


@use("pack")
def _(files):
    def pack():
        with tempfile.TemporaryDirectory() as folder:
            unspool.pack([(photograph(24, 24), 3)], folder, device="cpu")
            return np.array(unspool.torch.PackedDataset(folder)[0][0])

    yield pack


@use("PackedDataset")
def _(files):
    with tempfile.TemporaryDirectory() as folder:
        unspool.pack([(photograph(24, 24, number), number) for number in range(3)], folder, device="cpu")
        dataset = unspool.torch.PackedDataset(folder)
        yield lambda: [(np.array(image), label) for image, label in map(dataset.__getitem__, range(3))]


def test_every_public_name_is_tried():
    modules = (unspool, unspool.dali, unspool.tiff, unspool.torch, unspool.video)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    errors = {name for name, value in public.items() if inspect.isclass(value) and issubclass(value, Exception)}
    assert public.keys() - errors == {name for names in USES for name in names} | {"neural_codec", "register"}


@pytest.mark.parametrize("names", USES, ids=lambda names: names[0])
def test_it_works_in_a_child(files, names):
    stop = threading.Event()
    with USES[names](files) as work, ThreadPoolExecutor(1) as pool:
        expected = work()

        def check():
            np.testing.assert_equal(work(), expected)

        def keep_busy():
            while not stop.is_set():
                check()

        busy = pool.submit(keep_busy)
        try:
            for _ in range(FORKS):
                time.sleep(0.01)
                in_child(check)
        finally:
            stop.set()
        busy.result()
        check()


def test_a_pass_in_progress_is_refused_in_a_child(files):
    with contextlib.closing(unspool.torch.Loader(files.photos, 2, num_workers=1, device="cpu")) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(unspool.SetupError, match="forked"):
            in_child(lambda: list(batches))
        in_child(loader.close)
        assert [labels.tolist() for _, labels in batches] == [[1, 1], [2, 2], [3, 3]]


def test_the_operator_works_in_a_child_unless_its_parent_is_running_one(files):
    def node():
        unspool.dali.register()
        return fn.decoders.neural_codec(fn.readers.file(files=[str(files.nic)])[0])

    running = pipeline_def(node, batch_size=1, num_threads=1, device_id=None)()
    expected = np.array(running.run()[0][0])
    with pytest.raises(unspool.SetupError, match="forked"):
        in_child(lambda: first_batch(node))
    del running
    gc.collect()
    np.testing.assert_array_equal(in_child(lambda: first_batch(node)), expected)
