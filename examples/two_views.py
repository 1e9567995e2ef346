"""Learn without labels, as SimCLR does: each of an image's two views must find the other in the batch.

unspool pack photos/ packed/
python examples/two_views.py packed/
"""

import argparse

import torch
from torch import nn
from torchvision.transforms import v2

from unspool.torch import Loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--size", type=int, default=64, help="of the crops, in pixels")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    view = v2.Compose(
        [
            v2.RandomResizedCrop(args.size, (0.4, 1)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(args.size // 20 * 2 + 3)], 0.5),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5], [0.25]),
        ]
    )
    loader = Loader(args.data, args.batch_size, views=[view, view], shuffle=True, device=args.device)

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(inputs, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()) for inputs in (3, 32, 32)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 32),
    ).to(loader.device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)

    for epoch in range(args.epochs):
        found = torch.zeros((), device=loader.device)
        for views, _ in loader:
            first, second = nn.functional.normalize(model(torch.cat(views))).chunk(2)
            similarity, partners = first @ second.T / 0.2, torch.arange(len(first), device=loader.device)
            loss = sum(nn.functional.cross_entropy(logits, partners) for logits in (similarity, similarity.T))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found += (similarity.argmax(1) == partners).sum()
        print(f"epoch {epoch}: views that found their partner {found.item() / len(loader.dataset):.1%}")


if __name__ == "__main__":
    main()
