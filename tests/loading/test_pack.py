import argparse
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import webdataset
from nvidia.dali import fn, pipeline_def

import unspool
from tests.loading import datasets
from unspool import Codec, InputError
from unspool.cli import pack as cli
from unspool.codec import read_header
from unspool.common.devices import to_host
from unspool.loading.pack import destination
from unspool.loading.pack.converting import Converter
from unspool.torch import Loader


def pack(*arguments, device="cpu"):
    parser = argparse.ArgumentParser()
    cli.add_commands(parser.add_subparsers())
    args = parser.parse_args(["pack", *map(str, arguments), "--device", device])
    args.run(args)


def samples(folder):
    """As the real webdataset reads them."""
    urls = sorted(map(str, folder.glob("*.tar")))
    return {sample["__key__"]: sample for sample in webdataset.WebDataset(urls, shardshuffle=False)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def loaded_labels(folder):
    return sorted(label for _, batch in Loader(folder, 8, device="cpu", num_workers=0) for label in batch.tolist())


@pytest.fixture
def source(tmp_path):
    return datasets.write_folders(tmp_path / "source", [7])


@pytest.mark.parametrize("write", [datasets.write_folders, datasets.write_tars, datasets.write_squirrel])
def test_images_keep_their_labels_and_the_report_is_true(write, codec, device, tmp_path, capsys):
    options = ["--quality=4", "--tune=psnr", "--samples-per-shard=3"]
    pack(write(tmp_path / "source", [3, 2]), tmp_path / "out", *options, device=device)
    files = {int(sample["cls"]): sample["nic"] for sample in samples(tmp_path / "out").values()}
    assert sorted(files) == list(range(5))
    for number, file in files.items():
        alone = codec.encode(datasets.picture(number), 4)
        assert read_header(file).quality == 4
        assert datasets.psnr(*map(to_host, codec.decode_batch([file, alone]))) > 38
    report, progress = capsys.readouterr()
    assert "5 images into 2 shard(s)" in report and "shard 2 of 2" in progress
    before = sum(path.stat().st_size for path in (tmp_path / "source").rglob("*.*"))
    after = sum(path.stat().st_size for path in (tmp_path / "out").glob("*.tar"))
    assert f"{before:,} bytes to {after:,}, {abs(before - after):,} bytes" in report
    assert f"images are {sum(map(len, files.values())):,}" in report
    assert ("saved" in report, "too small to gain" in progress) == (after < before, after > before)
    assert ("class000, class001" in report) == (write is datasets.write_folders)
    psnr = [datasets.psnr(to_host(codec.decode(file)), datasets.picture(n)) for n, file in files.items()]
    assert list(map(float, re.findall(r"([\d.]+) dB", report))) == pytest.approx([np.mean(psnr), min(psnr)], abs=0.03)


def test_photographs_come_out_as_a_viewer_shows_them(tmp_path):
    photographs, codec = datasets.awkward_photographs(), Codec(device="cpu")
    files = {f"c{n:02d} é/{name}": file for n, (name, (file, _)) in enumerate(photographs.items())}
    pack(datasets.write_files(tmp_path / "source", files), tmp_path / "out", "--tune=psnr")
    found = {int(sample["cls"]): codec.decode(sample["nic"]) for sample in samples(tmp_path / "out").values()}
    for number, (name, (_, shown)) in enumerate(photographs.items()):
        best = datasets.psnr(codec.decode(codec.encode(shown.astype(np.uint8))), shown)
        assert datasets.psnr(found[number], shown) > best - 1, name
    assert Loader(tmp_path / "out", device="cpu", num_workers=0).classes == [name.split("/")[0] for name in files]

    @pipeline_def(batch_size=len(files), num_threads=1, device_id=None)
    def read():
        path = str(tmp_path / "out" / "shard-000000.tar")
        return tuple(fn.readers.webdataset(paths=path, ext=["nic", "cls"], missing_component_behavior="error"))

    assert sorted(int(np.array(label).tobytes()) for label in read().run()[1]) == list(range(len(files)))


def test_names_that_webdataset_would_confuse_stay_apart(tmp_path):
    names = ["a/x.png", "a/x.jpg", "a/x.png.png", "a/x.1.png", "a/x%2E1.png", "a/bare", "__b__/x.png", "a/\udce9.png"]
    files = dict.fromkeys(names, datasets.as_file(datasets.picture(0)))
    pack(datasets.write_files(tmp_path / "source", files), tmp_path / "out")
    assert len(samples(tmp_path / "out")) == len(loaded_labels(tmp_path / "out")) == len(names)


def test_other_fields_and_deep_samples_are_kept(tmp_path):
    deep = datasets.as_file(datasets.picture(0)[..., 0].astype(np.uint16) * 16)
    path = datasets.write_tar(tmp_path / "source" / "a.tar", [{"__key__": "k", "png": deep, "txt": "é"}])
    pack(path, tmp_path / "out", "--keep-bands")
    sample = samples(tmp_path / "out")["k"]
    image = Codec(device="cpu").decode(sample["nic"])
    assert (image.shape, image.dtype, sample["txt"], "cls" in sample) == ((40, 48), np.uint16, "é".encode(), False)
    pack(tmp_path / "out", tmp_path / "again")
    assert samples(tmp_path / "again")["k"]["nic"] == sample["nic"]


def test_store_written_by_squirrel(shared_data, tmp_path):
    pack(shared_data("squirrel-store"), tmp_path, "--label-field", "id")
    found = samples(tmp_path).values()
    assert sorted(int(sample["cls"]) for sample in found) == list(range(20))
    assert all((sample["raw"], json.loads(sample["l.json"])) == (b"ab", [1, 2]) for sample in found)


def test_unreadable_files_are_listed_and_picked_up_once_mended(source, tmp_path, capsys):
    broken, good = source / "class002" / "image.png", datasets.as_file(datasets.picture(2))
    broken.write_bytes(good[:300])
    datasets.write_files(source, {"class000/notes.txt": b"text", "class000/.DS_Store": b"x", "stray.png": good})
    (source / "class001" / "link.png").symlink_to("absent")
    for _ in range(2):  # a resumed run lists them too
        pack(source, tmp_path / "out", "--samples-per-shard", 3)
        listing = capsys.readouterr().err
        assert "Left out 4" in listing
        assert all(name in listing for name in (str(broken), "notes.txt", "stray.png", "link.png"))
    assert loaded_labels(tmp_path / "out") == [0, 1, 3, 4, 5, 6]
    broken.write_bytes(good)
    pack(source, tmp_path / "out", "--samples-per-shard", 3)
    assert "(2 done earlier)" in capsys.readouterr().out
    assert loaded_labels(tmp_path / "out") == list(range(7))


@pytest.mark.parametrize("was_readable", [False, True])
def test_a_file_mended_without_changing_size_is_packed_again(was_readable, tmp_path):
    good, other = (datasets.as_file(datasets.picture(n, 8, 8), "BMP") for n in (1, 2))
    source = datasets.write_files(
        tmp_path / "source", {"a.bmp": good, "b.bmp": other if was_readable else bytes(len(good))}
    )
    os.utime(source / "b.bmp", (1e9, 1e9))
    pack(source, tmp_path / "out", "--max-error=0")
    (source / "b.bmp").write_bytes(good)
    if not was_readable:
        os.utime(source / "b.bmp", (1e9, 1e9))  # as after a change of permissions
    pack(source, tmp_path / "out", "--max-error=0")
    found = samples(tmp_path / "out")
    assert found["b"]["nic"] == found["a"]["nic"]


def test_a_second_pack_on_one_folder_waits_for_the_first(source, tmp_path, monkeypatch):
    in_shard, second_waits, write, lock_file = (
        threading.Event(),
        threading.Event(),
        Converter.write,
        destination.lock_file,
    )

    def write_slowly(*arguments):
        in_shard.set()
        assert second_waits.wait(60)
        return write(*arguments)

    monkeypatch.setattr(Converter, "write", write_slowly)
    monkeypatch.setattr(destination, "lock_file", lambda path, _: lock_file(path, second_waits.set))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(unspool.pack, source, tmp_path / "out", max_error=0, device="cpu")
        in_shard.wait(60)
        second = unspool.pack(source, tmp_path / "out", max_error=0, device="cpu")
    assert (first.result().reused, second.reused, loaded_labels(tmp_path / "out")) == (0, 1, list(range(7)))


def test_splits_and_missing_labels_get_warnings(tmp_path, capsys):
    image = datasets.as_file(datasets.picture(0, 8, 8))
    pack(
        datasets.write_files(tmp_path / "a", {"train/x/0.png": image, "val/x/0.png": image}),
        tmp_path / "b",
        "--max-error=0",
    )
    assert "Warning: The classes of" in capsys.readouterr().err
    for name, label in (("0.tar", {}), ("1.tar", {"cls": 1})):
        datasets.write_tar(tmp_path / "c" / name, [{"__key__": "k", "png": image} | label])
    pack(tmp_path / "c", tmp_path / "d", "--max-error=0")
    assert "1 of 2 samples have no label" in capsys.readouterr().err


def test_jobs_together_write_what_one_would(source, tmp_path):
    pack(source, tmp_path / "whole", "--samples-per-shard", 2)
    for job in (4, 2, 0, 3):
        pack(source, tmp_path / "parts", "--samples-per-shard", 2, "--shard", f"{job}/5")
    with pytest.raises(InputError, match=r"incomplete: shard-000001\.tar is missing"):
        loaded_labels(tmp_path / "parts")
    pack(source, tmp_path / "parts", "--samples-per-shard", 2, "--shard", "1/5")
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


def test_it_resumes_after_a_kill(tmp_path):
    source, out = datasets.write_folders(tmp_path / "source", [60]), tmp_path / "out"
    command = [sys.executable, "-m", "unspool", "pack", source, out, "--samples-per-shard", "6", "--device", "cpu"]
    with subprocess.Popen(command, env=datasets.child_environment()) as process:
        while process.poll() is None and not list(out.glob(".shard-00000[1-9].tar*")):
            time.sleep(0.001)
        process.kill()
    kept = (out / "shard-000000.tar").stat()
    assert len(samples(out)) in range(6, 60, 6)
    pack(source, out, "--samples-per-shard", 6)
    pack(source, tmp_path / "whole", "--samples-per-shard", 6)
    assert contents(out) == contents(tmp_path / "whole")
    assert (out / "shard-000000.tar").stat().st_mtime_ns == kept.st_mtime_ns


def test_a_shard_cut_short_after_packing_is_noticed_and_redone(source, tmp_path):
    pack(source, tmp_path / "out")
    shard = tmp_path / "out" / "shard-000000.tar"
    shard.write_bytes(shard.read_bytes()[:4096])
    with pytest.raises(InputError, match="cannot be read from sample"):
        loaded_labels(tmp_path / "out")
    pack(source, tmp_path / "out")
    assert loaded_labels(tmp_path / "out") == list(range(7))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("source", "inside, the source"),
        ("source/class000/out", "inside, the source"),
        ("occupied", "did not write"),
        ("out", "packed with quality 2.0"),
    ],
)
def test_nothing_is_overwritten(target, message, source, tmp_path):
    datasets.write_files(tmp_path, {"occupied/dataset.json": b"{}"})
    pack(source, tmp_path / "out", "--quality", 2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=message):
        pack(source, tmp_path / target)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_converting_nothing_is_a_failure(tmp_path):
    with pytest.raises(InputError, match="Nothing that this job read"):
        pack(datasets.write_files(tmp_path / "source", {"a/x.jpg": b"?"}), tmp_path / "out")


@pytest.mark.parametrize("option", ["--shard=2/2", "--shard=1", "--quality=7", "--quality=nan", "--threads=0"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        pack("source", "out", option)
    assert f"{option.partition('=')[2]!r} is not" in capsys.readouterr().err
