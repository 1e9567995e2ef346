import io
import json

import numpy as np
import pytest
import tifffile
import torch
from nvidia.dali import types
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

import unspool
from tests.loading import datasets
from tests.loading import test_operator as operator_tests
from tests.loading.test_pack import pack, samples
from unspool import InputError
from unspool.dali import neural_codec
from unspool.images import read_picture
from unspool.torch import Loader, PackedDataset, load_image

SHAPES = {"image": "png", "mask": "mask.png", "boxes": "boxes.json"}
SIZES = [(40, 48), (61, 35)]
BOXES = [[[4, 6, 30, 20], [0, 0, 2.5, 3]], []]


def ids(size):
    return np.random.default_rng(0).integers(0, 21, size).astype(np.uint8)


def palette_png(mask):
    image = Image.fromarray(mask)
    image.putpalette(np.random.default_rng(1).bytes(768))
    return datasets.as_file(image)


def write(path, *members):
    return datasets.write_tar(path / "a.tar", ({"__key__": f"k{n}", **sample} for n, sample in enumerate(members)))


def first_batch(data, device="cpu", **options):
    return next(iter(Loader(data, 64, device=device, num_workers=0, **options)))


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    members = [
        {
            "png": datasets.picture(n, *size),
            "mask.png": palette_png(ids(size)),
            "boxes.json": BOXES[n],
            "txt": f"é {n}\n",
            "cls": json.dumps([0, n, 1]).encode(),
            "json": {"score": n / 2, "tags": ["a"] * n},
        }
        for n, size in enumerate(SIZES)
    ]
    return write(tmp_path_factory.mktemp("fields"), *members)


def test_each_kind_of_field(shard, device):
    fields = SHAPES | {"caption": "txt", "key": "__key__", "score": "score", "tags": "tags"}
    batch = first_batch(shard, device, fields=fields)
    assert list(batch) == list(fields)
    assert (batch["caption"], batch["key"], batch["tags"]) == (["é 0", "é 1"], ["k0", "k1"], [[], ["a"]])
    assert [boxes.tolist() for boxes in batch["boxes"]] == BOXES and batch["score"].tolist() == [0, 0.5]
    assert [mask.tolist() for mask in batch["mask"]] == [ids(size).tolist() for size in SIZES]
    assert (batch["mask"][0].dtype, batch["boxes"][1].shape) == (torch.int64, (0, 4))
    assert batch["mask"][0].device == batch["boxes"][0].device == batch["image"][0].device
    assert first_batch(shard, device)[1].tolist() == [[0, 0, 1], [0, 1, 1]]


