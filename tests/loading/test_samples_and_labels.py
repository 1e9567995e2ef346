"""Nothing changes silently which samples are read, or their labels."""

import io
import os
import tarfile
import warnings

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.codec.files import rewritten
from tests.loading import datasets
from tests.loading.test_source import labels
from unspool import InputError
from unspool.dali import ShardSource
from unspool.loading.data import dataset, shard_cache
from unspool.torch import Loader

IMAGE = datasets.as_file(datasets.picture(0, 8, 8), "BMP")


def write_labels(path, numbers):
    return datasets.write_tar(
        path, ({"__key__": f"k{n}", "bmp": IMAGE, "cls": label} for n, label in enumerate(numbers))
    )


def write_members(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def read(data, **options):
    return labels(ShardSource(data, 4, shuffle=False, **options))


def loaded(data, **options):
    return [label for _, batch in Loader(data, 4, device="cpu", num_workers=0, **options) for label in batch.tolist()]


def replace(path):
    write_labels(path.with_name("new.tar"), [5, 6]).replace(path)


def replace_keeping_the_date(path):
    status = path.stat()
    replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize(
    "change", [replace, replace_keeping_the_date, lambda path: write_labels(path, [5, 6]), os.remove]
)
def test_a_shard_that_changes_after_indexing_is_an_error_even_when_skipping(change, was_read, tmp_path):
    path = write_labels(tmp_path / "a.tar", [1, 2])
    os.utime(path, (1e9, 1e9))
    source = ShardSource(path, 4, on_error="skip")
    assert sorted(labels(source)) == [1, 2] if was_read else len(source) == 1
    change(path)
    with pytest.raises(InputError, match=r"a\.tar (has changed|cannot be read)"):
        labels(source)


def test_new_permissions_and_links_do_not_end_a_run(tmp_path):
    source = ShardSource(path := write_labels(tmp_path / "a.tar", [1, 2]), 4, shuffle=False)
    assert labels(source) == [1, 2]
    path.chmod(0o444)
    (tmp_path / "link").hardlink_to(path)
    assert labels(source) == [1, 2]


def test_a_shard_that_has_changed_when_it_is_fetched_again_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_cache, "SHARE_OF_FREE_DISK", 0)
    for number in range(2):
        write_labels(tmp_path / f"{number}.tgz", [number])
    source = ShardSource(tmp_path, 4, on_error="skip")
    source._dataset.count(0), source._dataset.count(1)  # the second copy drops the first
    write_labels(tmp_path / "0.tgz", [9])
    with pytest.raises(InputError, match=r"0\.tgz has changed"):
        labels(source)


@pytest.mark.parametrize("in_memory", [False, True])
def test_each_index_is_loaded_once_however_many_shards_there_are(in_memory, tmp_path, monkeypatch):
    loads, load = [], dataset.load_index
    monkeypatch.setattr(dataset, "MAX_OPEN_SHARDS", 2)
    monkeypatch.setattr(dataset, "load_index", lambda path: loads.append(path) or load(path))
    source = ShardSource(datasets.write_tars(tmp_path, [5] * 8), 4, in_memory=in_memory, check=False)
    assert sorted(labels(source)) == list(range(40)) and len(loads) == 8


class Guarded(MemoryFileSystem):
    protocol = "guarded"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("guarded://"))

    def ls(self, path, detail=True, **options):
        if path.endswith("bee"):
            raise PermissionError(path)
        return super().ls(path, detail, **options)


@pytest.mark.parametrize("url", ["guarded://set", "guarded://set/*/*.tar", "guarded://set/**/*.tar"])
def test_a_remote_folder_that_cannot_be_listed_is_an_error(url):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    Guarded().pipe({f"/set/{name}/{file}": IMAGE for name in ("ant", "bee", "cat") for file in ("0.bmp", "0.tar")})
    with pytest.raises(InputError, match="bee cannot be read"):
        read(url)


@pytest.mark.parametrize(("name", "decoy"), [("run[1]", "run1"), ("why?", "whyx"), ("{a,b}", "a"), ("a*", "ab")])
def test_a_folders_name_is_not_a_pattern(name, decoy, tmp_path, monkeypatch):
    write_labels(tmp_path / name / "0.tar", [1])
    write_labels(tmp_path / decoy / "0.tar", [2])
    monkeypatch.chdir(tmp_path / name)
    assert read("*.tar") == read(tmp_path / name / "*.tar") == read(tmp_path / name / "{0..0}.tar") == [1]


