import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codec.files import symbols, tiles_holding
from tests.pictures import largest_difference, photograph, psnr
from unspool.codec import read_header
from unspool.codec.batches import plan_batch, plan_together
from unspool.codec.format import bitstream
from unspool.codec.format.header import TUNES
from unspool.codec.learned.planning.plan import Tile
from unspool.common.devices import array_module, to_host


@pytest.mark.parametrize("size", [(1, 1), (1, 37), (15, 17), (64, 64), (129, 65), (515, 33), (20, 1100), (7, 6500)])
def test_any_size(codec, size):
    image = photograph(*size)
    decoded = codec.decode(codec.encode(image, 5))
    assert isinstance(decoded, array_module(codec.device).ndarray)
    assert (decoded.shape, decoded.dtype) == (image.shape, image.dtype)
    assert psnr(image, decoded) > 32


@pytest.mark.parametrize("bands", [None, 1, 2, 3, 4, 7])
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
def test_any_bands_and_type(codec, bands, dtype):
    peak = np.iinfo(dtype).max
    image = np.dstack([photograph(50, 70, number) for number in range(3)]).astype(int) * (peak // 255)
    image = (image[..., 0] if bands is None else image[..., :bands]).astype(dtype)
    decoded = to_host(codec.decode(codec.encode(image, 5)))
    assert (decoded.shape, decoded.dtype) == (image.shape, image.dtype.newbyteorder("="))
    for original, band in zip(np.atleast_3d(image).T, np.atleast_3d(decoded).T, strict=True):
        assert psnr(original, band, peak) > 30


def test_each_sixteen_bit_band_uses_its_own_range(codec):
    image = photograph(96, 96).astype(np.uint16) * np.uint16([16, 1, 0]) + np.uint16([0, 60_000, 777])
    decoded = to_host(codec.decode(codec.encode(image, 5)))
    assert psnr(image[..., 0], decoded[..., 0], 4095) > 28
    assert psnr(image[..., 1], decoded[..., 1], 255) > 28
    assert (decoded[..., 2] == 777).all()


def test_strided_and_device_arrays_encode_as_their_copies(codec):
    view = photograph(90, 120)[::-1, ::2, ::-1]
    assert codec.encode(view) == codec.encode(view.copy()) == codec.encode(array_module(codec.device).asarray(view))


def test_a_batch_encodes_as_its_images_do(codec):
    images = [photograph(70, 530), photograph(9, 9)[..., 0], np.dstack([photograph(40, 50, 1)] * 2).astype(np.uint16)]
    repeats = 15 if codec.device == "gpu" else 1  # Enough for a group of tiles to end inside an image.
    assert codec.encode_batch(images * repeats, 2) == [codec.encode(image, 2) for image in images] * repeats


def test_size_and_fidelity_rise_with_fractional_quality(codec):
    image = photograph(192, 256)
    files = [codec.encode(image, quality) for quality in (1, 1.5, 2.25, 3, 4.5, 6)]
    assert (np.diff([len(file) for file in files]) > 0).all()
    assert (np.diff([psnr(image, decoded) for decoded in codec.decode_batch(files)]) > 0).all()
    assert read_header(files[2]).quality == 2.25


def test_tile_borders_do_not_show(codec):
    image = photograph(256, 1100)
    error = np.abs(to_host(codec.decode(codec.encode(image))).astype(float) - image).mean((0, 2))
    for border in (512, 1024):
        assert error[border - 2 : border + 2].mean() < 1.3 * error[border - 32 : border + 32].mean()


def test_a_batch_gives_each_image_its_own_pixels(codec, monkeypatch):
    monkeypatch.setattr("unspool.codec.batches.FIRST_PLAN_PIXELS", 1e6)
    images = [photograph(*size, number) for number, size in enumerate([(200, 333), (17, 5), (530, 90), (64, 700)])]
    images += [images[0][..., 0], images[2].astype(np.uint16) * 200]
    files = [codec.encode(image, 1 + number, TUNES[number % 2]) for number, image in enumerate(images)]
    alone = [codec.decode(file) for file in files]
    repeats = 150 if codec.device == "gpu" else 1  # Enough for several plans, and sheets that cut images.
    for decoded, expected in zip(codec.decode_batch(files * repeats), alone * repeats, strict=True):
        assert largest_difference(decoded, expected) <= 257 ** (expected.itemsize - 1)
    assert codec.decode_batch([]) == []


def test_plans_cross_processes(codec, data):
    plans = list(plan_batch(codec.checkpoint, [data, data], [None, (3, 500, 60, 30)], device=codec.device))
    whole, crop = codec.decode_planned(pickle.loads(pickle.dumps(plans)))
    assert largest_difference(whole, codec.decode(data)) <= 1
    assert largest_difference(crop, whole[3:63, 500:]) <= 1


def test_the_two_halves_of_decoding_make_the_whole(codec, data):
    files = [data, codec.encode(photograph(40, 30, 1)[..., 0])]
    latents, inside = codec.expand(files)
    with codec._backend.active():
        blocks = codec._backend.synthesize(latents, inside)
    for image, file in zip(codec.assemble(files, blocks), files, strict=True):
        assert largest_difference(image, codec.decode(file)) <= 1


@pytest.fixture(scope="module")
def large(codec):
    file = codec.encode(photograph(600, 700))
    return file, codec.decode(file)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 599), st.integers(0, 699), st.integers(1, 200), st.integers(1, 200))
