"""What `pack` takes besides folders and tars, and its options."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

import unspool
from tests.loading import datasets
from tests.loading.test_fields import ids, palette_png, tiff
from tests.loading.test_pack import pack, samples
from unspool import InputError
from unspool.codec import load_checkpoint, read_header
from unspool.loading.pack.options import DEFAULT_QUALITY
from unspool.torch import Loader, PackedDataset

pytestmark = pytest.mark.filterwarnings("ignore:The pack is larger")
EXACT = {"max_error": 0, "device": "cpu"}
PICTURES = [datasets.picture(n, 12, 16) for n in range(3)]
FILES = {name: datasets.as_file(picture) for name, picture in zip(("a.png", "b.png", "é.png"), PICTURES, strict=True)}


def rows(folder, **fields):
    """Each sample's fields as plain values, by key."""
    items = PackedDataset(folder, fields={"image": "image", "key": "__key__"} | fields)
    return {item["key"]: [np.asarray(item[name]).tolist() for name in fields] for item in items}


def pack_folder(tmp_path, files, *options):
    pack(datasets.write_files(tmp_path / "source", files), tmp_path / "out", "--max-error=0", *options)
    return tmp_path / "out"


@pytest.mark.parametrize(
    "as_given",
    [
        Image.fromarray,
        np.array,
        datasets.as_file,
        lambda picture: torch.tensor(picture).permute(2, 0, 1),
        lambda picture: {"bytes": datasets.as_file(picture), "path": None},
    ],
)
def test_an_iterable_keeps_its_images_labels_and_order(as_given, tmp_path):
    given = ((as_given(picture), torch.tensor(2 - n)) for n, picture in enumerate(PICTURES))
    report = unspool.pack(given, tmp_path, samples_per_shard=2, **EXACT)
    assert report.samples == 3 and "3 images into 2 shard(s)" in str(report)
    images, labels = zip(*PackedDataset(tmp_path), strict=True)
    np.testing.assert_array_equal(images, PICTURES)
    assert labels == (2, 1, 0)


def test_a_pytorch_dataset_gives_its_classes(tmp_path):
    folder = ImageFolder(datasets.write_folders(tmp_path / "source", [3]), transforms.ToTensor())
    unspool.pack(torch.utils.data.Subset(folder, [2, 0]), tmp_path / "out", quality=6, device="cpu")
    packed = PackedDataset(tmp_path / "out")
    assert (packed.classes, packed.targets) == (folder.classes, [2, 0])
    assert datasets.psnr(packed[0][0], datasets.picture(2)) > 28


def test_dictionaries_and_other_targets(tmp_path):
    mask = ids((12, 16))
    fields = {"label": "dog", "mask": mask.astype(int), "boxes": [[1, 2, 3, 4]], "caption": "é", "tags": np.arange(2)}
    unspool.pack([{"image": PICTURES[0], **fields}, (PICTURES[1], fields | {"label": "cat"})], tmp_path / "a", **EXACT)
    wanted = {"label": "cls", "mask": "mask.png", "boxes": "boxes", "caption": "caption", "tags": "tags"}
    assert list(rows(tmp_path / "a", **wanted).values()) == [
        [n, mask.tolist(), [[1, 2, 3, 4]], "é", [0, 1]] for n in (1, 0)
    ]
    unspool.pack([(PICTURES[0], Image.open(io.BytesIO(palette_png(mask))))], tmp_path / "b", **EXACT)
    assert rows(tmp_path / "b", mask="mask.png") == {"000000000": [mask.tolist()]}
    unspool.pack([(PICTURES[0], [0, 1, 0.5])], tmp_path / "c", **EXACT)
    assert PackedDataset(tmp_path / "c").targets[0].tolist() == [0, 1, 0.5]


