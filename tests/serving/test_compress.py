"""What a file is, beyond its pixels, on its way through `compress`, `decompress`, `reconstruct` and the command."""

import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
from tritonclient.utils import InferenceServerException

from benchmarks.inputs import picture, tiff
from benchmarks.measure import levels_apart
from benchmarks.serving.calls import infer, rows
from unspool.codec import BandMeaning, read_header, read_tags
from unspool.common.devices import to_host
from unspool.images import read_picture
from unspool_client import Client, InputError, cli

GEOREFERENCING = [(33550, "d", 3, (30.0, 30.0, 0.0)), (42113, "s", 0, "0")]
MEANINGS = {
    "infrared": (4, {"photometric": "rgb", "extrasamples": [0]}, BandMeaning("rgb")),
    "alpha": (4, {"photometric": "rgb", "extrasamples": [2]}, BandMeaning("rgb", 3)),
    "premultiplied": (4, {"photometric": "rgb", "extrasamples": [1]}, BandMeaning("rgb", 3, True)),
    "two channels": (2, {"extrasamples": [0]}, BandMeaning("data")),
    "cmyk": (4, {"photometric": "separated"}, BandMeaning("cmyk")),
    "lab": (3, {"photometric": "cielab"}, BandMeaning("lab")),
}


def stack(pages):
    tifffile.imwrite(file := io.BytesIO(), pages, photometric="rgb")
    return file.getvalue()


@pytest.fixture
def grpc(server):
    with Client(server.grpc) as client:
        yield client


@pytest.fixture
def command(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert cli.main(["--url", server.grpc, *line.split()]) == status
        return capsys.readouterr().err

    return run


def test_tune_and_effort_give_the_codec_s_own_file(grpc, codec):
    original = picture(40, 50, dtype=np.uint8)
    for tune, effort in zip(codec.checkpoint.tunes, (2, 1), strict=False):
        file = grpc.compress(tiff(original), 2, tune, effort)
        assert read_header(file).tune == tune
        assert levels_apart(*map(to_host, codec.decode_batch([file, codec.encode(original, 2, tune, effort)]))) <= 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tune": "ssim"}, "tune is 'ssim'"),
        ({"tune": 1}, "tune is 1"),
        ({"effort": 0}, "effort is 0"),
        ({"max_error": -1}, "max_error is -1"),
        ({"max_error": 0.5}, "max_error is 0.5"),
        ({"page": 1}, "no page 1"),
    ],
)
def test_bad_options_are_named(grpc, options, cause):
    with pytest.raises(InputError, match=cause):
        grpc.compress(tiff(picture()), **options)


def test_both_methods_and_every_sample_type_mix_in_one_call(client, codec):
    deep, signed = picture(), (picture(20, 30, 1).astype(np.int32) - 2**15).astype(np.int16)
    files = [client.compress(tiff(deep), max_error=0), codec.encode(deep), client.compress(tiff(signed), max_error=0)]
    exact, learned, negative, bounded = client.decompress([*files, client.compress(tiff(deep), max_error=40)])
    np.testing.assert_array_equal(exact, deep, strict=True)
    np.testing.assert_array_equal(negative, signed[..., 0], strict=True)
    assert levels_apart(learned, to_host(codec.decode(files[1]))) <= 1
    assert 0 < np.abs(bounded.astype(int) - deep).max() <= 40


def test_signed_samples_come_only_as_signed(triton, codec):
    signed, unsigned = (codec.encode(np.full((4, 4), 5, dtype), max_error=0) for dtype in (np.int16, np.uint16))
    assert infer(triton, "decompress", rows(signed)).keys() == {"image_i16", "shape"}
    assert infer(triton, "decompress", rows(unsigned)).keys() == {"image_u8", "image_u16", "shape"}
    for files, outputs in (([signed], ["image_u16"]), ([unsigned, signed], [])):
        with pytest.raises(InferenceServerException, match=r"int16 samples.*image_i16"):
            infer(triton, "decompress", rows(*files), *outputs)


