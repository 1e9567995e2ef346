import json

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codec.exact.images import largest_error, measured
from unspool import InputError, read_images
from unspool.codec import read_header
from unspool.codec.format.bitstream import parse
from unspool.common.devices import to_host

TYPES = [np.uint8, np.uint16, np.int16]


@st.composite
def images(draw):
    dtype = draw(st.sampled_from(TYPES))
    shape = (
        draw(st.integers(1, 70)),
        draw(st.integers(1, 110)),
        *draw(st.sampled_from([(), (), (1,), (2,), (3,), (5,)])),
    )
    held, random = np.iinfo(dtype), np.random.default_rng(draw(st.integers(0, 2**32)))
    low, high = sorted(draw(st.integers(held.min, held.max)) for _ in range(2))
    ramp = np.linspace(held.min, held.max, np.prod(shape)).reshape(shape)
    kinds = {
        "noise": lambda: random.integers(low, high + 1, shape),
        "constant": lambda: np.full(shape, low),
        "extremes": lambda: random.choice([held.min, held.min + 1, held.max - 1, held.max], shape),
        "sparse": lambda: random.choice(random.integers(held.min, held.max + 1, 9), shape),
        "multiples": lambda: measured(shape, dtype) // 6 * 6,
        "spikes": lambda: np.where(
            random.random(shape) < 0.01, held.max, (low + random.poisson(2, shape)).clip(max=held.max)
        ),
        "enlarged": lambda: measured(shape, dtype).repeat(2, 0).repeat(3, 1)[: shape[0], : shape[1]],
        "ramp": lambda: ramp,
        "measured": lambda: measured(shape, dtype),
    }
    return kinds[draw(st.sampled_from(list(kinds)))]().astype(dtype)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(images(), st.sampled_from([0, 0, 1, 2, 3, 8, 100, 65535]), st.none() | st.integers(-3, 3))
def test_the_bound_holds_and_nodata_is_kept(codec, cpu, image, max_error, nodata_offset):
    held = np.iinfo(image.dtype)
    nodata = None if nodata_offset is None else min(max(int(image.flat[-1]) + nodata_offset, held.min), held.max)
    data = codec.encode(image, max_error=max_error, nodata=nodata)
    decoded = to_host(codec.decode(data))
    assert largest_error(decoded, image) <= max_error
    assert np.array_equal(decoded == nodata, image == nodata)
    assert data == cpu.encode(image, max_error=max_error, nodata=nodata)
    assert len(data) <= image.nbytes + 42


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 700), (700, 1), (330, 97), (33, 320), (70, 270, 3), (140, 131, 6)], ids=str
)
def test_shapes_and_regions(codec, cpu, shape):
    image, random = measured(shape, np.int16), np.random.default_rng(0)
    data = codec.encode(image, max_error=0)
    assert data == cpu.encode(image, max_error=0)
    corners = [np.sort(random.integers(0, shape[:2], (2, 2)), 0) for _ in range(4)]
    regions = [(0, 0, *shape[:2]), *((*first, *(last - first + 1)) for first, last in corners)]
    for decoded, (top, left, height, width) in zip(codec.decode_batch([data] * 5, regions), regions, strict=True):
        assert largest_error(decoded, image[top : top + height, left : left + width]) == 0