def test_an_interrupted_call_does_not_load_and_can_be_made_again(tmp_path):
    def failing():
        yield from [(PICTURES[0], 9)] * 3
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unspool.pack(failing(), tmp_path, samples_per_shard=1, **EXACT)
    with pytest.raises(InputError, match="incomplete"):
        PackedDataset(tmp_path)
    with pytest.warns(UserWarning, match="Left out 1 .* Sample 0 is not an image"):
        unspool.pack([(b"bad", 0), (PICTURES[0], 1)], tmp_path, **EXACT)
    assert PackedDataset(tmp_path).targets == [1] and len(list(tmp_path.glob("*.tar"))) == 1
    with pytest.raises(InputError, match="holds a packed dataset already"):
        unspool.pack(PICTURES, tmp_path, **EXACT)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "There were none"),
        ([(PICTURES[0], "cat")], {}, "Pass classes"),
        ([(PICTURES[0], 1, 2)], {}, "has 3 parts"),
        ([PICTURES[0].transpose(2, 0, 1)], {}, "H,W,C array"),
        ([torch.tensor(PICTURES[0]).permute(2, 0, 1) - 0.5], {}, "without its Normalize"),
        ([(PICTURES[0], ids((3, 3)))], {}, "mask of Sample 0 has the size"),
        ([PICTURES[0]], {"max_error": 0, "quality": 3}, "does not go with"),
        ([PICTURES[0]], {"tune": "eyes"}, "tune is 'eyes'"),
    ],
)
def test_what_cannot_be_packed_is_named(given, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        unspool.pack(iter(given), tmp_path, device="cpu", **options)


TABLE = 'file_name,label,text,score\na.png,dog,"one, two",1.5\nb.png,cat,,2\né.png,dog,é,-1\n'
RECORDS = [("a.png", "dog", "one, two", 1.5), ("b.png", "cat", "", 2), ("é.png", "dog", "é", -1)]
LINES = [json.dumps(dict(zip(("file_name", "label", "text", "score"), record, strict=True))) for record in RECORDS]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", TABLE),
        ("metadata.csv", "\ufeff" + TABLE.replace("\n", "\r\n")),
        ("metadata.csv", "sep=;\n" + TABLE.replace(",", ";").replace('"one; two"', "one, two") + ";;;\n\n"),
        (
            "Metadata.CSV",
            "My pets\n\n" + TABLE.replace("file_name,label", "File Name, Label").replace("a.png", "./A.PNG"),
        ),
        ("metadata.jsonl", "\ufeff" + "\r\n\r\n".join(LINES).replace("label", "Label")),
    ],
)
def test_a_table_as_people_save_it(name, text, tmp_path, capsys):
    out = pack_folder(tmp_path, FILES | {name: text.encode()})
    expected = {"a": [1, "one, two", 1.5], "b": [0, "", 2], "é": [1, "é", -1]}
    assert rows(out, label="label", text="text", score="score") == expected
    said = capsys.readouterr()
    assert "Classes (2): cat, dog." in said.out and "Left out" not in said.err


def test_what_a_table_and_its_folder_do_not_share_is_listed(tmp_path, capsys):
    out = pack_folder(tmp_path, FILES | {"metadata.csv": b"file_name,label\na.png,7\nb.png,\ngone.png,1\n"})
    assert rows(out, label="label") == {"a": [7]}
    said = capsys.readouterr().err
    assert all(part in said for part in ("b.png has no label", "line 4 names 'gone.png'", "é.png is not in"))


def test_numbers_with_a_decimal_comma_stay_text_with_a_warning(tmp_path, capsys):
    out = pack_folder(tmp_path, FILES | {"metadata.csv": b"file_name;age;id\na.png;2;007\nb.png;1,5;8\n"})
    assert rows(out, age="age", id="id") == {"a": ["2", "007"], "b": ["1,5", "8"]}
    assert "line 3 has '1,5' under age" in capsys.readouterr().err


