"""What the recording script and the tests must agree on."""

from pathlib import Path

RELEASE = "47d7d31"
RECORDED = Path(__file__).parent / "recorded"
PACK_OPTIONS = ("--samples-per-shard=4", "--device=cpu")


def loader(data, device="cpu"):
    from torchvision import transforms

    from unspool.torch import Loader

    steps = [transforms.RandomResizedCrop(24), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    return Loader(data, 3, transform=transforms.Compose(steps), shuffle=True, seed=5, num_workers=0, device=device)
