import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms as v1
from torchvision.models import ResNet50_Weights
from torchvision.transforms import InterpolationMode, v2

from tests.loading import datasets
from unspool import InputError
from unspool.common.devices import to_host
from unspool.loading.order.seeding import uniform
from unspool.loading.transforms import geometry
from unspool.torch import Loader

pytestmark = pytest.mark.filterwarnings("error:The transform")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PICTURES = [datasets.picture(n, *size) for n, size in enumerate([(90, 120), (131, 77), (64, 64), (29, 200)], 1)]


def load(path, transform, device):
    loader = Loader(path, 64, transform=transform, device=device, num_workers=0)
    return torch.cat([images for images, _ in loader]).cpu()


def to_float(module):
    return [v1.ToTensor()] if module is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


# Each has only one possible outcome, and the mean error allowed, in levels of 255.
CASES = {
    "crop and pad": (lambda t: [t.CenterCrop((45, 81)), *to_float(t)], 0.001),
    "evaluation": (lambda t: [t.Resize(40), t.CenterCrop(32), *to_float(t), t.Normalize(MEAN, STD)], 3),
    "bicubic": (lambda t: [t.Resize((50, 30), InterpolationMode.BICUBIC), *to_float(t)], 1),
    "max_size": (lambda t: [t.Resize(40, max_size=60), t.CenterCrop(64), *to_float(t)], 0.7),
    "flips": (lambda t: [t.CenterCrop(24), t.RandomHorizontalFlip(1), t.RandomVerticalFlip(1), t.PILToTensor()], 0),
    "no flips": (lambda t: [t.CenterCrop(24), t.RandomHorizontalFlip(0), t.RandomVerticalFlip(0), t.PILToTensor()], 0),
    "no try fits": (lambda t: [t.RandomResizedCrop((32, 40), scale=(3, 3)), *to_float(t)], 0.7),
    "padding": (
        lambda t: [t.CenterCrop(20), t.RandomCrop((26, 24), (1, 2, 3, 4), fill=(9, 8, 7)), *to_float(t)],
        0.001,
    ),
    "float fill": (lambda t: [*to_float(t), t.CenterCrop(20), t.RandomCrop((24, 22), (1, 2), fill=1)], 0.001),
    "pad last": (lambda t: [*to_float(t), t.Normalize([0.5], [0.5]), t.CenterCrop(80)], 0.001),
    "brightness": (lambda t: [t.CenterCrop(28), t.ColorJitter(brightness=(1.4, 1.4)), *to_float(t)], 0.7),
    "contrast": (lambda t: [t.CenterCrop(28), t.ColorJitter(contrast=(0.5, 0.5)), *to_float(t)], 0.8),
    "saturation": (lambda t: [t.CenterCrop(28), t.ColorJitter(saturation=(1.6, 1.6)), *to_float(t)], 0.7),
    "border": (lambda t: [t.CenterCrop(20), t.Pad((1, 2, 3, 4), fill=7), t.PILToTensor()], 0),
    "reflection": (
        lambda t: [t.CenterCrop(20), t.RandomCrop((26, 24), (2, 3), padding_mode="reflect"), t.PILToTensor()],
        0,
    ),
    "nearest": (lambda t: [t.Resize((50, 30), InterpolationMode.NEAREST), t.PILToTensor()], 0),
    "nearest on tensors": (lambda t: [*to_float(t), t.Resize((50, 30), InterpolationMode.NEAREST)], 0.001),
    "nearest-exact": (lambda t: [*to_float(t), t.Resize((50, 30), InterpolationMode.NEAREST_EXACT)], 0.001),
    "blur, then crop": (lambda t: [t.GaussianBlur((3, 7), (1.5, 1.5)), t.CenterCrop(28), *to_float(t)], 0.02),
    "blur last": (lambda t: [t.CenterCrop(28), *to_float(t), t.Normalize(MEAN, STD), t.GaussianBlur(5, (1, 1))], 0.001),
    "gray and solarize": (
        lambda t: [t.CenterCrop(28), t.RandomGrayscale(1), t.RandomSolarize(128, 1), *to_float(t)],
        0.02,
    ),
    "solarize floats": (lambda t: [*to_float(t), t.RandomSolarize(0.3, 1), t.CenterCrop(28)], 0.001),
    "never": (
        lambda t: [
            t.RandomApply([t.Resize(9), t.ColorJitter(1, 1, 1, 0.5), t.RandomHorizontalFlip(1)], 0),
            t.CenterCrop(28),
            t.PILToTensor(),
        ],
        0,
    ),
    "hue": (lambda t: [*to_float(t), t.CenterCrop(28), t.ColorJitter(hue=(-0.3, -0.3))], 0.5),
}


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return datasets.write_images(tmp_path_factory.mktemp("pictures") / "a.tar", map(datasets.as_file, PICTURES))