def test_lists_of_names_become_multi_label_vectors(tmp_path):
    table = b"file_name,labels\na.png,\"['sea', 'sky']\"\nb.png,[]\n"
    assert rows(pack_folder(tmp_path, FILES | {"metadata.csv": table}), label="label") == {"a": [[1, 1]], "b": [[0, 0]]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.encode("cp1252"), "not UTF-8"),
        (b"name,label\na.png,1\n", "column named file_name"),
        (b"file_name,label\na.png,1,2\n", "line 2: it has 3 cells"),
        (b'file_name,label\na.png,"1\nb.png,2\n', "Check its quotes"),
        (b"file_name,label\na.png,1\na.png,2\n", "line 2 and .*line 3 both describe"),
        (b"file_name,label\na.png,cat\nb.png,Cat\n", "Spell a class one way"),
        (b"file_name;label\na.png;0,5\n", "line 2 has the label '0,5'"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused(table, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pack_folder(tmp_path, FILES | {"metadata.csv": table})


def test_sidecar_files(tmp_path, capsys):
    mask = ids((12, 16))
    beside = {"a.txt": b"one\n", "a.cls": b"4", "a.png.json": b'{"n": 1}', "a.mask.png": palette_png(mask)}
    out = pack_folder(tmp_path, {"a.png": FILES["a.png"]} | beside)
    assert rows(out, text="txt", label="label", n="n", mask="mask.png") == {"a": ["one", 4, 1, mask.tolist()]}
    assert "Left out" not in capsys.readouterr().err


def test_a_folder_of_masks_and_a_mask_that_is_added_later(tmp_path, capsys):
    mask = ids((12, 16))
    given = {"a.png": palette_png(mask), "B.tif": datasets.as_file(mask.astype(np.uint16) * 99, "TIFF")}
    option = f"--masks={datasets.write_files(tmp_path / 'masks', given)}"
    out = pack_folder(tmp_path, FILES, option)
    assert rows(out, mask="mask.png") == {"a": [mask.tolist()], "b": [(mask.astype(int) * 99).tolist()]}
    assert "é.png has no mask" in capsys.readouterr().err
    datasets.write_files(tmp_path / "masks", {"é_mask.png": given["a.png"]})
    pack(tmp_path / "source", out, "--max-error=0", option)
    assert len(PackedDataset(out)) == 3


def test_coco_and_max_side(tmp_path, capsys):
    coco = {
        "images": [{"id": 7, "file_name": "a.png"}, {"id": 8, "file_name": "b.png"}],
        "categories": [{"id": 18, "name": "dog"}, {"id": 1, "name": "person"}],
        "annotations": [{"image_id": 7, "category_id": 18, "bbox": [2, 4, 10, 6], "segmentation": [[1, 2, 3]]}],
    }
    mask = ids((6, 8))
    masks = datasets.write_files(tmp_path / "masks", dict.fromkeys(FILES, palette_png(mask.repeat(2, 0).repeat(2, 1))))
    (tmp_path / "coco.json").write_text(json.dumps(coco), "utf-8-sig")
    out = pack_folder(tmp_path, FILES, f"--coco={tmp_path / 'coco.json'}", f"--masks={masks}", "--max-side=8")
    found = rows(out, boxes="boxes.json", labels="labels.json", ids="category_ids", mask="mask.png")
    assert found == {"a": [[[1, 2, 6, 5]], [1], [18], mask.tolist()], "b": [[], [], [], mask.tolist()]}
    image = unspool.Codec(device="cpu").decode(samples(out)["a"]["nic"])
    np.testing.assert_array_equal(image, Image.fromarray(PICTURES[0]).resize((8, 6), Image.Resampling.LANCZOS))
    said = capsys.readouterr()
    assert "person, dog" in said.out and "segmentation in" in said.err and "é.png is not in" in said.err


def test_annotations_beside_the_images_are_read_or_named(tmp_path, capsys):
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [{"image_id": 1, "caption": "é"}]}
    for name in ("_annotations.coco.json", "notes.json"):
        pack_folder(tmp_path / name, FILES | {name: json.dumps(coco).encode()})
    assert "notes.json is not read" in capsys.readouterr().err
    pack(tmp_path / name / "source" / name, tmp_path / "out", "--max-error=0")
    for folder in (tmp_path / "out", tmp_path / "_annotations.coco.json" / "out"):
        assert rows(folder, captions="captions") == {"a": [["é"]]}


@pytest.mark.parametrize(("column", "labels", "names"), [("labels", [1, 0, 1], ["no", "yes"]), ("label", "yny", None)])
def test_parquet(column, labels, names, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = arrow.table(
        {"img": [{"bytes": file, "path": None} for file in FILES.values()], column: list(labels), "text": list("abc")}
    )
    features = {"img": {"_type": "Image"}, column: {"names": names, "_type": "ClassLabel"} if names else {}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    (folder := tmp_path / "repository" / "data").mkdir(parents=True)
    for number, part in enumerate((table[:1], table[1:])):
        parquet.write_table(part, folder / f"train-{number}.parquet")
    pack(folder.parent, tmp_path / "out", "--max-error=0")
    assert list(rows(tmp_path / "out", label="label", text="text").values()) == [[1, "a"], [0, "b"], [1, "c"]]
    packed = PackedDataset(tmp_path / "out")
    np.testing.assert_array_equal([image for image, _ in packed], PICTURES)
    assert packed.classes == (names or ["n", "y"])
    (folder / "train-0.parquet").write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match=r"train-0\.parquet cannot be read as parquet"):
        pack(folder / "*.parquet", tmp_path / "again")


@pytest.mark.parametrize("options", [[], ["--tune=psnr", "--effort=2"]])
def test_it_tunes_for_models_unless_told_otherwise(options, tmp_path):
    pack(datasets.write_files(tmp_path / "source", {"a.png": FILES["a.png"]}), tmp_path / "out", *options)
    header, for_models = read_header(samples(tmp_path / "out")["a"]["nic"]), "vision" in load_checkpoint().tunes
    assert (header.tune, header.quality) == (("vision", DEFAULT_QUALITY) if for_models and not options else ("psnr", 3))


def test_an_error_bound_holds_for_every_band_and_keeps_the_tags(device, tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(-3000, 3000, (12, 16, 4)).astype(np.int16)
    source = datasets.write_files(tmp_path / "source", {"a.tif": tiff(pixels, extratags=[(33550, "d", 3, (2, 2, 0))])})
    pack(source, tmp_path / "out", "--max-error=3", device=device)
    ((images, _),) = Loader(tmp_path / "out", keep_bands=True, device=device, num_workers=0)
    assert np.abs(images[0].permute(1, 2, 0).cpu().numpy() - pixels).max() == 3
    nic = samples(tmp_path / "out")["a"]["nic"]
    assert read_header(nic).max_error == 3 and 33550 in unspool.codec.read_tags(nic)
    assert "Largest error: 3." in capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--keep-bands"]])
def test_psnr_is_against_the_sources_own_range(options, tmp_path, capsys):
    dim = datasets.picture(1)[..., 0].astype(np.uint16) * 4
    pack(datasets.write_files(tmp_path / "source", {"a.png": datasets.as_file(dim)}), tmp_path / "out", *options)
    decoded = unspool.Codec(device="cpu").decode(samples(tmp_path / "out")["a"]["nic"]) * (1.0 if options else 257.0)
    error = np.mean((np.atleast_3d(decoded) - dim[..., None]) ** 2)
    assert f"mean {10 * np.log10(float(np.ptp(dim)) ** 2 / error):.2f} dB" in capsys.readouterr().out
