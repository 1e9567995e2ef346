"""Train a small classifier with timm's recipe, from a dataset made by `unspool pack` or from class folders.

unspool pack photos/ packed/
python examples/train.py packed/
"""

import argparse

import torch
from timm.data import create_transform
from torch import nn

from unspool.torch import Loader, PackedDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=64, help="of the crops, in pixels")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    torch.manual_seed(0)
    dataset = PackedDataset(args.data)
    if not dataset.classes:
        parser.error(f"{args.data} has no class names. Give class folders, or a dataset packed from them.")
    seen, held_out = torch.utils.data.random_split(dataset, [0.8, 0.2])
    recipe = create_transform(args.size, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25)
    training = Loader(
        args.data, args.batch_size, transform=recipe, sampler=seen.indices, shuffle=True, device=args.device
    )
    validation = Loader(
        args.data, args.batch_size, transform=create_transform(args.size), sampler=held_out.indices, device=args.device
    )

    model = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(inputs, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.ReLU()) for inputs in (3, 32, 32)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, len(dataset.classes)),
    ).to(training.device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    for epoch in range(args.epochs):
        training.set_epoch(epoch)
        total = torch.zeros((), device=training.device)
        for images, labels in training:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(labels)
        with torch.no_grad():
            right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in validation)
        print(f"epoch {epoch}: loss {total.item() / len(seen):.4f}, held-out accuracy {right / len(held_out):.1%}")


if __name__ == "__main__":
    main()
