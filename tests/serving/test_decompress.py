import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from benchmarks.inputs import picture
from benchmarks.measure import levels_apart
from benchmarks.serving.calls import infer, rows, send_together
from tests.pictures import largest_difference, photograph
from tests.release.conftest import stored  # noqa: F401
from tests.serving.files import statistics
from unspool.common.devices import to_host
from unspool_client import FileInfo, InputError
from unspool_client.regions import Region


def altered(file):
    return file[:-9] + bytes([file[-9] ^ 1]) + file[-8:]


def test_a_batch_is_padded_and_its_true_shapes_are_given(triton, codec):
    files = [codec.encode(picture(*shape, np.uint8)) for shape in ((40, 90, 3), (70, 30, 1))]
    result = infer(triton, "decompress", rows(*files), "image_u8", "shape")
    assert result["shape"].tolist() == [[40, 90, 3], [70, 30, 1]]
    expected = np.zeros((2, 70, 90, 3), np.uint8)
    expected[0, :40], expected[1, :, :30, :1] = map(to_host, codec.decode_batch(files))
    assert levels_apart(result["image_u8"], expected) <= 1
    assert not result["image_u8"][0, 40:].any()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_either_sample_type_can_be_asked_for(triton, codec, dtype):
    result = infer(triton, "decompress", rows(codec.encode(picture(dtype=dtype))))
    np.testing.assert_array_equal(np.rint(result["image_u16"] / 257), result["image_u8"])


def test_client_returns_the_shapes_and_types_that_were_encoded(client, codec):
    originals = [picture(), picture(20, 31, 1, np.uint8)[..., 0], picture(9, 9, 1), picture(50, 40, 4, np.uint8)]
    files = [codec.encode(original) for original in originals]
    assert client.inspect(files) == [FileInfo(original.shape, original.dtype) for original in originals]
    for image, file, original in zip(client.decompress(files), files, originals, strict=True):
        assert image.dtype == original.dtype
        assert levels_apart(image, to_host(codec.decode(file))) <= 1
    assert client.decompress([]) == []


def test_a_region_is_the_same_crop(client, codec):
    file = codec.encode(picture(dtype=np.uint8))
    (crop,) = client.decompress([file], region=(10, 20, 30, 41))
    assert levels_apart(crop, to_host(codec.decode(file))[10:40, 20:61]) <= 1
    with pytest.raises(InputError, match="outside the image"):
        client.decompress([file], region=(10, 20, 300, 41))


def test_sixteen_bit_pixels_do_not_depend_on_the_page(triton, codec):
    file = codec.encode(photograph(300, 1200).astype(np.uint16) * 257)
    whole = infer(triton, "decompress", rows(file), "image_u16")["image_u16"][0]
    crop = infer(triton, "decompress", rows(file) | {"region": np.int64([[20, 30, 200, 600]])}, "image_u16")
    assert largest_difference(crop["image_u16"][0], whole[20:220, 30:630]) <= 257


def test_several_files_need_their_lengths(triton, codec):
    file = codec.encode(picture())
    with pytest.raises(InferenceServerException, match="no `length`"):
        infer(triton, "decompress", {"encoded": rows(file, file)["encoded"]})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda file: file[:-5], "truncated"), (altered, "checksum"), (lambda _: b"text" * 40, ".nic")],
)
def test_a_damaged_file_is_named_and_the_next_request_succeeds(client, codec, damage, cause):
    file = codec.encode(picture())
    with pytest.raises(InputError, match=f"input 1 .*{cause}"):
        client.decompress([file, damage(file)])
    assert client.decompress([file])[0].shape == (70, 100, 3)


def test_concurrent_requests_are_decoded_together(triton, codec, device):
    files = [codec.encode(picture(40 + seed, 60, dtype=np.uint8, seed=seed)) for seed in range(8)] * 6
    model = "synthesis" if device == "gpu" else "decompress"  # The CPU gains nothing from sharing a canvas.
    before = statistics(triton, model).execution_count
    answers = send_together(triton, "decompress", map(rows, files))
    assert statistics(triton, model).execution_count - before < len(files) / 2
    for index, expected in enumerate(codec.decode_batch(files)):
        assert levels_apart(answers[index].as_numpy("image_u8")[0], to_host(expected)) <= 1


def test_a_bad_request_does_not_fail_those_batched_with_it(triton, codec):
    good = [codec.encode(picture(40, 60 + seed, dtype=np.uint8, seed=seed)) for seed in range(24)]
    damage = {5: altered, 11: lambda file: file[:50], 12: altered, 23: altered}
    answers = send_together(
        triton, "decompress", [rows(damage.get(index, bytes)(file)) for index, file in enumerate(good)]
    )
    for index, expected in enumerate(codec.decode_batch(good)):
        if index in damage:
            assert answers[index].status() == "StatusCode.INVALID_ARGUMENT"
        else:
            assert levels_apart(answers[index].as_numpy("image_u8")[0], to_host(expected)) <= 1


def test_a_caller_with_too_little_shared_memory_does_not_spoil_its_batch(triton, codec):
    files = [codec.encode(picture(40, 60, dtype=np.uint8, seed=seed)) for seed in range(24)]
    region, cramped = Region(16), tritonclient.grpc.InferRequestedOutput("image_u8")
    triton.register_system_shared_memory(region.name, region.key, region.size)
    region.unlink()
    cramped.set_shared_memory(region.name, region.size)
    answers = send_together(triton, "decompress", map(rows, files), {7: [cramped], 15: [cramped]})
    triton.unregister_system_shared_memory(region.name)
    for index, expected in enumerate(codec.decode_batch(files)):
        if index in (7, 15):
            assert "should be at least 7200 bytes" in str(answers[index])
        else:
            assert levels_apart(answers[index].as_numpy("image_u8")[0], to_host(expected)) <= 1


def test_released_files_mix_with_new_ones_and_other_weights_are_named(client, codec, stored):  # noqa: F811
    released = sorted((stored / "files").glob("*.nic"))
    new = codec.encode(picture(dtype=np.uint8))
    *old, fresh = client.decompress([*released, new])
    assert levels_apart(fresh, to_host(codec.decode(new))) <= 1
    for image, file in zip(old, released, strict=True):
        assert levels_apart(image, np.load(file.with_suffix(".npy"))) <= 2
    with pytest.raises(InputError, match=r"rgb\.nic was made with other weights"):
        client.decompress([new, stored / "narrow-files" / "rgb.nic"])
