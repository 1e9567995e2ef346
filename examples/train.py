"""Train a small classifier from a dataset made by `unspool pack`, or from class folders.

unspool pack photos/ packed/
python examples/train.py packed/
"""

import argparse

import torch
from torch import nn
from torchvision import transforms

from unspool.torch import Loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=64, help="of the crops, in pixels")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(args.size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    loader = Loader(args.data, args.batch_size, transform=transform, shuffle=True, device=args.device)
    if not loader.classes:
        parser.error(f"{args.data} has no class names. Give class folders, or a dataset packed from them.")

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(inputs, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.ReLU()) for inputs in (3, 32, 32)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, len(loader.classes)),
    ).to(loader.device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    for epoch in range(args.epochs):
        loader.set_epoch(epoch)
        total = torch.zeros((), device=loader.device)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(labels)
        print(f"epoch {epoch}: loss {total.item() / len(loader.dataset):.4f}")


if __name__ == "__main__":
    main()