@pytest.mark.filterwarnings("ignore:The transform RandomRotation")
@pytest.mark.parametrize(
    "parts",
    [
        [v2.Resize(27), v2.RandomHorizontalFlip(1), v2.CenterCrop((20, 31))],
        [v2.RandomResizedCrop((50, 30), (3, 3)), v2.RandomVerticalFlip(1)],
        [v2.CenterCrop(30), v2.RandomCrop((34, 32), (1, 2), fill={tv_tensors.Mask: 255, "others": 7})],
        [v2.Resize((21, 33), InterpolationMode.NEAREST), v2.Pad(3)],
        [v2.CenterCrop(30), v2.RandomRotation((90, 90)), v2.RandomHorizontalFlip(1)],
    ],
)
def test_masks_and_boxes_follow_as_torchvisions_do(parts, shard, device):
    transform = v2.Compose([*parts, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    batch = first_batch(shard, device, transform=transform, fields=SHAPES)
    for row, size in enumerate(SIZES):
        boxes = tv_tensors.BoundingBoxes(torch.tensor(BOXES[row]).view(-1, 4), format="XYXY", canvas_size=size)
        image, mask, boxes = transform(Image.fromarray(datasets.picture(row, *size)), tv_tensors.Mask(ids(size)), boxes)
        assert torch.equal(batch["mask"][row].cpu(), mask.long())
        torch.testing.assert_close(batch["boxes"][row].cpu(), boxes.data)
        assert (batch["image"][row].cpu() - image).abs().mean() * 255 < 1
        assert torch.equal(PackedDataset(shard, transform, fields=SHAPES)[row]["mask"], mask)


@pytest.mark.filterwarnings("ignore:The transform SanitizeBoundingBoxes")
def test_a_callable_may_drop_boxes_and_their_labels(tmp_path):
    path = write(tmp_path, {"png": datasets.picture(0), "json": {"boxes": BOXES[0], "labels": [5, 6]}})
    types_wanted = {tv_tensors.Image: torch.float32, "others": None}
    transform = [v2.CenterCrop(20), v2.SanitizeBoundingBoxes(), v2.ToImage(), v2.ToDtype(types_wanted, scale=True)]
    fields = {"image": "png", "boxes": "boxes", "labels": "labels"}
    (batch,) = Loader(path, transform=transform, fields=fields, device="cpu", num_workers=1)
    assert (batch["boxes"][0].tolist(), batch["labels"][0].tolist()) == ([[0, 0, 16, 10]], [5])
    assert (batch["image"].shape, batch["image"].dtype) == ((1, 3, 20, 20), torch.float32)


def test_random_geometry_is_shared_within_each_view(device, tmp_path):
    mask = np.zeros((40, 48), np.uint8)
    mask[10:26, 6:30] = 1
    path = write(tmp_path, {"png": mask * 255, "mask.png": palette_png(mask), "boxes.json": [[6, 10, 30, 26]]})
    view = [v2.RandomResizedCrop(64, (0.5, 1)), v2.RandomHorizontalFlip(), v2.RandomApply([v2.RandomCrop(64, 9)])]
    batch = first_batch(path, device, views=[view, view], fields=SHAPES, sampler=[0] * 12)
    assert len(torch.cat(batch["mask"]).unique(dim=0)) == 24
    for images, masks, boxes in zip(*batch.values(), strict=True):
        assert ((images[:, 0] > 127) != masks).float().mean((1, 2)).max() < 0.05
        for mask, (box,) in zip(masks.cpu(), boxes, strict=True):
            rows, columns = np.nonzero(mask.numpy())
            assert box.tolist() == pytest.approx(
                [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.5
            )


@pytest.mark.parametrize(
    "mask", [ids((4, 5)) > 9, ids((4, 5)).astype(np.uint16) * 999, ids((4, 5)).astype(np.int32) * 99999]
)
def test_masks_keep_their_ids(mask, tmp_path):
    path = write(tmp_path, {"jpg": datasets.picture(0, 4, 5), "tif": datasets.as_file(mask, "TIFF")})
    assert first_batch(path, fields={"image": "image", "target": "tif"})["target"].tolist() == [mask.tolist()]


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ({"mask.png": ids((9, 9))}, {}, r"mask of .*k0 has the size \(9, 9\)"),
        ({"mask.png": palette_png(ids((40, 48)))[:-40]}, {}, "mask of .*k0"),
        ({"boxes.json": [[30, 20, 5, 5]]}, {}, "not a width and height"),
        ({"boxes.json": [[1, 2, 3]]}, {}, "Store a list of"),
        ({}, {"transform": v2.RandAugment()}, "masks and boxes do not follow"),
        ({}, {"transform": v1.RandomRotation(9)}, "Use the one in torchvision.transforms.v2"),
        ({}, {"fields": {"image": "png", "caption": "txt"}}, "no 'txt' field"),
        ({}, {"fields": {"mask": "mask.png"}}, "has no image"),
    ],
)
def test_fields_that_cannot_be_right_are_refused(members, options, message, tmp_path):
    path = write(tmp_path, {"png": datasets.picture(0), "mask.png": ids((40, 48)), "boxes.json": []} | members)
    with pytest.raises(InputError, match=message):
        first_batch(path, **{"fields": SHAPES} | options)


def test_a_mask_may_be_coded_exactly_but_not_lossily(cpu_codec, tmp_path):
    mask, fields = ids((40, 48)), {"image": "png", "mask": "mask.nic"}
    files = [cpu_codec.encode(mask, max_error=0), cpu_codec.encode(mask)]
    path = write(tmp_path, *({"png": datasets.picture(0), "mask.nic": file} for file in files))
    loader = Loader(path, 2, fields=fields, on_error="skip", device="cpu", num_workers=0)
    assert next(iter(loader))["mask"].tolist() == [mask.tolist()] and "coded lossily" in loader.skipped[0]


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **{"photometric": "minisblack", "planarconfig": "contig"} | options)
    return file.getvalue()