# The two versions differ only in how they are read, which does not depend on the device.
@pytest.mark.parametrize(
    ("module", "device"),
    [(v1, "cpu"), (v2, "cpu"), pytest.param(v2, "gpu", marks=pytest.mark.gpu)],
    ids=["v1", "v2", "gpu"],
)
@pytest.mark.parametrize("case", CASES)
def test_matches_torchvision(case, module, shard, device):
    make, tolerance = CASES[case]
    transform = module.Compose(make(module))
    expected = torch.stack([transform(Image.fromarray(picture)) for picture in PICTURES])
    images = load(shard, transform, device)
    assert (images.shape, images.dtype) == (expected.shape, expected.dtype)
    assert (images.float() - expected.float()).abs().mean((1, 2, 3)).max() * 255 <= tolerance


def test_hue_is_right_all_round_the_wheel(tmp_path, device):
    colours = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    transform = v1.Compose([v1.ToTensor(), v1.ColorJitter(hue=(0.2, 0.2))])
    images = load(datasets.write_images(tmp_path / "a.tar", [datasets.as_file(colours)]), transform, device)
    assert (images[0] - transform(colours)).abs().max() * 255 < 0.6


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 4e-3)])
def test_half_precision(dtype, tolerance, shard, device):
    transform = v2.Compose([v2.ToImage(), v2.CenterCrop(8), v2.ToDtype(dtype, scale=True)])
    torch.testing.assert_close(load(shard, transform, device)[0], transform(PICTURES[0]), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda timm: ResNet50_Weights.IMAGENET1K_V2.transforms(crop_size=32, resize_size=36),
        lambda timm: timm.create_transform(32, interpolation="bicubic"),
        lambda timm: timm.create_transform(32, crop_mode="border", crop_border_pixels=2),
        lambda timm: timm.create_transform((24, 32)),
    ],
)
def test_evaluation_presets(make, shard, device):
    transform = make(pytest.importorskip("timm.data"))
    expected = torch.stack([transform(Image.fromarray(picture)) for picture in PICTURES])
    assert (load(shard, transform, device) - expected).abs().mean((1, 2, 3)).max() * 255 * max(STD) < 1.2


def test_images_of_different_sizes_come_as_a_list(shard, device):
    ((images, _),) = Loader(shard, 4, transform=v2.RandomHorizontalFlip(1), device=device, num_workers=0)
    for image, picture in zip(images, PICTURES, strict=True):
        np.testing.assert_array_equal(image.permute(1, 2, 0).cpu(), picture[:, ::-1])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "nic"])
