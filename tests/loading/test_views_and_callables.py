import random
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.loading import datasets
from tests.loading.test_loader import assert_equal
from unspool import InputError
from unspool.codec.staged import StagedCodec
from unspool.torch import Loader


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    return datasets.write_tars(tmp_path_factory.mktemp("tars"), [6])


def test_views_have_their_own_draws_and_one_decode(codec, device, tmp_path, monkeypatch):
    picture, decoded, decode = datasets.picture(1), [], StagedCodec.decode_planned
    monkeypatch.setattr(
        StagedCodec, "decode_planned", lambda *given: decoded.extend(images := decode(*given)) or images
    )
    files = [codec.encode(picture, max_error=0), datasets.as_file(picture)] * 2
    crop, whole = v2.RandomResizedCrop(16), v2.Compose([v2.RandomInvert(1), v2.ToImage(), v2.ToDtype(torch.float32)])
    path = datasets.write_images(tmp_path / "a.tar", files)
    (((first, second, inverted), labels),) = Loader(path, 4, views=[crop, crop, whole], device=device, num_workers=0)
    assert len(decoded) == 2 and labels.tolist() == [0, 1, 2, 3]
    assert first.shape == second.shape == (4, 3, 16, 16) and len(torch.cat([first, second]).unique(dim=0)) == 8
    np.testing.assert_array_equal(inverted.permute(0, 2, 3, 1).cpu(), [255.0 - picture] * 4)
    ((alone, _),) = Loader(path, 4, transform=crop, device=device, num_workers=0)
    assert (alone.int() - first.int()).abs().max() <= 1


@pytest.mark.parametrize(
    "options", [{"views": []}, {"views": v2.Resize(4)}, {"views": [None], "transform": v2.Resize(4)}]
)
def test_bad_views(options, tars):
    with pytest.raises(InputError, match="list of transforms"):
        Loader(tars, device="cpu", **options)


class Resize(v1.Resize):
    def forward(self, image):
        return ImageOps.mirror(super().forward(image))


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (v1.Compose([v1.CenterCrop(20), ImageOps.flip, v1.ToTensor()]), "flip"),
        (v1.Compose([v1.ToTensor(), v1.CenterCrop(20), v1.Lambda(lambda x: x[:2] * 2)]), "Lambda"),
        (v1.Compose([Resize((8, 9)), v1.PILToTensor()]), "Resize"),
        (v2.Compose([v2.ToImage(), v2.ToDtype(torch.int32)]), "ToDtype to torch.int32"),
        (v1.Compose([v1.RandomApply([ImageOps.invert], 1), v1.ToTensor()]), "RandomApply around invert"),
    ],
)
def test_any_callable_works_with_one_warning(transform, name, tars, device):
    with pytest.warns(UserWarning, match=f"transform {name} cannot .* slower") as said:
        batches = list(Loader(tars, 4, transform=transform, device=device, num_workers=0))
    expected = torch.stack([transform(Image.fromarray(datasets.picture(n))) for n in range(6)])
    assert sum("slower" in str(warning.message) for warning in said) == 1
    assert batches[0][0].device.type == batches[0][1].device.type
    assert torch.equal(torch.cat([images for images, _ in batches]).cpu(), expected)


def two_noisy_views(image):
    pixels = v1.ToTensor()(image)
    return [pixels + random.random() + np.random.rand(), {"noise": torch.rand(2)}]


@pytest.mark.filterwarnings("ignore:The transform")
def test_a_callables_draws_differ_between_samples_and_resume_exactly(tars, device):
    def make(workers):
        transform = [v2.RandomCrop(8), two_noisy_views]
        return Loader(tars, 2, transform=transform, shuffle=True, device=device, num_workers=workers)

    before, reference = (random.getstate(), torch.get_rng_state().tolist()), make(0)
    expected = [*reference, *reference]
    assert before == (random.getstate(), torch.get_rng_state().tolist())
    assert len(torch.cat([views[1]["noise"] for views, _ in expected]).unique(dim=0)) == 12
    stopped, resumed = make(0), make(2)
    assert_equal(islice(stopped, 1), expected[:1])
    resumed.load_state_dict(stopped.state_dict())
    assert_equal([*resumed, *resumed], expected[1:])


@pytest.mark.filterwarnings("ignore:The transform")
def test_a_callables_error_reaches_the_loop(tars):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        list(Loader(tars, 2, transform=lambda image: 1 / 0, device="cpu", num_workers=1))
