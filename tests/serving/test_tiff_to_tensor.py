import io

import numpy as np
import pytest
import tifffile
from tritonclient.utils import InferenceServerException

import unspool
from benchmarks.inputs import picture, tiff
from benchmarks.serving.calls import infer, rows
from unspool.common.devices import to_host
from unspool_client import Client, FileInfo, InputError


def test_one_file_needs_nothing_else(triton):
    original = picture()
    result = infer(triton, "tiff_to_tensor", rows(tiff(original)))
    np.testing.assert_allclose(result["image"][0], original.transpose(2, 0, 1) / 65535, atol=1e-6)
    np.testing.assert_allclose(result["image_f16"], result["image"], atol=5e-4)


def test_each_file_may_have_its_own_options(triton):
    originals = [picture(seed=1), picture(90, 120, seed=2)]
    options = {"region": np.int64([[0, 0, 20, 30], [70, 90, 20, 30]]), "mean": np.float32([[0.25], [0.5]])}
    (first, second) = infer(triton, "tiff_to_tensor", rows(*map(tiff, originals)) | options, "image")["image"]
    np.testing.assert_allclose(first.transpose(1, 2, 0), originals[0][:20, :30] / 65535 - 0.25, atol=1e-6)
    np.testing.assert_allclose(second.transpose(1, 2, 0), originals[1][70:, 90:] / 65535 - 0.5, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float16"},
        {"mean": [0.485, 0.456, 0.406], "std": 0.229, "white_level": 4095},
        {"region": (3, 5, 40, 50), "page": 0},
    ],
)
def test_client_equals_the_in_process_reader(client, device, options):
    files = [tiff(picture(seed=1)), tiff(picture(seed=2), compression="lzw"), tiff(picture(), planarconfig="separate")]
    expected = to_host(unspool.read_tiffs(files, device=device, **options))
    np.testing.assert_array_equal(client.read_tiffs(files, **options), expected, strict=True)


def test_the_corpus_equals_the_in_process_reader(server, device, shared_data):
    paths = [path for path in shared_data("tiff").glob("*/*") if path.suffix.lower() in (".tif", ".tiff", ".btf")]
    assert paths
    with Client(server.grpc) as client:
        for path in paths:
            try:
                expected = to_host(unspool.read_tiffs([path], page=0, device=device))
            except unspool.InputError:
                with pytest.raises(InputError, match=path.stem):
                    client.read_tiffs([path], page=0)
            else:
                np.testing.assert_array_equal(client.read_tiffs([path], page=0), expected, str(path))


def test_pages(client):
    pages, file = [picture(seed=1), picture(20, 30, seed=2)], io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for page in pages:
            writer.write(page, photometric="rgb")
    with pytest.raises(InputError, match="page"):
        client.read_tiffs([file.getvalue()])
    assert client.inspect([file.getvalue()], page=1) == [FileInfo((20, 30, 3), np.dtype(np.uint16))]
    (second,) = client.read_tiffs([file.getvalue()], page=1)
    np.testing.assert_allclose(second.transpose(1, 2, 0), pages[1] / 65535, atol=1e-6)


def test_padding_never_stands_in_for_missing_rows(triton):
    whole = tiff(picture())
    with pytest.raises(InferenceServerException, match=r"input 1 .*truncated"):
        infer(triton, "tiff_to_tensor", rows(whole, whole[:-3000]))
    with pytest.raises(InferenceServerException, match="no `length`"):
        infer(triton, "tiff_to_tensor", {"encoded": rows(whole, whole[:-3000])["encoded"]})


def test_files_of_different_sizes_are_both_named(client, tmp_path):
    for name, width in (("wide.tif", 100), ("narrow.tif", 50)):
        (tmp_path / name).write_bytes(tiff(picture(width=width)))
    with pytest.raises(InputError, match=r"narrow\.tif has .* but .*wide\.tif has"):
        client.read_tiffs([tmp_path / "wide.tif", tmp_path / "narrow.tif"])


def test_a_header_that_claims_too_much_is_refused(client):
    file = io.BytesIO(tiff(picture(16, 16), compression="zlib"))
    with tifffile.TiffFile(file) as parsed:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            parsed.pages[0].tags[tag].overwrite(200_000)
    with pytest.raises(InputError, match=r"input 0 .*over the limit"):
        client.read_tiffs([file.getvalue()])


def test_pyramid_levels(client):
    levels, file = [picture(40, 60), picture(20, 30, seed=2)], io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(levels[0], subifds=1)
        writer.write(levels[1], subfiletype=1)
    assert client.inspect([file.getvalue()], level=1)[0].shape == (20, 30, 3)
    (smaller,) = client.read_tiffs([file.getvalue()], level=1)
    np.testing.assert_allclose(smaller.transpose(1, 2, 0), levels[1] / 65535, atol=1e-6)
    with pytest.raises(InputError, match="no level 2"):
        client.read_tiffs([file.getvalue()], level=2)
