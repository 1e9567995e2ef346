import subprocess
import sys

import numpy as np
import pytest
from nvidia.dali import fn, pipeline_def, types

from tests.loading import datasets
from unspool import InputError
from unspool.common.devices import to_host
from unspool.dali import ShardSource, neural_codec

SIZES = [(40, 48), (97, 33), (1, 1), (64, 130)]


@pytest.fixture(scope="module")
def files(codec):
    return [codec.encode(datasets.picture(n, *size), 1 + n) for n, size in enumerate(SIZES)]


def build(define, device, batch_size=4, **options):
    return pipeline_def(
        define, batch_size=batch_size, num_threads=1, device_id=0 if device == "gpu" else None, **options
    )()


def feed(files):
    return fn.external_source(lambda: [np.frombuffer(file, np.uint8) for file in files], batch=True)


def arrays(batch):
    return [np.array(sample) for sample in batch.as_cpu()]


def assert_same(images, expected, tolerance=1):
    assert [(image.shape, image.dtype) for image in images] == [(image.shape, image.dtype) for image in expected]
    for image, other in zip(images, expected, strict=True):
        assert np.abs(image.astype(float) - to_host(other)).max() <= tolerance


@pytest.mark.parametrize("reader", ["file", "webdataset", "external_source", "ShardSource"])
def test_after_each_reader(reader, files, codec, device, tmp_path):
    folder = datasets.write_files(tmp_path, {f"class/{n}.nic": file for n, file in enumerate(files)})
    tar = datasets.write_images(tmp_path / "a.tar", files, "nic")
    readers = {
        "file": lambda: fn.readers.file(file_root=str(folder), file_filters="*.nic")[0],
        "webdataset": lambda: fn.readers.webdataset(paths=str(tar), ext=["nic", "cls"])[0],
        "external_source": lambda: feed(files),
        "ShardSource": lambda: fn.external_source(
            ShardSource(tar, 4, fields=["image"], shuffle=False), num_outputs=1, batch=True, batch_info=True
        )[0],
    }

    def define():
        images = neural_codec(readers[reader]())
        assert images.device == device
        return images, fn.flip(images)

    images, flipped = build(define, device).run()
    assert images.layout() == "HWC"
    assert_same(arrays(images), codec.decode_batch(files))
    assert_same(arrays(flipped), [image[:, ::-1] for image in arrays(images)], 0)


@pytest.mark.parametrize("dynamic", [True, False])
def test_batches_keep_their_order_through_prefetching_and_epochs(dynamic, files, codec, device):
    choices = [[0, 1], [3], [2, 3, 1, 0], [1, 1, 0], [3, 2]]
    batches = [[np.frombuffer(files[n], np.uint8) for n in choice] for choice in choices]

    def define():
        return neural_codec(fn.external_source(batches, cycle="raise"), device=device)

    pipeline, expected = build(define, device, prefetch_queue_depth=3, exec_dynamic=dynamic), codec.decode_batch(files)
    for _ in range(2):
        for choice in choices:
            assert_same(arrays(pipeline.run()[0]), [expected[n] for n in choice])
        with pytest.raises(StopIteration):
            pipeline.run()
        pipeline.reset()


@pytest.mark.parametrize("dtype", [types.UINT8, types.UINT16, types.FLOAT], ids=str)
@pytest.mark.parametrize("output_type", [types.RGB, types.BGR, types.GRAY, types.YCbCr, types.ANY_DATA], ids=str)
def test_types_are_those_of_dalis_decoder(output_type, dtype, files, codec, device):
    files = [files[0], codec.encode(datasets.picture(1)[..., 1])]
    pngs = [datasets.as_file(to_host(image)) for image in codec.decode_batch(files)]

    def define():
        options = {"output_type": output_type, "dtype": dtype}
        return neural_codec(feed(files), **options), fn.decoders.image(feed(pngs), **options)

    ours, theirs = build(define, device).run()
    white = {types.UINT8: 255, types.UINT16: 65535, types.FLOAT: 1}[dtype]
    assert_same(arrays(ours), arrays(theirs), 1.5 * white / 255)


def test_deep_images_keep_their_bands_or_are_scaled(codec, device):
    file = codec.encode(np.dstack([datasets.picture(1), datasets.picture(2)])[..., :5].astype(np.uint16) * 250)

    def define():
        return neural_codec(feed([file]), output_type=types.ANY_DATA, dtype=types.UINT16), neural_codec(feed([file]))

    stored, rgb = build(define, device).run()
    expected = to_host(codec.decode(file))
    assert_same(arrays(stored), [expected], 2 * 257)
    assert_same(arrays(rgb), [np.rint(expected[..., :3] / 257).astype(np.uint8)], 2)


def test_regions(files, codec, device):
    regions = np.array([[3, 5, 20, 30], [90, 0, 7, 33], [0, 0, 1, 1], [10, 100, 50, 9]], np.float32)

    def define():
        each = neural_codec(feed(files), region=fn.external_source(lambda: regions))
        return each, neural_codec(feed(files), region=(0, 0, 1, 1))

    each, shared = build(define, device).run()
    whole, boxes = codec.decode_batch(files), regions.astype(int).tolist()
    assert_same(arrays(each), [image[y : y + h, x : x + w] for image, (y, x, h, w) in zip(whole, boxes, strict=True)])
    assert_same(arrays(shared), [image[:1, :1] for image in whole])


@pytest.mark.parametrize(
    ("spoil", "region", "message"),
    [
        (lambda file: file[:-9], None, "sample 1 of the batch is truncated"),
        (lambda file: b"\xff\xd8\xff\xe0", None, "sample 1 of the batch is not a .nic file"),
        (bytes, (0, 0, 40, 40), "sample 1 of the batch: region"),
        (bytes, (0, 0, 4.5, 4), "four integers"),
    ],
)
def test_bad_samples_are_named(spoil, region, message, files, device):
    with pytest.raises(RuntimeError, match=message):
        build(lambda: neural_codec(feed([files[0], spoil(files[1])]), region=region), device).run()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "device is 'cuda'"),
        ({"dtype": types.BOOL}, "dtype is"),
        ({"output_type": "RGB"}, "output_type is"),
        ({"checkpoint": "absent"}, "not a checkpoint"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        build(lambda: neural_codec(feed([b""]), **options), "cpu")


def test_only_register_patches_dali_and_pytorch_is_not_imported():
    script = """
import sys, unspool.dali
from nvidia.dali import fn
assert not hasattr(fn.decoders, "neural_codec") and "torch" not in sys.modules
unspool.dali.register()
assert fn.decoders.neural_codec is unspool.dali.neural_codec
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=datasets.child_environment())
