"""PackedDataset, samplers, epochs under Lightning, and ShardSource's epochs and state."""

import json
import pickle
import shutil
import tarfile
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms

import unspool
from tests.forking import in_child
from tests.loading import datasets
from tests.loading import test_source as source_tests
from tests.loading.test_loader import assert_equal, labels
from unspool import InputError, SetupError
from unspool.dali import ShardSource
from unspool.torch import Loader, PackedDataset

pytestmark = pytest.mark.filterwarnings("ignore:The pack is larger")
COUNT = 23


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Each sample's label is its index."""
    samples = [(datasets.picture(n, 16, 16), n) for n in range(COUNT)]
    folder, classes = tmp_path_factory.mktemp("packed"), [f"c{n}" for n in range(COUNT)]
    unspool.pack(samples, folder, classes=classes, max_error=0, samples_per_shard=5, device="cpu")
    return folder


def loader(folder, **options):
    return Loader(folder, 4, **{"transform": transforms.RandomCrop(8), "device": "cpu", "num_workers": 0, **options})


def test_a_packed_dataset_is_like_an_image_folder(packed):
    original = PackedDataset(packed)
    labels_read, saved = [label for _, label in original], pickle.dumps(original)
    del original
    dataset = pickle.loads(saved)
    image, label = dataset[np.int64(7)]
    assert isinstance(image, Image.Image) and (label, type(label), dataset[-1][1]) == (7, int, COUNT - 1)
    np.testing.assert_array_equal(image, datasets.picture(7, 16, 16))
    assert dataset.targets == labels_read == list(range(COUNT))
    assert dataset.classes[2] == "c2" and dataset.class_to_idx["c2"] == 2
    with pytest.raises(IndexError, match="has 23 samples"):
        dataset[COUNT]


@pytest.mark.parametrize("write", [datasets.write_tars, datasets.write_folders])
def test_targets_of_other_datasets(write, tmp_path):
    assert PackedDataset(write(tmp_path, [2, 3])).targets == list(range(5))


def test_targets_follow_a_shard_that_was_edited_after_packing(packed, tmp_path):
    shard = shutil.copytree(packed, tmp_path / "copy") / "shard-000000.tar"
    with tarfile.open(shard) as archive, shard.open("r+b") as file:
        file.seek(archive.getmember("000000001.cls").offset_data)
        file.write(b"9")
    assert PackedDataset(shard.parent).targets[:3] == [0, 9, 2]


def test_a_split_is_the_same_under_a_data_loader_and_a_loader(packed):
    dataset = PackedDataset(packed, transforms.PILToTensor())
    dataset[0]  # so that the workers inherit a codec and open files
    split, _ = data.random_split(dataset, [9, 14], torch.Generator().manual_seed(0))
    ours = loader(packed, transform=None, sampler=split.indices)
    assert (len(ours), len(ours.sampler), labels(ours)) == (3, 9, split.indices)
    assert_equal(ours, map(tuple, data.DataLoader(split, 4, num_workers=2)))


def test_shuffle_reorders_a_samplers_indices_each_epoch(packed):
    shuffled = loader(packed, sampler=torch.arange(3, 20), shuffle=True, num_workers=1)
    first, second = labels(shuffled), labels(shuffled)
    assert sorted(first) == sorted(second) == list(range(3, 20)) and first != second


@pytest.mark.parametrize("own_generator", [False, True])
def test_weighted_sampling_changes_each_epoch_and_resumes(own_generator, packed):
    def weighted(**options):
        generator = torch.Generator().manual_seed(1) if own_generator else None
        sampler = data.WeightedRandomSampler([9, 0, 1] + [0] * 20, 60, generator=generator)
        return loader(packed, sampler=sampler, **options)

    before, reference = torch.get_rng_state(), weighted()
    first, second = list(reference), list(reference)
    assert torch.equal(before, torch.get_rng_state())
    assert set(labels(first + second)) == {0, 2} and labels(first + second).count(0) > 95
    assert labels(first) != labels(second)
    stopped, resumed = weighted(), weighted()
    stopped.set_epoch(1)
    assert_equal(islice(stopped, 3), second[:3])
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert_equal(resumed, second[3:])
    assert [n for rank in (0, 1) for n in labels(weighted(rank=rank, world_size=2))] == labels(first)
    for other, message in ((loader(packed), "with a sampler"), (loader(packed, sampler=[1] * 60), "other indices")):
        with pytest.raises(InputError, match=message):
            other.load_state_dict(stopped.state_dict())