def test_patterns(tmp_path):
    for label, name in enumerate(["train/0.tar", "train/deep/1.tar", "val/2.tar", "test/3.tar", "val/._2.tar"]):
        write_labels(tmp_path / name, [label])
    assert read(tmp_path / "{val,train}" / "*.tar") == [2, 0]
    assert read(tmp_path / "**" / "[0-2]*.tar") == [0, 1, 2]
    assert read(f"file://{tmp_path}/t*/*.tar") == [3, 0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["0.bmp", "1.bmp", "rejected/x.bmp"], r"2 files such as .*0\.bmp are left out"),
        (["a/0.bmp", "b/0.bmp", "logs/run.txt"], "no images, which still take a label each: logs"),
        (["train/a/0.bmp", "Val/a/0.bmp"], "look like splits: Val, train"),
        (["images/0.bmp", "masks/0.bmp"], "images and their masks"),
        (["JPEGImages/0.bmp", "SegmentationClass/0.bmp"], "images and their masks"),
        (["0.tar", "more/1.tar"], r"1\.tar is left out"),
        (["0.tar", "preview.bmp"], r"preview\.bmp is left out"),
        (["train-0.tar", "test-0.tar"], "several splits"),
    ],
)
def test_a_folder_that_may_not_be_what_was_meant_gets_a_warning(files, message, tmp_path):
    with pytest.warns(UserWarning, match=message) as said:
        ShardSource(datasets.write_files(tmp_path, dict.fromkeys(files, IMAGE)), 1)
    assert said[0].filename == __file__


def test_ordinary_classes_get_no_warning(tmp_path):
    files = ["train/0.bmp", "bus/1.bmp", "car/2.bmp", "with_mask/3.bmp", "bus/.DS_Store", "README.md"]
    with warnings.catch_warnings(action="error"):
        assert read(datasets.write_files(tmp_path, dict.fromkeys(files, IMAGE))) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [("a/up", "..", "leads back to"), ("a/self", ".", "leads back to"), ("b", "unmounted", "link to nothing")],
)
def test_links_that_would_repeat_samples_or_shift_labels(link, target, message, tmp_path):
    datasets.write_files(tmp_path, {"a/0.bmp": IMAGE, "c/0.bmp": IMAGE})
    (tmp_path / link).symlink_to(target)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_a_stray_tar_does_not_replace_the_images(tmp_path):
    write_labels(datasets.write_files(tmp_path, {"0.bmp": IMAGE, "1.bmp": IMAGE}) / "sample.tar", [1])
    with pytest.raises(InputError, match=r"both images and shards such as sample\.tar"):
        read(tmp_path)


def test_dots_in_names_keep_their_labels(tmp_path):
    members = {"a.v2.bmp": IMAGE, "a.v2.cls": b"3", "b.bmp": IMAGE, "b.mask.bmp": IMAGE, "b.cls": b"4"}
    assert read(write_members(tmp_path / "a.tar", members)) == [3, 4]


@pytest.mark.parametrize("stems", [("a.1", "a.2"), ("a", "a.1")])
def test_samples_that_dots_would_merge_are_refused(stems, tmp_path):
    members = {f"{stem}.{kind}": content for stem in stems for kind, content in (("bmp", IMAGE), ("cls", b"1"))}
    with pytest.raises(InputError, match="rename them without dots"):
        read(write_members(tmp_path / "a.tar", members))


@pytest.mark.parametrize("bare", [0, 17])  # in the first window, and in the second
def test_a_shard_without_labels_among_shards_with_them(bare, tmp_path):
    for number in range(18):
        write_members(tmp_path / f"{number:02d}.tar", {"k.bmp": IMAGE} | ({} if number == bare else {"k.cls": b"1"}))
    for reader in (read, loaded):
        with pytest.raises(InputError, match=rf"{bare:02d}\.tar, sample k has no 'label'"):
            reader(tmp_path)
    assert loaded(tmp_path, on_error="skip") == [1] * 17


def test_labels_that_turn_up_after_a_window_without_any(tmp_path):
    for number in range(21):
        write_members(tmp_path / f"{number:02d}.tar", {"k.bmp": IMAGE} | ({"k.cls": b"1"} if number == 20 else {}))
    with pytest.raises(InputError, match="has no label, but other shards have"):
        read(tmp_path, on_error="skip")


@pytest.mark.parametrize("reader", [read, loaded])
def test_other_weights_are_never_skipped(reader, cpu_codec, tmp_path):
    good = cpu_codec.encode(datasets.picture(0))
    other = rewritten(good, identity="0123456789abcdef")
    with pytest.raises(InputError, match="key1 was made with other weights"):
        reader(datasets.write_images(tmp_path / "a.tar", [good, other], "nic"), on_error="skip")


@pytest.mark.parametrize("reader", [read, loaded])
def test_an_epoch_with_every_sample_skipped_is_an_error(reader, tmp_path):
    with pytest.raises(InputError, match=r"(Every|No) sample .* For example: .*key0"):
        reader(datasets.write_images(tmp_path / "a.tar", [b"bad"] * 6), on_error="skip")
