import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from tests.images.emulation import kernels_on_host
from tests.loading import datasets
from unspool.loading.runtime.fused_resize import FusedResize, areas_in
from unspool.loading.transforms.translation import translate
from unspool.torch import Loader

SIZES = [(90, 120), (131, 77), (30, 40), (9, 5), (1, 1), (400, 333)] * 3
PICTURES = [datasets.picture(n, *size) for n, size in enumerate(SIZES, 1)]
FLOATS = [v1.ToTensor(), v1.Normalize((0.5, 0.4, 0.3), (0.25, 0.3, 0.35))]
ENDINGS = {
    "uint8": [v1.PILToTensor()],
    "float32": FLOATS,
    "float16": [v2.ToImage(), v2.ToDtype(torch.float16, scale=True)],
}


def recipe(interpolation, ending):
    crop = v1.RandomResizedCrop((30, 40), interpolation=InterpolationMode(interpolation))
    return v1.Compose([crop, v1.RandomHorizontalFlip(), *ENDINGS[ending]])


def view_of(transform):
    return translate([transform], None, has_shapes=False)[0]


def assert_like_pillow(found, pictures, decisions, interpolation, ending):
    area, _, flips = decisions.parameters[:3]
    assert 0 < flips["flip"].sum() < len(pictures)
    for image, picture, (top, left), (height, width), flip in zip(
        found, pictures, area["start"], area["shape"], flips["flip"], strict=True
    ):
        crop = Image.fromarray(picture[top : top + height, left : left + width])
        resized = np.array(crop.resize((40, 30), Image.Resampling[interpolation.upper()]))
        expected = v1.Compose(ENDINGS[ending])(Image.fromarray(resized[:, :: -1 if flip else 1]))
        level = {"uint8": 1, "float32": 4 / 255, "float16": 1 / 255}[ending]
        errors = (image.float() - expected.float()).abs() / level
        assert image.dtype == expected.dtype
        # Pillow also rounds and clips between its two passes, which shows where a cubic filter overshoots.
        assert errors.mean() < 0.35
        assert errors.max() < 1.2 or (interpolation == "bicubic" and errors.quantile(0.97) < 1.2)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("ending", ["uint8", "float32"])
def test_the_kernel_is_like_pillow_when_run_on_the_host(interpolation, ending, tmp_path):
    view, rows = view_of(recipe(interpolation, ending)), np.arange(len(SIZES))
    fused, decisions = FusedResize.of(view), view.choose(np.array(SIZES), rows, (0,), [])
    sizes, crops = decisions.sizes[:2]
    areas = areas_in([each.ctypes.data for each in PICTURES], sizes, decisions.parameters[0]["start"], crops)
    table, result = fused.table(areas[::-1], decisions, rows[::-1]), fused.empty(len(rows), "cpu")
    is_cubic, sample_bytes, *terms = fused.settings(result)
    kernels_on_host(tmp_path).launch_resample_rgb8(
        30 * 40, len(rows), table.ctypes, is_cubic, sample_bytes, np.float32(terms).ctypes, result.numpy().ctypes
    )
    assert_like_pillow(result, PICTURES, decisions, interpolation, ending)


@pytest.mark.gpu
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_batch_of_mixed_formats_is_like_pillow(interpolation, ending, codec, tmp_path):
    files = [codec.encode(each, max_error=0) if n % 4 else datasets.as_file(each) for n, each in enumerate(PICTURES)]
    transform = recipe(interpolation, ending)
    [(images, _)] = Loader(datasets.write_images(tmp_path / "a.tar", files), 64, transform=transform, device="gpu")
    decisions = view_of(transform).choose(np.array(SIZES), np.arange(len(SIZES)), (0, 0, "transform"), [])
    assert_like_pillow(images.cpu(), PICTURES, decisions, interpolation, ending)


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize((8, 8))],
        [v1.RandomResizedCrop(8), v1.RandomVerticalFlip()],
        [v1.RandomResizedCrop(8), v1.ColorJitter(0.5)],
        [v1.RandomResizedCrop(8, interpolation=InterpolationMode.LANCZOS)],
        [v1.RandomResizedCrop(8, interpolation=InterpolationMode.NEAREST)],
        [v1.RandomApply([v1.RandomResizedCrop(8)])],
    ],
)
def test_other_recipes_are_left_to_dali(steps):
    assert FusedResize.of(view_of(v1.Compose([*steps, *FLOATS]))) is None