def test_random_resized_crop_takes_the_chosen_box(kind, tmp_path, device, codec, capfd):
    picture = datasets.picture(1, 150, 200)
    file = codec.encode(picture) if kind == "nic" else datasets.as_file(picture, kind)
    whole = Image.fromarray(to_host(codec.decode(file))) if kind == "nic" else Image.open(io.BytesIO(file))
    transform = v1.RandomResizedCrop(48)
    images = load(datasets.write_images(tmp_path / "a.tar", [file] * 6), transform, device)
    area = geometry.RandomArea(geometry.Padding(), transform.scale, transform.ratio)
    boxes = area.boxes(np.array([[150, 200]] * 6), lambda count: uniform(np.arange(6), count, 0, 0, "transform", 0))
    for image, box in zip(images, boxes.astype(int).tolist(), strict=True):
        assert datasets.psnr(image.permute(1, 2, 0), v1.functional.resized_crop(whole, *box, (48, 48))) > 36
    assert "WARNING" not in "".join(capfd.readouterr())  # which nvImageCodec prints when it falls back to the CPU


def test_jpegs_of_every_sampling_are_cropped_from_pillow_s_pixels(tmp_path, device, capfd):
    stripes = np.where(np.indices((90, 120, 3)).sum(0) // 3 % 2, 200, 60).astype(np.uint8)
    kinds = [{"subsampling": subsampling, "progressive": late} for late in (False, True) for subsampling in (0, 2, 1)]
    files = [datasets.as_file(np.roll(stripes, n, 1), "JPEG", quality=95, **kind) for n, kind in enumerate(kinds)]
    files += [datasets.as_file(stripes[..., 0], "JPEG"), datasets.as_file(stripes)]
    transform = v1.RandomResizedCrop(96)
    decoded = [datasets.as_file(np.array(Image.open(io.BytesIO(file)).convert("RGB"))) for file in files]
    found, expected = (
        load(datasets.write_images(tmp_path / name, images), transform, device).float()
        for name, images in (("a.tar", files), ("b.tar", decoded))
    )
    assert (found - expected).abs().mean((1, 2, 3)).max() < 1
    assert "WARNING" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("size", [(375, 500), (60, 600)])
def test_random_boxes_are_distributed_as_torchvisions(size):
    count, scale, ratio = 1500, (0.08, 1), (3 / 4, 4 / 3)
    torch.manual_seed(0)
    theirs = np.array([v1.RandomResizedCrop.get_params(torch.empty(size), scale, ratio) for _ in range(count)])
    ours = geometry.RandomArea(geometry.Padding(), scale, ratio).boxes(
        np.array([size] * count), lambda k: uniform(np.arange(count), k)
    )
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= size).all()
    assert all(ks_2samp(ours[:, column], theirs[:, column]).pvalue > 0.001 for column in range(4))


def test_random_choices_differ_between_samples_and_cover_their_range(tmp_path, device):
    grid = np.arange(9, dtype=np.uint8).reshape(3, 3) * 20 + 20
    path = datasets.write_images(tmp_path / "a.tar", [datasets.as_file(grid)] * 128)
    crops = load(path, v2.Compose([v2.RandomCrop(2), v2.RandomHorizontalFlip()]), device)
    assert len(crops.unique(dim=0)) == 8
    padded = load(path, v2.RandomCrop((3, 5), pad_if_needed=True), device)
    assert len(padded.unique(dim=0)) == 3 and (padded.sum((1, 2, 3)) == 3 * grid.sum()).all()
    centres = load(path, v2.ColorJitter(0.4, 0.4, 0.4, 0.1), device)[:, 0, 1, 1]
    assert 59 <= centres.min() < 70 and 130 < centres.max() <= 141


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v1.Normalize(MEAN, STD), "ToTensor or ToDtype"),
        (v1.Compose([v1.ToTensor(), v1.Normalize(MEAN[:2], STD)]), "Give 1 or 3 of each"),
        (v1.Compose([v1.ToTensor]), "Pass an instance"),
        (v1.RandomCrop(40), "key3 is 29 high and 200 wide"),
    ],
)
def test_what_cannot_run_is_named(transform, message, shard):
    with pytest.raises(InputError, match=message):
        load(shard, transform, "cpu")
