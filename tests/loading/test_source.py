import gc
import gzip
import itertools
import multiprocessing
import os
import pickle
import signal
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import msgpack
import numpy as np
import pytest
from nvidia.dali import fn, pipeline_def
from nvidia.dali.types import BatchInfo

from tests.loading import datasets
from unspool import InputError
from unspool.common.devices import gpu_count
from unspool.dali import ShardSource
from unspool.loading.data import packed, shard_cache
from unspool.loading.order.schedule import Schedule

SIZES = [7, 1, 12, 3]
WRITERS = {
    "tar": datasets.write_tars,
    "tar.gz": lambda folder, sizes: datasets.write_tars(folder, sizes, ".tar.gz"),
    "squirrel": datasets.write_squirrel,
    "folders": datasets.write_folders,
}


def batches(source, epoch=0):
    for step in itertools.count():
        try:
            yield source(BatchInfo(step, epoch))
        except StopIteration:
            return


def labels(source, epoch=0):
    return [int(label) for batch in batches(source, epoch) for label in batch[-1]]


def parallel_pipeline(source, workers=3):
    start = "spawn" if gpu_count() else "fork"  # DALI will not fork once CUDA has started

    @pipeline_def(batch_size=5, num_threads=1, device_id=None, py_num_workers=workers, py_start_method=start)
    def pipeline():
        options = {"batch": True, "batch_info": True, "parallel": True, "prefetch_queue_depth": workers}
        return tuple(fn.external_source(source, num_outputs=2, **options))

    return pipeline()


def run_epoch(pipeline):
    seen = []
    while True:
        try:
            seen += pipeline.run()[1].as_array().tolist()
        except StopIteration:
            pipeline.reset()
            return seen


@pytest.mark.parametrize("kind", WRITERS)
def test_workers_give_every_sample_once_in_a_new_order_each_epoch(kind, tmp_path):
    folder = WRITERS[kind](tmp_path, SIZES)
    pipeline = parallel_pipeline(ShardSource(folder, 5, seed=4))
    first, second = run_epoch(pipeline), run_epoch(pipeline)
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    assert second == labels(ShardSource(folder, 5, seed=4), epoch=1) != labels(ShardSource(folder, 5, seed=5), epoch=1)


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_images_stay_with_their_labels(kind, in_memory, tmp_path):
    source = ShardSource(WRITERS[kind](tmp_path, SIZES), 5, in_memory=in_memory)
    pairs = [pair for batch in batches(pickle.loads(pickle.dumps(source))) for pair in zip(*batch, strict=True)]
    assert (len(source), len(pairs)) == (5, 23)
    for image, label in pairs:
        expected = datasets.picture(int(label))
        assert image.tobytes() == (expected.tobytes() if kind == "squirrel" else datasets.as_file(expected))


@pytest.mark.parametrize(("kind", "suffix"), [("tar", "tar"), ("squirrel", "gz")])
def test_a_remote_shard_is_fetched_once_for_all_workers(kind, suffix, tmp_path, web_server):
    url, fetched = web_server
    WRITERS[kind](tmp_path, [3] * 20)
    pipeline = parallel_pipeline(ShardSource(f"{url}/part-{{000..019}}.{suffix}", 5))
    assert sorted(run_epoch(pipeline)) == sorted(run_epoch(pipeline)) == list(range(60))
    assert sorted(fetched) == [f"/part-{shard:03d}.{suffix}" for shard in range(20)]


def test_a_worker_fetches_ahead_while_another_holds_the_shard_it_needs(tmp_path, web_server):
    url, fetched = web_server
    datasets.write_squirrel(tmp_path, [1] * 3)
    dataset = ShardSource(f"{url}/part-{{000..002}}.gz", 1)._dataset
    with ThreadPoolExecutor() as pool:
        with dataset.cache.lock(0, wait=True):
            waiting = pool.submit(dataset.count, 0, [0, 1, 2])
            deadline = time.monotonic() + 30
            while len(fetched) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
        assert waiting.result() == 1
    assert fetched == ["/part-001.gz", "/part-002.gz", "/part-000.gz"]


