"""A picture that is read and written again is its source, as tifffile, GDAL and Pillow see it."""

import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.images.test_colours import FILES
from tests.images.test_reading import PHOTO, RGB, saved
from tests.tiff.files import noise, one_strip, pages, read, tiff
from unspool import InputError
from unspool.images import describe_image, read_picture, to_rgb8, write_picture
from unspool.tiff import SeveralPagesError

IMAGE = noise((20, 30, 3))
PROFILE = bytes(range(200))
UTM = (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633))
PLACES = {
    "scale": [(33550, "d", 3, (10, 20, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))],
    "matrix": [(34264, "d", 16, (10, 2, 0, 5e5, 3, -20, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1))],
}


def written(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def reordered_channels():
    planes = "".join(f'<TiffData FirstC="{c}" IFD="{ifd}" PlaneCount="1"/>' for c, ifd in enumerate([1, 2, 0]))
    sizes = 'SizeX="30" SizeY="20" SizeC="3" SizeZ="1" SizeT="1"'
    xml = f'<?xml version="1.0"?><OME><Image><Pixels DimensionOrder="XYCZT" Type="uint16" {sizes}>{planes}</Pixels></Image></OME>'  # noqa: E501
    return written(noise((3, 20, 30)), photometric="minisblack", description=xml, metadata=None)


SOURCES = {
    **{kind: data for kind, (data, _, _) in FILES.items()},
    "signed": tiff(IMAGE.view(np.int16), photometric="minisblack"),
    "signed min is white": tiff(IMAGE[..., 0].view(np.int16), photometric="miniswhite"),
    "min is white": tiff(IMAGE[..., :2], photometric="miniswhite", extrasamples=["unassalpha"]),
    "turned": tiff(IMAGE, orientation=6),
    "planar": written(noise((5, 20, 30)), photometric="minisblack", planarconfig="separate"),
    "12 bits": one_strip(noise(9 * 4, np.uint8).tobytes(), height=4, width=6, bits=12),
    "1 bit": tiff(IMAGE[..., 0] > 30000),
    "palette": tiff(noise((20, 30), np.uint8), photometric="palette", colormap=noise((3, 256))),
    "Lab": saved(PHOTO.convert("LAB"), "TIFF"),
    "profile": written(IMAGE, iccprofile=PROFILE, resolution=(300, 150.5), resolutionunit="centimeter", byteorder=">"),
    "text": tiff(IMAGE, description="Zürich, 5 µm".encode(), software="Scanner 2", datetime="2020:01:02 03:04:05"),
    "OME stack": written(noise((2, 3, 20, 30)), ome=True, photometric="minisblack", metadata={"axes": "ZCYX"}),
    "OME channels out of order": reordered_channels(),
    "ImageJ stack": written(
        noise((2, 20, 30)), imagej=True, byteorder=">", metadata={"axes": "ZYX", "spacing": 2.5, "Labels": ["a", "b"]}
    ),
    "ImageJ stack behind one directory": written(noise((5, 20, 30)), imagej=True, truncate=True),
    "RGB pages": pages((IMAGE, {"photometric": "rgb"}), (~IMAGE, {"photometric": "rgb"})),
}


def as_tifffile_sees(source):
    with tifffile.TiffFile(source) as file:
        first = file.pages[0]
        tags = {code: first.tags.valueof(code) for code in (262, 270, 274, 306, 320, 338, 34675, 42113)}
        return (
            file.asarray(),
            file.series[0].axes,
            tags | {258: first.bitspersample},
            first.resolution,
            file.imagej_metadata,
            file.geotiff_metadata,
        )


@pytest.mark.parametrize("kind", SOURCES)
def test_a_tiff_comes_back_with_its_own_samples_and_tags(kind, tmp_path):
    picture = read_picture(SOURCES[kind], page="all", metadata=True)
    assert (picture.dropped, write_picture(tmp_path / "copy.tif", picture)) == ((), [])
    np.testing.assert_equal(as_tifffile_sees(tmp_path / "copy.tif"), as_tifffile_sees(io.BytesIO(SOURCES[kind])))
    again = read_picture(tmp_path / "copy.tif", page="all")
    assert_array_equal(again.pixels, picture.pixels, strict=True)
    assert again.meaning == picture.meaning


@pytest.mark.parametrize("folder", ["public", "generated"])
def test_corpus(shared_data, folder, tmp_path):
    root, copy = shared_data(f"tiff/{folder}"), tmp_path / "copy.tif"
    for entry in json.loads((root / "manifest.json").read_text()):
        if entry["dtype"] in ("uint8", "uint16", "int16"):
            picture = read_picture(path := root / entry["file"], page="all", metadata=True)
            write_picture(copy, picture)
            assert_array_equal(read_picture(copy, page="all").pixels, picture.pixels, str(path), strict=True)
            if not any("palette" in loss for loss in picture.dropped):
                assert_array_equal(read(copy, "cpu", "stored", page=0), read(path, "cpu", "stored", page=0), str(path))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_gdal_finds_the_image_and_a_region_of_it_in_their_places(place, orientation, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    extra = [*PLACES[place], UTM, (42113, "s", 0, "-9999"), (274, "H", 1, orientation)]
    (source := tmp_path / "source.tif").write_bytes(tiff(IMAGE[..., 0].view(np.int16), extratags=extra, byteorder=">"))
    picture = read_picture(source, metadata=True)
    assert (picture.nodata, picture.suffix) == (-9999, ".tif")
    for top, left in [(0, 0), (3, 7)]:
        part = replace(picture, pixels=picture.pixels[top : top + 9, left : left + 11])
        assert write_picture(tmp_path / "part.tif", part, origin=(top, left)) == []
        with rasterio.open(source) as whole, rasterio.open(tmp_path / "part.tif") as copy:
            assert (copy.crs.to_epsg(), copy.nodata) == (32633, -9999)
            assert [next(whole.sample([copy.xy(row, 2)]))[0] for row in range(9)] == copy.read(1)[:9, 2].tolist()


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [({}, "7", 7), ({}, "7.0", 7), ({}, "-9999", None), ({}, "nan", None), ({"photometric": "miniswhite"}, "7", 65528)],
)
def test_nodata_is_a_sample_as_shown(options, text, expected):
    assert read_picture(tiff(IMAGE[..., 0], extratags=[(42113, "s", 0, text)], **options)).nodata == expected


def test_a_description_of_the_whole_is_not_put_on_a_part(tmp_path):
    picture = read_picture(SOURCES["OME stack"], page="all", metadata=True)
    for part in (picture.pixels[1], picture.pixels[:, :5]):
        [dropped] = write_picture(tmp_path / "part.tif", replace(picture, pixels=part))
        assert "OME description" in dropped
        assert_array_equal(tifffile.imread(tmp_path / "part.tif"), part[..., 0])


def test_what_is_not_read_is_named():
    colours = np.zeros((3, 256), np.uint16)
    levels = pages((IMAGE, {"extratags": [(65000, "I", 1, 5)]}), (IMAGE[::2, ::2], {"subfiletype": 1}))
    assert read_picture(levels, metadata=True).dropped == ("the tag 65000", "pyramid levels, thumbnails and labels")
    [dropped, _] = read_picture(tiff(RGB[..., 0], photometric="palette", colormap=colours), metadata=True).dropped
    assert "palette's indices" in dropped
    described = pages((IMAGE, {"description": "one"}), (IMAGE, {"description": "two"}))
    assert read_picture(described, page="all", metadata=True).dropped == ("the description of pages after the first",)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_a_photographs_profile_and_resolution_are_kept(kind, suffix, tmp_path):
    picture = read_picture(saved(PHOTO, kind, icc_profile=PROFILE, dpi=(300, 150)), metadata=True)
    assert (picture.suffix, write_picture(tmp_path / f"copy{suffix}", picture)) == (".png", [])
    with Image.open(tmp_path / f"copy{suffix}") as copy:
        assert copy.info["icc_profile"] == PROFILE
        assert_allclose(np.array(copy.info["dpi"], float), (300, 150), atol=0.02)


@pytest.mark.parametrize(
    ("kind", "named"), [("CMYK", "CMYK"), ("Lab", "Lab"), ("premultiplied", ""), ("text", "the description")]
)
def test_a_png_looks_the_same_and_what_it_lacks_is_named(kind, named, tmp_path):
    picture = read_picture(SOURCES[kind], metadata=True)
    dropped = write_picture(tmp_path / "copy.png", picture)
    assert dropped[0].startswith(named) if named else not dropped
    copy = read_picture(tmp_path / "copy.png")
    assert_array_equal(to_rgb8(copy.pixels, copy.meaning), to_rgb8(picture.pixels, picture.meaning))


def test_stacks(tmp_path):
    stack = SOURCES["RGB pages"]
    assert describe_image(stack, page="all").pages == 2
    assert_array_equal(read_picture(stack, page=1).pixels, ~IMAGE)
    with pytest.raises(SeveralPagesError, match="scan has 2 pages") as refusal:
        read_picture(stack, "scan")
    assert str(pickle.loads(pickle.dumps(refusal.value.advising("Split it.")))) == "scan has 2 pages. Split it."
    with pytest.raises(InputError, match=r"cannot hold 2 pages\. Use \.tif"):
        write_picture(tmp_path / "stack.png", read_picture(stack, page="all"))
    with pytest.raises(SeveralPagesError, match="Page 1 differs"):
        read_picture(pages((IMAGE, {}), (IMAGE[:9], {})), page="all")
    with pytest.raises(InputError, match="has no page 1"):
        read_picture(saved(PHOTO, "PNG"), page=1)