def test_a_distributed_sampler_is_not_divided_again(packed):
    for rank in (0, 1):
        sampler = data.DistributedSampler(range(COUNT), 2, rank)
        ours = loader(packed, sampler=sampler, rank=rank, world_size=2)
        ours.sampler.set_epoch(3)
        assert labels(ours) == list(sampler) and (sampler.epoch, len(ours)) == (3, 3)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [([0, 23], "index 23"), ([-1], "index -1"), ([[0, 1]], "one at a time"), ([True], "whole"), (5, "give indices")],
)
def test_bad_samplers(sampler, message, packed):
    with pytest.raises(InputError, match=message):
        list(loader(packed, sampler=sampler))


def test_a_pack_in_its_sources_order_is_shuffled_as_a_whole(tmp_path):
    samples = ((np.zeros((1, 1), np.uint8), n // 2) for n in range(64))
    unspool.pack(samples, tmp_path, max_error=0, samples_per_shard=2, device="cpu")
    first_half = source_tests.labels(ShardSource(tmp_path, 8))[:32]
    assert len(set(first_half)) > 19  # a window of 16 shards would hold 16 classes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("reload", "stop"), [(0, 6), (1, 6), (0, 8)])
def test_under_lightning_epochs_differ_and_a_resumed_run_goes_on(reload, stop, packed, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def train_dataloader(self):
            return loader(packed, shuffle=True)

        def training_step(self, batch):
            self.seen.append(tuple(batch))
            return self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(resume=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        when = {} if stop == 6 else {"every_n_train_steps": stop}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
        trainer = lightning.Trainer(reload_dataloaders_every_n_epochs=reload, callbacks=saver, **quiet, **options)
        trainer.fit(model := Model(), ckpt_path=resume)
        return model.seen

    reference = loader(packed, shuffle=True)
    expected = [*reference, *reference, *reference]
    assert_equal(fit(max_epochs=3), expected)
    assert_equal(fit(tmp_path / f"step={stop}.ckpt", max_epochs=3), expected[stop:])


def test_a_loader_works_in_a_forked_child_and_its_iterator_refuses(packed):
    parent = loader(packed, shuffle=True, num_workers=1, sampler=range(COUNT))
    expected, batches = list(loader(packed, shuffle=True, sampler=range(COUNT))), iter(parent)
    next(batches)

    def child():
        with pytest.raises(SetupError, match="iterator belongs to the process"):
            next(batches)
        parent.set_epoch(0)
        seen = labels(parent)
        parent.close()
        return seen

    assert in_child(child) == labels(expected)
    assert_equal(batches, expected[1:])


def epochs(folder, numbers):
    return [source_tests.labels(ShardSource(folder, 5), number) for number in numbers]


def test_a_sources_epoch_reaches_dalis_workers(packed):
    source, seen = ShardSource(packed, 5), []
    pipeline = source_tests.parallel_pipeline(source, 2)
    for epoch in (4, None, 2, 2):
        if epoch is not None:
            source.set_epoch(epoch)
        seen.append(source_tests.run_epoch(pipeline))
    assert seen == epochs(packed, [4, 5, 2, 2])


def test_a_sources_state_resumes_in_the_middle_of_an_epoch(packed):
    source, resumed = ShardSource(packed, 5), ShardSource(packed, 5)
    pipeline = source_tests.parallel_pipeline(source, 2)
    source.set_epoch(3)
    pipeline.run(), pipeline.run()
    assert (source.state_dict()["epoch"], source.state_dict()["step"]) == (3, 0)
    resumed.load_state_dict(json.loads(json.dumps(source.state_dict(batches=2))))
    resumed.set_epoch(3)
    pipeline, (third, fourth) = source_tests.parallel_pipeline(resumed, 2), epochs(packed, [3, 4])
    assert [source_tests.run_epoch(pipeline) for _ in range(2)] == [third[10:], fourth]
    same = Loader(packed, 5, shuffle=True, device="cpu", num_workers=0)
    same.load_state_dict(resumed.state_dict(batches=4))
    assert labels(same) == fourth[5:]