def test_a_dataset_larger_than_the_scratch_space_streams_through_it(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_cache, "SHARE_OF_FREE_DISK", 0)
    source = ShardSource(datasets.write_squirrel(tmp_path, [2] * 70), 5)
    assert sorted(labels(source)) == sorted(labels(source, 1)) == list(range(140))
    folder = source._dataset.cache.folder
    assert len(list(folder.glob("*.data"))) <= 32
    del source
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize("kind", WRITERS)
def test_fsspec_urls(kind, tmp_path):
    folder = WRITERS[kind](tmp_path / "[odd] name", SIZES)
    memory = fsspec.filesystem("memory")
    for file in folder.rglob("*.*"):
        memory.pipe_file(f"/{kind}-set/{file.relative_to(folder)}", file.read_bytes())
    expected = labels(ShardSource(folder, 4))
    assert labels(ShardSource(f"memory://{kind}-set", 4)) == labels(ShardSource(f"file://{folder}/", 4)) == expected


def test_ranks_that_come_and_go_never_lose_their_shared_scratch_folder(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")

    def rank(_):
        scratch = shard_cache.ShardCache("dataset", in_memory=True)
        assert scratch.private_file().exists()
        scratch.close()
        return scratch.folder

    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(rank, range(300)))
    assert not folder.exists()


def test_patterns_and_lists(tmp_path):
    datasets.write_tars(tmp_path, SIZES)
    assert labels(ShardSource(tmp_path / "part-{001..002}.tar", 4, shuffle=False)) == list(range(7, 20))
    assert labels(ShardSource([tmp_path / "part-003.tar", tmp_path / "*1.tar"], 4, shuffle=False)) == [20, 21, 22, 7]
    assert labels(ShardSource(tmp_path, 4, shuffle=False, drop_last=True)) == list(range(20))


def test_the_order_is_pinned(tmp_path):
    """Saved loader state holds only a position in this order."""
    source = ShardSource(datasets.write_squirrel(tmp_path, [1] * 18), 4, seed=1)
    assert labels(source, 2) == [13, 6, 1, 10, 7, 8, 15, 11, 3, 9, 4, 5, 12, 16, 14, 17, 0, 2]


def test_store_written_by_squirrel(shared_data):
    source = ShardSource(shared_data("squirrel-store"), 3, fields=("image", "raw", "l", "id"))
    samples = [sample for batch in batches(source) for sample in zip(*batch, strict=True)]
    assert sorted(int(sample[3]) for sample in samples) == list(range(20))
    for image, raw, numbers, number in samples:
        np.testing.assert_array_equal(image, np.full((4, 6, 3), number % 5, np.uint16), strict=True)
        assert (raw.tobytes(), numbers.tolist()) == (b"ab", [1, 2])


def test_tar_fields(tmp_path):
    sample = {"__key__": "a/é", "PNG": b"x", "mask.png": b"y", "txt": "caption"}
    fields = ("__key__", "image", "mask.png", "txt", "label")
    source = ShardSource(datasets.write_tar(tmp_path / "a.tar", [sample]), 1, fields=fields, check=False)
    *texts, label = (column[0] for column in next(batches(source)))
    assert ([text.tobytes().decode() for text in texts], label) == (["a/é", "x", "y", "caption"], -1)


@pytest.mark.parametrize("text", [b"7", b" 7\r\n", b"\xef\xbb\xbf7\n", b"007"])
def test_label_spellings(text, tmp_path):
    datasets.write_tar(tmp_path / "a.tar", [{"__key__": "a", "cls": text}])
    assert labels(ShardSource(tmp_path, 1, fields=["label"])) == [7]


@pytest.mark.parametrize("batch_size", [1, 2, 3, 8])
@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
def test_ranks_share_out_any_total(world_size, batch_size):
    for total in range(world_size, 60):
        schedules = [Schedule(batch_size, True, 0, False, rank, world_size) for rank in range(world_size)]
        steps = [rank.positions(step, total) for rank in schedules for step in range(schedules[0].batch_count(total))]
        assert all(1 <= len(step) <= batch_size for step in steps)
        seen = [position for step in steps for position in step]
        assert len(set(seen)) == len(seen) == (total - total % world_size if batch_size == 1 else total)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"png": b"nonsense", "cls": 1}, "not an image"),
        ({"jpg": datasets.as_file(datasets.picture(1), "JPEG")[:-200], "cls": 1}, "truncated"),
        ({"png": datasets.as_file(datasets.picture(1)), "cls": b"cat"}, "whole number"),
        ({"png": datasets.as_file(datasets.picture(1))}, "no 'label'"),
        ({"cls": 1}, "no 'image'"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(fault, message, tmp_path):
    good = {"png": datasets.as_file(datasets.picture(0))}
    samples = [{"__key__": "a", "cls": 0, **good}, {"__key__": "b", **fault}, {"__key__": "c", "cls": 2, **good}]
    datasets.write_tar(tmp_path / "x.tar", samples)
    with pytest.raises(InputError, match=rf"x\.tar, sample b.*{message}"):
        labels(ShardSource(tmp_path, 3))
    source = ShardSource(tmp_path, 3, on_error="skip")
    assert sorted(labels(source)) == [0, 2]
    assert len(source.skipped) == 1


def test_skips_in_workers_are_counted_in_the_parent(tmp_path):
    files = [datasets.as_file(datasets.picture(n)) if n % 7 else b"bad" for n in range(12)]
    source = ShardSource(datasets.write_images(tmp_path / "a.tar", files), 5, shuffle=False, on_error="skip")
    assert run_epoch(parallel_pipeline(source)) == [n for n in range(12) if n % 7]
    assert len(source.skipped) == 2


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "squirrel"])
def test_a_shard_cut_anywhere_is_never_taken_for_a_short_one(kind, tmp_path):
    (path,) = WRITERS[kind](tmp_path, [3]).iterdir()
    whole = path.read_bytes()
    end = len(whole.rstrip(b"\0"))
    for length in {*range(0, end, 1024), 1, 700, end - 1}:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=path.name):
            labels(ShardSource(path, 2))


