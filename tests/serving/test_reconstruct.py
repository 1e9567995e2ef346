import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from benchmarks.inputs import picture, pillow_file, tiff
from benchmarks.measure import levels_apart
from benchmarks.serving.calls import infer, rows
from tests.serving.files import overflowed_gpu_pool, psnr, request, statistics
from unspool.codec.staged import StagedCodec
from unspool.common.devices import to_host
from unspool.images import read_image
from unspool.serving.handlers.reconstruct import Encode
from unspool_client import Client, InputError

FILES = {
    "rgb16": lambda: tiff(picture()),
    "rgb8": lambda: tiff(picture(dtype=np.uint8)),
    "gray16": lambda: tiff(picture(33, 47, 1)),
    "two bands": lambda: tiff(picture(33, 47, 2)),
    "five bands": lambda: tiff(picture(33, 47, 5)),
    "planar": lambda: tiff(picture(), planarconfig="separate", compression="zlib"),
    "tiled, big-endian": lambda: tiff(picture(), tile=(32, 32), byteorder=">"),
    "one pixel": lambda: tiff(picture(1, 1)),
    "png": lambda: pillow_file(picture(dtype=np.uint8), "PNG"),
    "jpeg": lambda: pillow_file(picture(dtype=np.uint8), "JPEG"),
}


@pytest.mark.parametrize("kind", FILES)
def test_reconstruct_is_decompress_of_compress(triton, kind):
    file = FILES[kind]()
    original = np.atleast_3d(read_image(file))
    result = infer(triton, "reconstruct", rows(file))
    (bitstream,) = infer(triton, "compress", rows(file))["bitstream"]
    output = f"image_u{8 * original.itemsize}"
    (decoded,) = infer(triton, "decompress", rows(bitstream), output)[output]

    image = result["image"][0].transpose(1, 2, 0)
    assert image.dtype == np.float32
    assert levels_apart(image, decoded) <= 1
    assert psnr(image, original) > 20
    assert round(result["bits_per_pixel"].item() * original[..., 0].size / 8) == len(bitstream)


def test_dali_decodes_the_pixels_of_a_plain_tiff(triton):
    original = picture()
    file = tiff(original)
    validated = infer(triton, "validate", rows(file))
    assert validated["file"].tobytes() == validated["encoded"].tobytes() == file
    (pixels,) = infer(triton, "normalize", {"file": validated["file"]})["pixels"]
    np.testing.assert_array_equal(np.rint(pixels * 65535), original)

    assert triton.get_model_config("normalize").config.backend == "dali"
    before = statistics(triton, "normalize").inference_count
    infer(triton, "reconstruct", rows(file))
    assert statistics(triton, "normalize").inference_count == before + 1


@pytest.mark.parametrize("kind", FILES)
def test_the_dali_step_gives_exactly_the_picture(triton, kind):
    file = FILES[kind]()
    validated = infer(triton, "validate", rows(file))
    (pixels,) = infer(triton, "normalize", {"file": validated["file"]})["pixels"]
    np.testing.assert_array_equal(np.rint(pixels * validated["white_level"].item()), np.atleast_3d(read_image(file)))


def test_client_reconstructs_at_the_quality_asked_for(client, tmp_path):
    original = picture()
    path = tmp_path / "été 1.tif"
    path.write_bytes(tiff(original))
    low, high = client.reconstruct(path, quality=1), client.reconstruct(path.read_bytes(), quality=5.5)
    assert low.image.shape == original.shape
    assert low.bits_per_pixel < high.bits_per_pixel
    assert psnr(low.image, original) < psnr(high.image, original)
    assert round(high.bits_per_pixel * 7000 / 8) == len(client.compress(path, quality=5.5))


@pytest.mark.parametrize("model", ["reconstruct", "compress"])
@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (lambda: rows(b"This is no image."), "input 0 is not"),
        (lambda: rows(tiff(picture())[:-1000]), "truncated"),
        (lambda: rows(tiff(picture().astype(np.float32))), "floating-point"),
        (lambda: rows(tiff(picture())) | {"quality": np.float32([[7]])}, "quality is 7"),
        (lambda: rows(tiff(picture())) | {"quality": np.float32([[np.nan]])}, "quality is nan"),
        (lambda: rows(b"short") | {"length": np.int64([[6]])}, "`length` 6"),
        (lambda: rows(b""), "empty"),
    ],
)
def test_bad_input_is_named_and_the_next_request_succeeds(triton, model, inputs, cause):
    with pytest.raises(InferenceServerException, match=cause) as raised:
        infer(triton, model, inputs())
    assert raised.value.status() == "StatusCode.INVALID_ARGUMENT"
    assert infer(triton, model, rows(tiff(picture(16, 16))))


def test_the_dali_model_recovers_from_a_file_it_cannot_decode(triton):
    with pytest.raises(InferenceServerException, match="cannot be decoded"):
        infer(triton, "normalize", {"file": rows(b"II*\0 and nothing more")["encoded"]})
    assert infer(triton, "reconstruct", rows(tiff(picture(16, 16))))["image"].shape == (1, 3, 16, 16)


def test_client_errors_name_the_path(client, tmp_path):
    path = tmp_path / "notes.tif"
    path.write_text("This is no image.")
    with pytest.raises(InputError, match=r"^/.*notes\.tif is not"):
        client.reconstruct(path)
    with pytest.raises(InputError, match=r"absent\.tif cannot be read"):
        client.compress(tmp_path / "absent.tif")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True, scope="session")
def test_reconstruct_takes_a_5000_by_10000_16_bit_tiff(server):
    original = picture(5000, 10000)
    with Client(server.grpc) as client:
        result = client.reconstruct(tiff(original))
    assert result.image.shape == original.shape
    assert (
        min(psnr(result.image[top : top + 250, ::7], original[top : top + 250, ::7]) for top in range(0, 5000, 250))
        > 25
    )
    assert not overflowed_gpu_pool(server), "a tensor left the GPU between two steps"


def test_a_canvas_too_tall_for_the_engine_is_decoded_by_sheets(triton, codec):
    original, staged = picture(1200, 40, dtype=np.uint8), StagedCodec(device=codec.device)
    inputs = {"pixels": np.float32([original / 255]), "white_level": [[255]]}
    encoded = Encode(staged, staged, canvas_rows=2).answer(request([], **inputs))
    canvas = {name: to_host(encoded[name]) for name in ("latents", "inside")}
    assert canvas["inside"].size == 1
    before = statistics(triton, "synthesis").execution_count
    assembled = infer(triton, "assemble", {"bitstream": encoded["bitstream"]} | infer(triton, "synthesis", canvas))
    assert statistics(triton, "synthesis").execution_count > before + 1
    expected = to_host(codec.decode(encoded["bitstream"][0]))
    assert levels_apart(assembled["image"][0].transpose(1, 2, 0), expected) <= 1
