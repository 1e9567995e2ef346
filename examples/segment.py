"""Train a small segmentation network on 16-bit images with any number of bands.

unspool pack images/ packed/ --masks masks/ --max-error 0
python examples/segment.py packed/ --classes 5
"""

import argparse

import torch
from torch import nn
from torchvision.transforms import v2

from unspool.torch import Loader, PackedDataset

FIELDS = {"image": "image", "mask": "mask.png"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--classes", type=int, required=True, help="the masks hold ids below this")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=128, help="of the crops, in pixels")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    torch.manual_seed(0)
    dataset = PackedDataset(args.data, fields=FIELDS, keep_bands=True)
    seen, held_out = torch.utils.data.random_split(dataset, [0.8, 0.2])
    # Measurements seldom fill their 16 bits, so each band is normalized by what a few images hold.
    std, mean = torch.std_mean(torch.cat([dataset[n]["image"].float().flatten(1) for n in seen.indices[:8]], 1), 1)
    floats = [v2.ToDtype(torch.float32), v2.Normalize(mean.tolist(), std.clamp(min=1).tolist())]
    augment = v2.Compose([v2.RandomCrop(args.size), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), *floats])
    options = {"fields": FIELDS, "keep_bands": True, "device": args.device}
    training = Loader(args.data, args.batch_size, transform=augment, sampler=seen.indices, shuffle=True, **options)
    validation = Loader(args.data, 1, transform=v2.Compose(floats), sampler=held_out.indices, **options)

    model = nn.Sequential(
        nn.Conv2d(len(mean), 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, args.classes, 3, padding=1)
    ).to(training.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    for epoch in range(args.epochs):
        for batch in training:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["mask"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            shares = [(model(batch["image"]).argmax(1) == batch["mask"]).float().mean() for batch in validation]
        print(f"epoch {epoch}: held-out pixels right {torch.stack(shares).mean().item():.1%}")


if __name__ == "__main__":
    main()