def test_a_region_is_a_crop_of_the_whole(codec, large, top, left, height, width):
    file, whole = large
    crop = whole[top : top + height, left : left + width]
    assert largest_difference(codec.decode(file, (top, left, *crop.shape[:2])), crop) <= 1


def test_a_long_index(codec):
    image = np.dstack([photograph(9, 9, number) for number in range(22)])
    decoded = codec.decode(codec.encode(image))
    assert largest_difference(decoded[..., 65], codec.decode(codec.encode(image[..., 65]))) <= 1


def test_a_region_reads_only_its_tiles(codec, large, tmp_path):
    file, whole = large
    (tmp_path / "damaged.nic").write_bytes(file[:-9] + bytes(9))
    assert largest_difference(codec.decode(tmp_path / "damaged.nic", (5, 5, 100, 100)), whole[5:105, 5:105]) <= 1


@pytest.mark.parametrize("size", [(40, 7000), (3400, 48)])
def test_cuts_between_pieces_and_sheets_do_not_show(codec, size, monkeypatch):
    monkeypatch.setattr("unspool.codec.learned.cpu.SHEET_COLUMNS", 0)
    file = codec.encode(photograph(*size))
    whole = codec.decode(file)
    for top in range(0, size[0], 800):
        for left in range(0, size[1], 800):
            crop = whole[top : top + 800, left : left + 800]
            assert largest_difference(codec.decode(file, (top, left, *crop.shape[:2])), crop) <= 1


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 5), st.floats(1, 6), st.integers(0, 65535), st.randoms())
def test_any_array_comes_back_within_its_range(codec, height, width, bands, quality, highest, random):
    image = np.random.default_rng(random.getrandbits(32)).integers(0, highest + 1, (height, width, bands), np.uint16)
    decoded = to_host(codec.decode(codec.encode(image, quality)))
    assert (decoded.shape, decoded.dtype) == (image.shape, image.dtype)
    assert (decoded >= image.min((0, 1))).all() and (decoded <= image.max((0, 1))).all()


@pytest.mark.parametrize("lanes", [1, 4, 32])
def test_the_entropy_coder_is_lossless_for_outliers(codec, data, lanes):
    plan = plan_together(codec.checkpoint, [data])
    plan.tiles.table[:, Tile._fields.index("lanes")] = lanes
    random, entropy = np.random.default_rng(lanes), codec.checkpoint.entropy
    hyper = random.integers(-127, 128, (plan.tiles.cells, entropy.hyper_channels), np.int8)
    values = random.integers(-32768, 32768, (plan.tiles.latents, entropy.latent_channels), np.int16)
    values >>= random.integers(0, 16, values.shape, np.int16)
    coded = tiles_holding(codec, plan.tiles, hyper, values)
    assert np.array_equal(symbols(codec, bitstream.write(read_header(data)._replace(lanes=lanes), coded)), values)


