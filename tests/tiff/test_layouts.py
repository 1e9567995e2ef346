import hashlib
import io
import json
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import unspool
from tests.tiff.files import noise, one_strip, pages, read, segments, tiff, with_tags
from unspool.common.devices import to_host

LAYOUTS = {
    "one strip": {},
    "strips": {"rowsperstrip": 7},
    "tiles": {"tile": (16, 32)},
    "planar big-endian": {"planarconfig": "separate", "rowsperstrip": 5, "byteorder": ">"},
    "planar tiles bigtiff": {"planarconfig": "separate", "tile": (32, 16), "bigtiff": True},
}
CODECS = {
    "none": {},
    "lzw": {"compression": "lzw"},
    "lzw predictor": {"compression": "lzw", "predictor": True},
    "deflate predictor": {"compression": "zlib", "predictor": True},
    "zstd": {"compression": "zstd"},
    "lzma": {"compression": "lzma"},
    "packbits": {"compression": "packbits"},
    "png": {"compression": "png"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("codec", CODECS)
def test_whole_and_region(device, small_slabs, tmp_path, layout, codec):
    image = noise((45, 70, 3))
    path = tmp_path / "image.tif"
    options = LAYOUTS[layout] | CODECS[codec] | ({"byteorder": "<"} if codec == "png" else {})
    path.write_bytes(tiff(image, **options))
    assert_array_equal(read(path, device, "stored"), image, strict=True)
    part = read(path.read_bytes(), device, region=(9, 30, 36, 37))
    assert_array_equal(part, image[9:, 30:67] / np.float32(65535), strict=True)


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u4", "i4", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("byteorder", "<>")
def test_sample_types(device, dtype, byteorder):
    image = noise((9, 600, 2), dtype)
    data = tiff(image, byteorder=byteorder, compression="lzw", predictor=dtype != "u8")
    assert_array_equal(read(data, device, "stored"), image, strict=True)
    bits = image.itemsize * 8
    white = {"u": 2.0**bits - 1, "i": 2.0 ** (bits - 1), "f": 1}[dtype[0]]
    assert_allclose(read(data, device), image.astype(float) / white, rtol=3e-7)


@pytest.mark.parametrize("codec", ["none", "lzw predictor", "deflate predictor"])
def test_batch_at_the_real_slab_size(device, codec):
    images = [noise((1100, 1500, 3), seed=seed) >> 6 * seed for seed in range(3)]
    images[2][200:900] = 7  # long LZW strings
    files = [
        tiff(image, **CODECS[codec], **layout)
        for image, layout in zip(images, [{}, {"tile": (256, 256)}, {"rowsperstrip": 300}], strict=True)
    ]
    batch = to_host(unspool.read_tiffs(files, "stored", device=device))
    assert np.array_equal(batch, np.stack(images).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("bits", [2, 4, 10, 12, 14])
def test_packed_samples(device, bits):
    image = noise((6, 11)) >> (16 - bits)
    rows = np.packbits((image[..., None] >> np.arange(bits)[::-1] & 1).reshape(6, -1), axis=1)
    data = one_strip(rows.tobytes(), height=6, width=11, bits=bits)
    assert_array_equal(read(data, device, "stored")[..., 0], image)
    assert_allclose(read(data, device)[..., 0], image / (2**bits - 1), rtol=1e-6)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_24_bit_samples(device, byteorder, compression):
    image = noise((6, 11), np.uint32) >> 8
    words = image.astype(f"{byteorder}u4").view(np.uint8).reshape(6, 11, 4)
    triples = (words[..., :3] if byteorder == "<" else words[..., 1:]).reshape(6, 33)
    data = tiff(triples, byteorder=byteorder, compression=compression, rowsperstrip=4)
    data = with_tags(data, ImageWidth=11, BitsPerSample=24)
    assert_array_equal(read(data, device, "stored")[..., 0], image, strict=True)
    assert_allclose(read(data, device)[..., 0], image / (2**24 - 1), rtol=1e-6)


def test_24_bit_geotiff_has_gdals_byte_order(device):
    data = one_strip(bytes([1, 2, 3]), height=1, width=1, bits=24, t34735=[1, 1])
    assert read(data, device, "stored").item() == 0x010203


def test_lerc_masks_hold_nans_and_alpha(device):
    heights = noise((20, 30, 2), np.float32)
    heights[3, 4] = np.nan
    assert_array_equal(read(tiff(heights, compression="lerc", tile=(16, 16)), device), heights)
    opaque = noise((20, 30)) > 9000
    colours = noise((20, 30, 3), np.uint8) * opaque[..., None]
    strip = imagecodecs.lerc_encode(colours, masks=opaque)
    data = one_strip(strip, height=20, width=30, bits=8, photometric=2, samples=4, t259=[34887], t338=[2])
    assert_array_equal(read(data, device, "stored"), np.dstack([colours, opaque * 255]))


@pytest.mark.parametrize("compression", ["raw", "group3", "group4", "tiff_ccitt"])
def test_bilevel(device, compression):
    image = noise((40, 37)) > 50000
    file = io.BytesIO()
    Image.fromarray(image).save(file, "TIFF", compression=compression, strip_size=60)
    assert_array_equal(read(file.getvalue(), device, "stored")[..., 0], image.view(np.uint8), strict=True)
    assert_array_equal(read(file.getvalue(), device)[..., 0], image)


def test_jpeg_tiles_come_out_as_rgb(device):
    image = np.dstack(np.broadcast_arrays(*np.ogrid[:96, 100:196], 220)).astype(np.uint8)
    assert_allclose(read(tiff(image, compression="jpeg", tile=(32, 48)), device), image / 255, atol=0.03)


def test_planar_jpeg_as_libtiff_writes_it(device):
    image = np.dstack(np.broadcast_arrays(*np.ogrid[:96, 100:196], 220)).astype(np.uint8)
    data = tiff(image, compression="jpeg", planarconfig="separate")
    assert data.count(b"JFIF") == 3
    assert_allclose(read(data.replace(b"JFIF", b"none"), device), image / 255, atol=0.01)


@pytest.mark.parametrize("photometric", [1, 2, 8])
def test_jpeg_of_three_bands_that_are_not_ycbcr_is_not_converted(device, photometric):
    image = np.dstack(np.broadcast_arrays(*np.ogrid[:96, 100:196], 220)).astype(np.uint8)
    jpeg = bytes(
        imagecodecs.jpeg8_encode(image, level=95, colorspace="YCbCr", outcolorspace="YCbCr", subsampling="444")
    )
    unmarked = jpeg[:2] + jpeg[4 + int.from_bytes(jpeg[4:6]) :]  # as libtiff writes it, with no JFIF segment
    data = one_strip(unmarked, height=96, width=96, bits=8, photometric=photometric, samples=3, t259=[7])
    assert_allclose(read(data, device, "stored"), image, atol=2)
    assert_allclose(read(tiff(image, photometric="minisblack", compression="jpeg"), device), image / 255, atol=0.03)


def test_subsampled_ycbcr(device):
    blocks = bytes([10, 20, 30, 40, 128, 128, 76, 76, 76, 76, 85, 255])  # four grays, then pure red
    data = one_strip(blocks, height=2, width=4, bits=8, photometric=6, samples=3, t530=[2, 2])
    picture = read(data, device) * 255
    assert_allclose(picture[:, :2], np.dstack([[[10, 20], [30, 40]]] * 3), atol=1e-3)
    assert_allclose(picture[:, 2:], np.full((2, 2, 3), [255, 0, 0]), atol=1.01)


@pytest.mark.parametrize("codec", ["none", "lzw predictor", "png"])
def test_sparse_tiles_hold_the_nodata_value(device, codec):
    image = noise((32, 32))
    order = "<" if codec == "png" else ">"
    data = tiff(image, tile=(16, 16), byteorder=order, extratags=[(42113, "s", 0, "9")], **CODECS[codec])
    offsets, counts = zip(*segments(data)[:3], (0, 0), strict=True)
    image[16:, 16:] = 9
    sparse = with_tags(data, TileOffsets=offsets, TileByteCounts=counts)
    assert_array_equal(read(sparse, device, "stored")[..., 0], image)


@pytest.mark.parametrize("nodata", ["nan", "-3.4028234663852886e+38", "-9999"])
def test_floating_point_nodata(device, nodata):
    data = tiff(noise((16, 16), np.float32), tile=(16, 16), extratags=[(42113, "s", 0, nodata)])
    sparse = with_tags(data, TileOffsets=0, TileByteCounts=0)
    assert_array_equal(read(sparse, device), np.full((16, 16, 1), float(nodata), np.float32))


def test_thumbnails_levels_and_masks_are_not_pages(device):
    first, second = noise((64, 96)), noise((64, 96), seed=1)
    thumbnail = noise((8, 12, 3), np.uint8), {"subfiletype": 1}
    mask = first > 9, {"subfiletype": 4, "photometric": "mask"}
    tiled = {"tile": (16, 16)}
    single = pages(thumbnail, (first, tiled), mask, (first[::2, ::2], tiled))
    assert_array_equal(read(single, device, "stored")[..., 0], first)
    double = pages(thumbnail, (first, {}), thumbnail, (second, {}))
    assert_array_equal(read(double, device, "stored", page=1)[..., 0], second)
    with pytest.raises(unspool.InputError, match=r"input 0 has 2 pages\. Choose one with page=0 to page=1"):
        read(double, device)
    with pytest.raises(unspool.InputError, match="has no page 2"):
        read(double, device, page=2)


def test_unmarked_small_page_is_a_thumbnail_only_after_a_cameras_picture(device):
    image = noise((240, 320))
    data = pages((image, {"extratags": [(34664, "I", 1, 8)]}), (image[::2, ::2], {}))
    with pytest.raises(unspool.InputError, match="has 2 pages"):
        read(data, device)
    # tifffile does not write the EXIF pointer, 34665.
    camera = data.replace(struct.pack("<HHI", 34664, 4, 1), struct.pack("<HHI", 34665, 4, 1), 1)
    assert_array_equal(read(camera, device, "stored")[..., 0], image)


def test_picture_below_its_thumbnail(device):
    image = noise((30, 40))
    data = pages((image[::5, ::5], {"subfiletype": 1, "subifds": 1}), (image, {}))
    assert_array_equal(read(data, device, "stored")[..., 0], image)


@pytest.mark.parametrize("flavour", [{"ome": True}, {"imagej": True}, {"imagej": True, "truncate": True}])
def test_channels_make_one_image_and_other_axes_need_a_page(device, flavour):
    stack = noise((3, 20, 30))
    channels, slices = io.BytesIO(), io.BytesIO()
    tifffile.imwrite(channels, stack, photometric="minisblack", metadata={"axes": "CYX"}, **flavour)
    tifffile.imwrite(slices, stack, photometric="minisblack", metadata={"axes": "ZYX"}, **flavour)
    assert_array_equal(read(channels.getvalue(), device, "stored"), stack.transpose(1, 2, 0))
    for file in (channels, slices):
        assert_array_equal(read(file.getvalue(), device, "stored", page=2), stack[2][..., None])
    with pytest.raises(unspool.InputError, match="has 3 pages"):
        read(slices.getvalue(), device)


@pytest.mark.parametrize("thumbnail", [{"subfiletype": 1}, {"metadata": {"Name": "thumbnail"}}])
def test_ome_channels_beside_a_thumbnail(device, thumbnail):
    stack, file = noise((3, 20, 30)), io.BytesIO()
    with tifffile.TiffWriter(file, ome=True) as writer:
        writer.write(stack, photometric="minisblack", metadata={"axes": "CYX"})
        writer.write(noise((4, 6, 3), np.uint8), **thumbnail)
    assert_array_equal(read(file.getvalue(), device, "stored"), stack.transpose(1, 2, 0))


def test_region_of_a_bigtiff_over_4_gb(device, tmp_path):
    path = tmp_path / "sparse on disk.tif"
    mapped = tifffile.memmap(path, shape=(50_000, 50_000), dtype=np.uint16, bigtiff=True)
    mapped[-20:, -30:] = corner = noise((20, 30))
    mapped.flush()
    assert path.stat().st_size > 2**32
    assert_array_equal(read(path, device, "stored", region=(49_980, 49_970, 20, 30))[..., 0], corner)
    with pytest.raises(unspool.InputError, match="2,500,000,000 pixels, over the limit"):
        read(path, device)
    path.unlink()


def test_region_touches_no_other_tile(device):
    image = noise((64, 64))
    data = bytearray(tiff(image, tile=(16, 16), compression="zlib"))
    for index, (offset, count) in enumerate(segments(data)):
        if index not in (5, 6):
            data[offset : offset + count] = bytes(count)
    assert_array_equal(read(data, device, "stored", region=(16, 20, 16, 28))[..., 0], image[16:32, 20:48])


@pytest.mark.parametrize("folder", ["public", "generated"])
def test_corpus(device, shared_data, folder):
    root = shared_data(f"tiff/{folder}")
    for entry in json.loads((root / "manifest.json").read_text()):
        path = root / entry["file"]
        stored = read(path, device, "stored", page=0)
        assert stored.shape == (entry["height"], entry["width"], entry["channels"]), path
        assert stored.dtype == entry["dtype"], path
        if entry["lossy"]:
            assert_allclose(stored, tifffile.imread(path, key=0), atol=2, err_msg=str(path))
        else:
            assert hashlib.sha256(stored.tobytes()).hexdigest() == entry["sha256"], path
        assert_allclose(read(path, device, page=0), read(path, "cpu", page=0), rtol=1e-6, atol=1e-30, err_msg=str(path))
