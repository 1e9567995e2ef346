"""Pyramids, and long stacks."""

import io

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from tests.tiff.files import noise, pages, read, tiff
from unspool import InputError
from unspool.tiff import describe_tiff
from unspool.tiff.directories import RawTiff

LEVELS = [noise((height, width, 3), np.uint8, seed=height) for height, width in [(130, 200), (65, 100), (33, 50)]]
TILED = {"tile": (32, 32), "photometric": "rgb", "compression": "lzw"}
REDUCED = TILED | {"subfiletype": 1}


def mask(level, kind):
    return LEVELS[level][..., 0] > 9, {"subfiletype": kind, "photometric": "mask", "tile": (32, 32)}


def ome(channels):
    with tifffile.TiffWriter(file := io.BytesIO(), ome=True) as writer:
        for number, level in enumerate(LEVELS):
            options = REDUCED if number else TILED | {"subifds": 2, "metadata": {"axes": "CYX" if channels else "YXS"}}
            if channels:
                level, options = level.transpose(2, 0, 1), options | {"photometric": "minisblack"}
            writer.write(level, **options)
        writer.write(LEVELS[1][::4, ::4], metadata={"Name": "thumbnail"})
    return file.getvalue()


PYRAMIDS = {
    "COG": pages((LEVELS[0], TILED), mask(0, 4), (LEVELS[1], REDUCED), (LEVELS[2], REDUCED), mask(1, 5), mask(2, 5)),
    "unmarked": pages(*((level, TILED) for level in LEVELS)),
    "overviews in any order": pages((LEVELS[0], {}), (LEVELS[2], REDUCED), (LEVELS[1], REDUCED)),
    "OME": ome(channels=False),
    "OME channels": ome(channels=True),
    "Aperio": pages(
        (LEVELS[0], TILED | {"description": "Aperio Image Library v12\n200x130"}),
        (LEVELS[0][::3, ::3], {"description": "Aperio Image Library v12\n200x130 -> 67x44"}),
        *((level, TILED) for level in LEVELS[1:]),
        (LEVELS[0][::8, ::8], {"subfiletype": 1, "description": "Aperio Image Library v12\nlabel"}),
        (LEVELS[0][:30, :90], {"subfiletype": 9, "description": "Aperio Image Library v12\nmacro"}),
    ),
}


@pytest.mark.parametrize("kind", PYRAMIDS)
def test_each_level(device, kind):
    data = PYRAMIDS[kind]
    assert describe_tiff(data).levels == describe_tiff(data, level=2).levels == [level.shape[:2] for level in LEVELS]
    assert describe_tiff(data).pages == [(130, 200)] * (3 if kind == "OME channels" else 1)
    for number, level in enumerate(LEVELS):
        assert describe_tiff(data, level=number).shape == level.shape
        assert_array_equal(read(data, device, "stored", level=number), level)
    assert_array_equal(read(data, device, "stored", level=1, region=(30, 60, 35, 40)), LEVELS[1][30:, 60:])
    with pytest.raises(InputError, match=r"input 0 has no level 3\. Its levels are numbered 0 to 2"):
        read(data, device, level=3)


def test_overviews_that_gdal_adds(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    (path := tmp_path / "map.tif").write_bytes(
        tiff(LEVELS[0], extratags=[(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, 5, 5, 0))])
    )
    with rasterio.open(path, "r+") as raster:
        raster.build_overviews([2, 4])
    for level in (1, 2):
        with rasterio.open(path, overview_level=level - 1) as overview:
            assert_array_equal(read(path, "cpu", "stored", level=level), overview.read().transpose(1, 2, 0))


def test_each_page_has_its_own_levels():
    first, second = ((LEVELS[0], {}), (LEVELS[1], REDUCED)), ((~LEVELS[0], {}), (~LEVELS[1], REDUCED))
    assert_array_equal(read(pages(*first, *second), "cpu", "stored", page=1, level=1), ~LEVELS[1])
    with pytest.raises(InputError, match="It has only level 0"):
        read(pages(first[0], second[0], first[1]), "cpu", page=1, level=1)
    with pytest.raises(InputError, match="level is -1"):
        read(pages(*first), "cpu", level=-1)


@pytest.mark.parametrize("by_path", [True, False])
def test_a_stack_read_page_by_page_is_walked_once(by_path, tmp_path, monkeypatch):
    path, visits, directory = tmp_path / "stack.tif", [], RawTiff.directory
    monkeypatch.setattr(RawTiff, "directory", lambda raw, offset: visits.append(offset) or directory(raw, offset))
    for count in (300, 301):  # The second is another file at the same path.
        stack = noise((count, 4, 5), seed=count)
        tifffile.imwrite(path, stack, photometric="minisblack", compression="lzw")
        source = path if by_path else path.read_bytes()
        visits.clear()
        assert_array_equal([read(source, "cpu", "stored", page=page)[..., 0] for page in range(count)], stack)
        assert len(visits) < 40 * count
        assert len(describe_tiff(source).pages) == count


def test_other_files_that_a_header_names_are_not_opened(tmp_path, monkeypatch):
    parts = "".join(
        f'<TiffData FirstC="{c}" IFD="0"><UUID FileName="{name}">urn:uuid:{c}</UUID></TiffData>'
        for c, name in enumerate(["own.tif", tmp_path / "other.tif"])
    )
    pixels = '<Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="50" SizeY="33" SizeC="2" SizeZ="1" SizeT="1">'
    xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:0"><Image>{pixels}{parts}</Pixels></Image></OME>'
    gray, opened, start = LEVELS[2][..., 0], [], tifffile.TiffFile.__init__
    (tmp_path / "own.tif").write_bytes(pages((gray, {"description": xml}), (gray, {})))
    (tmp_path / "other.tif").write_bytes(tiff(gray))
    monkeypatch.setattr(tifffile.TiffFile, "__init__", lambda *a, **k: opened.append(a[1]) or start(*a, **k))
    with pytest.raises(InputError, match="has 2 pages"):
        read(tmp_path / "own.tif", "cpu")
    assert len(opened) == 1