@pytest.mark.parametrize(("dtype", "bands"), [(np.uint16, 5), (np.int16, 1)])
def test_keep_bands_keeps_every_bit(dtype, bands, codec, device, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 2**16, (20, 24, bands)).astype(dtype)
    path = datasets.write_images(
        tmp_path / "a.tar", [tiff(pixels.squeeze()), codec.encode(pixels.squeeze(), max_error=0)]
    )
    whole = torch.from_numpy(pixels).permute(2, 0, 1)
    images, _ = first_batch(path, device, keep_bands=True, transform=[v2.CenterCrop(16), v2.RandomHorizontalFlip(1)])
    np.testing.assert_array_equal(images.cpu(), np.stack([whole.numpy()[:, 2:18, 4:20][..., ::-1]] * 2), strict=True)
    assert torch.equal(PackedDataset(path, keep_bands=True)[1][0], whole)
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.1] * bands, [0.5] * bands)]
    for transform in (v2.Compose(floats), v2.Compose([v2.RandomResizedCrop((20, 24), (3, 3)), *floats])):
        images, _ = first_batch(path, device, keep_bands=True, transform=transform)
        torch.testing.assert_close(images.cpu(), torch.stack([v2.Compose(floats)(whole)] * 2), atol=1e-5, rtol=0)


def test_keep_bands_needs_images_that_are_alike(tmp_path):
    files = [datasets.as_file(image) for image in (datasets.picture(0), datasets.picture(0)[..., 0])]
    with pytest.raises(InputError, match=r"key1 has 1 band.*first image has 3"):
        first_batch(datasets.write_images(tmp_path / "a.tar", files), keep_bands=True)


FLAT = np.ones((16, 16, 1), np.uint8)
MEANINGS = {  # the file, the colour that it shows, and what that loses
    "infrared": (tiff(FLAT * np.uint8([60, 70, 80, 9]), photometric="rgb", extrasamples=[0]), (60, 70, 80), "dropped"),
    "two channels": (tiff(FLAT * np.uint16([60 * 257, 900])), (60, 60, 60), "16-bit samples become 8-bit"),
    "alpha": (datasets.as_file(FLAT * np.uint8([0, 0, 255, 51])), (204, 204, 255), "laid over white"),
    "CMYK": (tiff(FLAT * np.uint8([255, 0, 0, 51]), photometric="separated"), (0, 204, 204), "CMYK becomes RGB"),
}


@pytest.mark.filterwarnings("ignore:In .* and any image like it")
@pytest.mark.parametrize("case", MEANINGS)
def test_every_reader_agrees_on_what_bands_mean(case, codec, device, tmp_path, capsys):
    file, colour, loss = MEANINGS[case]
    source = datasets.write_files(tmp_path / "source", {"0.tif": file, "1.tif": file})
    pack(source, tmp_path / "exact", "--max-error=0", device=device)
    assert loss not in capsys.readouterr().err
    pack(source, tmp_path / "rgb", device=device)
    said = capsys.readouterr().err
    assert said.count(loss) == said.count("Pass --keep-bands") == 1
    nic = samples(tmp_path / "exact")["0"]["nic"]
    assert unspool.codec.read_header(nic).meaning == read_picture(file).meaning
    (tmp_path / "0.nic").write_bytes(nic)
    seen = [load_image(source / "0.tif"), load_image(tmp_path / "0.nic"), PackedDataset(tmp_path / "exact")[0][0]]
    for data in (source, tmp_path / "exact"):
        with pytest.warns(UserWarning, match=f"{loss}.*keep_bands=True") as warned:
            seen += [images[0].permute(1, 2, 0).cpu() for images, _ in Loader(data, device=device, num_workers=0)]
        assert sum(loss in str(warning.message) for warning in warned) == 1
    with pytest.warns(UserWarning, match=f"{loss}.*ANY_DATA"):
        rgb = operator_tests.build(
            lambda: neural_codec(operator_tests.feed([nic]), output_type=types.RGB), device
        ).run()
    assert {tuple(np.asarray(image)[8, 8].tolist()) for image in [*seen, *operator_tests.arrays(rgb[0])]} == {colour}
    assert np.abs(np.array(PackedDataset(tmp_path / "rgb")[0][0])[8, 8].astype(int) - colour).max() <= 12


def test_a_stack_gets_advice_that_can_be_followed(cpu_codec, tmp_path):
    stack = np.zeros((2, 8, 8, 1), np.uint8)
    for file in (tiff(stack[..., 0], planarconfig=None, metadata=None), cpu_codec.encode(stack, max_error=0)):
        with pytest.raises(InputError, match="save each page as a file") as error:
            first_batch(datasets.write_images(tmp_path / "a.tar", [file]))
        assert "page=" not in str(error.value)
