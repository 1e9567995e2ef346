"""Training images held on the device, and random crops of them."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from unspool.codec.learned.analysis.planes import band_groups, unit_plane, value_ranges
from unspool.common.errors import InputError
from unspool_export.folders import image_files, readable_image
from unspool_export.graphics import random_graphic
from unspool_export.layers import fold

GRAPHICS_SHARE = 0.035
LOADING_THREADS = 16


def _shrunk(plane: Tensor, factor: float) -> Tensor:
    size = [max(1, round(side / factor)) for side in plane.shape[:2]]
    small = functional.interpolate(plane.permute(2, 0, 1)[None], size, mode="bicubic", antialias=True)
    return small[0].permute(1, 2, 0).clamp(-0.5, 0.5)


def _planes(path: Path, crop: int, halve_jpegs: bool) -> list[Tensor]:
    """The file's band groups as the encoder would see them, at full size and at smaller sizes that hold a crop."""
    image = readable_image(path)
    if image is None:
        return []
    image = np.atleast_3d(image)
    ranges, planes = value_ranges(image), []
    for bands in band_groups(image.shape[2]):
        plane = torch.from_numpy(unit_plane(image, bands, ranges))
        if halve_jpegs and path.suffix.lower() in (".jpg", ".jpeg"):
            plane = _shrunk(plane, 2)
        missing = [(0, max(0, crop - side)) for side in plane.shape[:2]]
        planes.append(torch.from_numpy(np.pad(plane.numpy(), [*missing, (0, 0)], "symmetric")).half())
        planes += [_shrunk(plane, factor).half() for factor in (1.5, 2.5) if min(plane.shape[:2]) >= factor * crop]
    return planes


def _interest(plane: Tensor) -> float:
    """How often to sample a plane. Neither a few huge pictures nor empty skies should fill the batches."""
    sample = plane[:: max(1, len(plane) // 64)].float()
    detail = (sample[:, 1:] - sample[:, :-1]).abs().mean().item()
    return (plane.numel() * (detail + 0.002)) ** 0.5


def load_images(folder: Path, crop: int, *, megapixels: float, halve_jpegs: bool) -> list[list[Tensor]]:
    """Each readable file's planes, in a shuffled order that is the same every time."""
    paths = image_files(folder)
    np.random.default_rng(0).shuffle(paths)  # type: ignore[arg-type]
    images: list[list[Tensor]] = []
    pixels = 0
    with ThreadPoolExecutor(LOADING_THREADS) as pool, tqdm(total=len(paths), desc="loading", disable=None) as bar:
        for start in range(0, len(paths), 4 * LOADING_THREADS):
            if pixels > megapixels * 1e6:
                print(f"Using {start} of {len(paths)} files; raise --megapixels for more.", file=sys.stderr)
                break
            for found in pool.map(lambda path: _planes(path, crop, halve_jpegs), paths[start:][: 4 * LOADING_THREADS]):
                images += [found] if found else []
                pixels += sum(plane.numel() // 3 for plane in found)
                bar.update()
    if not images:
        raise InputError(f"{folder} holds no readable image. Give a folder of PNG, JPEG or TIFF files.")
    return images


class Crops:
    def __init__(self, images: list[list[Tensor]], size: int, device: torch.device, *, graphics: int) -> None:
        """`graphics` is how many generated pictures to add. Together they get a small share of the crops."""
        random, planes = np.random.default_rng(0), [plane for image in images for plane in image]
        chances = np.array([_interest(plane) for plane in planes])
        chances = np.append(chances, [chances.sum() * GRAPHICS_SHARE / graphics for _ in range(graphics)])
        planes += [torch.from_numpy(random_graphic(random, size + 32) / 255 - 0.5).half() for _ in range(graphics)]
        sides = torch.tensor([plane.shape[:2] for plane in planes])
        self.size = size
        self.pixels = torch.cat([plane.reshape(-1, 3).to(device) for plane in planes])
        self.sides = sides.to(device)
        self.starts = (sides.prod(1).cumsum(0) - sides.prod(1)).to(device)
        self.cumulative_chances = torch.from_numpy(chances.cumsum()[:-1] / chances.sum()).float().to(device)

    def sample(self, count: int) -> Tensor:
        """Random crops as blocks, flipped, turned and recoloured. Nothing here waits for the device."""
        device = self.pixels.device
        dice = torch.rand(14, count, device=device)
        plane = torch.searchsorted(self.cumulative_chances, dice[0])
        sides = self.sides[plane].T
        corner = (dice[1:3] * (sides - self.size + 0.999)).long()
        corner = torch.where(dice[12] < 0.2, corner // 16 * 16, corner)  # Drawings and old JPEGs line up with blocks.
        along = torch.arange(self.size, device=device)
        rows, columns = corner[..., None] + torch.where(dice[3:5, :, None] < 0.5, along, self.size - 1 - along)
        rows = self.starts[plane, None] + rows * sides[1, :, None]
        turned = dice[5, :, None] < 0.5
        index = torch.where(turned, columns, rows)[:, :, None] + torch.where(turned, rows, columns)[:, None, :]
        pixels = self.pixels[index].float()

        gray, swapped, unrelated, graded = dice[6:10, :, None, None, None]
        pixels = torch.where(swapped < 0.1, pixels.flip(3), pixels)
        # Microscopy and satellite bands can have nothing in common.
        mixed = torch.stack([pixels[..., 0], pixels[..., 1].flip(1), pixels[..., 2].flip(2)], 3)
        pixels = torch.where(unrelated < 0.01, mixed, pixels)
        vivid, brightness = dice[13, :, None, None, None], pixels.mean(3, keepdim=True)
        pixels = torch.where(vivid < 0.05, brightness + (pixels - brightness) * (1.3 + 40 * vivid), pixels)
        gain = 0.75 + 0.5 * dice[10, :, None, None, None] + 0.1 * torch.rand(count, 1, 1, 3, device=device)
        pixels = torch.where(graded < 0.6, (pixels + 0.5) * gain - 0.55 + 0.1 * dice[11, :, None, None, None], pixels)
        pixels = torch.where(gray < 0.05, pixels.mean(3, keepdim=True), pixels)
        return fold(pixels.clamp(-0.5, 0.5).permute(0, 3, 1, 2), 8)