def test_a_tile_has_lanes_in_proportion_to_its_symbols(codec):
    image = photograph(256, 512)
    lanes = [bitstream.parse(codec.encode(image, quality), "").tile(0)[2] for quality in (1, 3, 6)]
    assert 1 < lanes[0] < lanes[1] < lanes[2] <= 32


def test_an_outlier_is_not_skipped(codec, data):
    backend, entropy = codec._backend, codec.checkpoint.entropy
    tiles, xp = plan_together(codec.checkpoint, [data]).tiles, codec._backend.xp
    with backend.active():
        prediction = backend.predict(tiles, xp.zeros((tiles.cells, entropy.hyper_channels), np.int8))
        latents = xp.zeros(prediction.tables.shape, np.float16)
        channel = int(prediction.tables[0, : -entropy.mean_channels].argmin())
        assert int(prediction.tables[0, channel]) < codec.checkpoint.skipped_tables
        latents[0, channel] = 500
        assert int(backend.quantize(tiles, latents, prediction).symbols[0, channel]) > 2


def test_threads_share_a_codec(codec):
    images = [photograph(60 + number, 90, number) for number in range(8)]
    expected = [codec.decode(codec.encode(image)) for image in images]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(lambda x: codec.decode(codec.encode(x)), images), expected, strict=True):
            assert largest_difference(found, wanted) == 0


@pytest.mark.gpu
def test_files_are_the_same_while_another_process_keeps_the_gpu_busy():
    from unspool import Codec

    codec, images = Codec(device="gpu"), [photograph(60 + number, 90, number) for number in range(3)]
    expected = [codec.encode(image) for image in images]
    busy = "import cupy\nx = cupy.ones(2**24)\nprint(flush=True)\nwhile True: (x * x).sum().item()"
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert [codec.encode(image) for image in images * 50] == expected * 50
        finally:
            other.kill()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [10, 20, 40])
def test_every_shape_of_sheet_gives_the_same_pixels(count):
    from unspool import Codec

    codec = Codec(device="gpu")
    file = codec.encode(photograph(512, 600).astype(np.uint16) * 257)
    assert largest_difference(codec.decode_batch([file] * count)[-1], codec.decode(file)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("refused", [{(64, 64), (48, 400)}, {(64, 64), (96, 64), (128, 64), (48, 400), (96, 400)}])
def test_an_engine_that_disagrees_is_not_used(refused, monkeypatch):
    from unspool import Codec
    from unspool.codec.learned.synthesis import sheet_engines as gpu_synthesis

    file = Codec(device="gpu").encode(photograph(200, 300).astype(np.uint16) * 257)
    expected, build = Codec(device="gpu").decode(file), gpu_synthesis.sheet_engine

    def skewed(checkpoint, shapes):
        engine = build(checkpoint, shapes)
        if shapes["latents"][1:3] in refused:
            engine.run = lambda inputs, run=engine.run: {"blocks": run(inputs)["blocks"] + 0.01}
            refused_engines.append(engine)
        return engine

    refused_engines = []
    monkeypatch.setattr(gpu_synthesis, "sheet_engine", skewed)
    codec = Codec(device="gpu")
    assert largest_difference(codec.decode(file), expected) == 0
    assert largest_difference(codec.decode_batch([file] * 40)[-1], expected) == 0
    assert len(refused_engines) >= len(refused)
    small = codec._backend._engines._small
    assert small is None or small._engine not in refused_engines


@pytest.mark.gpu
def test_fifty_megapixels():
    from unspool import Codec

    codec, image = Codec(device="gpu"), photograph(5000, 10000).astype(np.uint16) * 257
    file = codec.encode(image)
    whole = codec.decode(file)
    assert psnr(image[::7], whole[::7], 65535) > 31
    assert largest_difference(codec.decode(file, (2801, 4777, 512, 512)), whole[2801:3313, 4777:5289]) <= 257