@pytest.mark.parametrize("load_samples", [20_000, 10**7])
def test_read_images_normalizes_coded_and_plain_tiles(codec, monkeypatch, load_samples):
    monkeypatch.setattr("unspool.codec.exact.loads.LOAD_SAMPLES", load_samples)
    noise = np.random.default_rng(0).integers(-(2**15), 2**15, (40, 600, 3)).astype(np.int16)
    images = [measured((40, 600, 3), dtype) for dtype in TYPES] + [noise, measured((40, 600, 3)) ** 2 // 999 * 7]
    files, mean, std = codec.encode_batch(images, max_error=0), np.array([0.1, 0.2, 0.3]), np.array([0.5, 0.25, 2])
    options = {"region": (3, 150, 30, 400), "mean": mean, "std": std, "device": codec.device, "codec": codec}
    tensor, whites = to_host(read_images(files, **options)), [255, 65535, 32768, 32768, 65535]
    for found, image, white in zip(tensor, images, whites, strict=True):
        assert np.allclose(found.transpose(1, 2, 0), (image[3:33, 150:550] / white - mean) / std, atol=1e-6)
    assert all(largest_error(*pair) == 0 for pair in zip(codec.decode_batch(files), images, strict=True))
    with pytest.raises(InputError, match=r"input 1 is damaged: tile \d fails its checksum"):
        read_images([files[0], files[1][:-1] + bytes([files[1][-1] ^ 1]), *files], **options)


def test_arrays_in_any_order_of_bytes_or_axes(codec):
    image = measured((40, 50, 3))
    for same in (
        image.astype(">u2"),
        np.asfortranarray(image),
        image.repeat(2, 1)[:, ::2],
        codec.decode(codec.encode(image, max_error=0)),
    ):
        assert codec.encode(same, max_error=0) == codec.encode(image, max_error=0)


@pytest.mark.parametrize("dtype", TYPES)
def test_noise_hardly_grows(codec, dtype):
    held = np.iinfo(dtype)
    image = np.random.default_rng(0).integers(held.min, held.max + 1, (20, 400)).astype(dtype)
    data = codec.encode(image, max_error=0)
    assert len(data) < 1.01 * image.nbytes
    assert largest_error(codec.decode(data, (3, 150, 9, 100)), image[3:12, 150:250]) == 0


def test_a_tile_of_noise_is_stored_beside_coded_ones(codec):
    image = measured((40, 600), np.uint8)
    image[:, 300:] = np.random.default_rng(0).integers(0, 256, (40, 300))
    data = codec.encode(image, max_error=0)
    stream = parse(data, "")
    assert len(stream.tile(1)) < 40 * 300 and bytes(stream.tile(2)) == image[:, 300:].tobytes()
    assert largest_error(codec.decode(data), image) == 0


def test_a_page_or_region_needs_only_its_own_tiles(codec, tmp_path):
    stack = measured((6, 40, 600, 1))
    data = codec.encode(stack, max_error=0)
    assert (read_header(data).pages, largest_error(codec.decode(data), stack)) == (6, 0)
    assert len(data) > 2**17  # so that the path is read in parts
    offsets, blanked = parse(data, "").offsets, bytearray(len(data))
    for start, end in [(0, offsets[0]), offsets[6:8], offsets[8:10]]:  # page 2's model and second tile
        blanked[start:end] = data[start:end]
    (tmp_path / "stack.nic").write_bytes(blanked)
    assert largest_error(codec.decode(tmp_path / "stack.nic", (5, 300, 30, 200), page=2), stack[2, 5:35, 300:500]) == 0
    with pytest.raises(InputError, match="tile 7 fails its checksum"):
        codec.decode(tmp_path / "stack.nic", page=2)
    assert largest_error(codec.decode(data, (1, 2, 3, 4)), stack[:, 1:4, 2:6]) == 0


def test_an_image_of_steps_costs_little_more_than_its_steps(cpu):
    image = measured((100, 100))
    assert len(cpu.encode(image.repeat(2, 0).repeat(2, 1), max_error=0)) < 1.25 * len(cpu.encode(image, max_error=0))


def test_unused_values_and_repeated_bands_cost_little(cpu):
    image = measured((200, 200), np.uint8).astype(np.uint16)
    size = len(cpu.encode(image, max_error=0))
    assert len(cpu.encode(image * 16, max_error=0)) < 1.001 * size
    assert len(cpu.encode(np.rint(image * 5.3).astype(np.uint16), max_error=0)) < 1.01 * size
    assert len(cpu.encode(np.dstack([image] * 3), max_error=0)) < 1.25 * size


@pytest.mark.parametrize(
    ("max_error", "peer", "most"),
    [(0, "jpegxl", 0.965), (2, "quantized_jpegxl_2", 0.965), (8, "quantized_jpegxl_8", 0.91)],
)
def test_real_images_are_smaller_than_in_jpeg_xl(cpu, shared_data, max_error, peer, most):
    folder, logs = shared_data("scientific"), {}
    for entry in json.loads((folder / "manifest.json").read_text()):
        image = tifffile.imread(folder / entry["file"])
        data = cpu.encode(image, max_error=max_error)
        assert largest_error(cpu.decode(data), image) <= max_error
        logs.setdefault(entry["domain"], []).append(np.log(len(data) / entry["bytes"][peer]))
    ratios = {field: np.exp(np.mean(values)) for field, values in logs.items()}
    assert ratios.pop("depth") < 1.1 and max(ratios.values()) < 1
    assert np.exp(np.log(list(ratios.values())).mean()) < most