def test_a_stack_comes_back_whole_or_by_page(grpc, triton):
    pages = np.stack([picture(20, 30, seed=seed) for seed in range(3)])
    file = grpc.compress(stack(pages), max_error=0)
    np.testing.assert_array_equal(*grpc.decompress([file]), pages, strict=True)
    np.testing.assert_array_equal(*grpc.decompress([file], page=2, region=(1, 2, 3, 4)), pages[2, 1:4, 2:6])
    with pytest.raises(InferenceServerException, match="3 pages"):
        infer(triton, "decompress", rows(file))


@pytest.mark.parametrize("verb", ["compress a.tif", "reconstruct a.tif -o a.npy", "inspect a.tif", "read-tiffs a.tif"])
def test_the_advice_to_choose_a_page_can_be_followed(command, verb):
    pages = np.stack([np.full((16, 16, 3), level, np.uint8) for level in (30, 200)])
    Path("a.tif").write_bytes(stack(pages))
    assert "--page 0 to --page 1" in command(verb, 1)
    command(f"{verb} --page 1")
    if Path("a.nic").exists():
        command("decompress a.nic -o a.npy")
    assert not Path("a.npy").exists() or levels_apart(np.load("a.npy"), pages[1]) < 30


@pytest.mark.parametrize("kind", MEANINGS)
def test_the_bands_keep_their_meaning_through_the_command(command, kind):
    bands, options, meaning = MEANINGS[kind]
    Path("a.tif").write_bytes(tiff(picture(24, 40, bands, np.uint8), **options))
    source = read_picture("a.tif")
    assert source.meaning == meaning
    command("compress a.tif --max-error 0")
    command("decompress a.nic -o out")
    command("reconstruct a.tif -q 6 -o seen.tif")
    (decoded,) = Path("out").iterdir()
    assert decoded.suffix == (".png" if kind == "alpha" else ".tif")
    assert read_picture(decoded).meaning == read_picture("seen.tif").meaning == meaning
    np.testing.assert_array_equal(read_picture(decoded).pixels, source.pixels)
    assert np.median(np.abs(read_picture("seen.tif").pixels / 257 - source.pixels)) < 8
    if kind in ("cmyk", "lab", "premultiplied"):
        assert "Write a .tif" in command("decompress a.nic -o a.png", 1)
    else:
        assert ("what the bands mean" in command("decompress a.nic -o a.png")) == (kind != "alpha")


def test_the_command_writes_a_signed_stack_as_a_tiff(command, codec):
    pages = np.random.default_rng(0).integers(-999, 999, (3, 301, 501, 1), np.int16)
    Path("a.nic").write_bytes(codec.encode(pages, max_error=0, nodata=-999))
    command("decompress a.nic")
    np.testing.assert_array_equal(tifffile.imread("a.tif"), pages[..., 0], strict=True)
    assert read_picture("a.tif", page=0).nodata == -999


def test_metadata_is_kept_and_reconstruct_shows_the_same_file(grpc):
    original = picture()
    original[:20, :30] = 0
    source = tiff(original, extratags=GEOREFERENCING)
    file, seen = grpc.compress(source), grpc.reconstruct(source)
    assert np.frombuffer(read_tags(file)[33550][1], "<f8").tolist() == [30, 30, 0]
    assert grpc.inspect([file])[0].nodata == 0
    assert round(seen.bits_per_pixel * 7000 / 8) == len(file)
    for image in (*grpc.decompress([file]), seen.image):
        np.testing.assert_array_equal(image == 0, original == 0)


def test_the_command_says_what_is_lost(command):
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(picture(32, 32), subifds=1, extratags=GEOREFERENCING)
        writer.write(picture(16, 16), subfiletype=1)
    Path("b.tif").write_bytes(tiff(picture(16, 16)))
    said = command("compress a.tif b.tif")
    assert said.count("--max-error") == 1
    assert "a.tif: The .nic file does not keep" in said and "b.tif:" not in said
    assert "`unspool decode`" in command("decompress a.nic -o out")