def test_samples_before_the_damage_can_be_kept(tmp_path):
    path = datasets.write_tars(tmp_path, [4, 2]) / "part-000.tar"
    path.write_bytes(path.read_bytes().replace(b"key3.cls", b"oops.cls"))
    source = ShardSource(tmp_path, 8, shuffle=False, on_error="skip")
    assert labels(source) == [0, 1, 4, 5]
    assert "part-000.tar cannot be read from sample 2 on" in source.skipped[0]


def test_a_sparse_tar_header_with_nothing_after_it(tmp_path):
    member = tarfile.TarInfo("a.png")
    member.type = tarfile.GNUTYPE_SPARSE
    header = bytearray(member.tobuf(tarfile.GNU_FORMAT))
    header[482] = 1  # more of the header follows
    header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
    (tmp_path / "a.tar").write_bytes(header)
    with pytest.raises(InputError, match="not a whole, uncompressed tar"):
        labels(ShardSource(tmp_path, 1))


@pytest.mark.parametrize("shape", [["a", 2**60], [2**60], [-1], [2, 3], None])
def test_an_array_whose_shape_is_wrong_is_refused(shape, tmp_path):
    array = datasets.packed_array(np.zeros(4)) | {b"shape": shape}
    (tmp_path / "a.gz").write_bytes(gzip.compress(msgpack.packb({"image": array})))
    with pytest.raises(InputError, match="sample 0 cannot be unpacked"):
        labels(ShardSource(tmp_path, 1))


def test_a_receipt_that_claims_more_samples_than_fit_is_ignored(tmp_path):
    tar = (datasets.write_tars(tmp_path, [2]) / "part-000.tar").rename(tmp_path / packed.shard_name(0))
    packed.write_record(tmp_path / packed.MANIFEST, {"shards": 1, "classes": []})
    packed.write_record(tar.with_suffix(".json"), {"samples": 2**60, "bytes": tar.stat().st_size})
    assert sorted(labels(ShardSource(tmp_path, 1))) == [0, 1]


def test_pickled_arrays_are_refused(tmp_path):
    array = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": pickle.dumps([1])}
    (tmp_path / "a.gz").write_bytes(gzip.compress(msgpack.packb({"image": array})))
    with pytest.raises(InputError, match="arrays of objects"):
        labels(ShardSource(tmp_path, 1))


def test_nobody_waits_for_a_worker_that_died_holding_a_shard(tmp_path):
    source = ShardSource(datasets.write_squirrel(tmp_path, [4]), 5)

    def die():
        with source._dataset.cache.lock(0, wait=True):
            os.kill(os.getpid(), signal.SIGKILL)

    worker = multiprocessing.get_context("fork").Process(target=die)
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL
    assert sorted(labels(source)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("absent", {}, "does not exist"),
        ("*.tgz", {}, "matches no"),
        ("empty", {}, "no images or shards"),
        ("", {"rank": 2, "world_size": 2}, "rank is 2"),
        ("", {"rank": 0, "world_size": 4}, "too few"),
        ("", {"on_error": "ignore"}, "on_error"),
        ("", {"fields": "image"}, "sequence of names"),
    ],
)
def test_bad_arguments(data, options, message, tmp_path):
    (datasets.write_tars(tmp_path, [3]) / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        ShardSource(tmp_path / data, 2, **options)


def test_it_needs_batch_info(tmp_path):
    with pytest.raises(InputError, match="batch_info=True"):
        ShardSource(datasets.write_tars(tmp_path, [3]), 2)(0)
