"""The feature loss: how differently a pretrained network sees a decoded image and its original.

Each crop is shown to it at a random place and size. What holds however it is shown is more likely to hold for other
networks too than a pattern that fools this one.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspool.common.errors import SetupError
from unspool_export.layers import unfold

NETWORK = "timm/resnet18.a1_in1k"
# For its four stages: their distances at a middle quality of tune="psnr", and how much each counts relative to that.
USUAL_DISTANCES, STAGE_SHARES = (0.015, 0.033, 0.041, 0.17), (0.15, 0.25, 0.35, 0.25)
VIEW_SIDE = 224
LARGEST_SHRINKING = 2.0
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _resampling(shrinking: Tensor, side: int) -> Tensor:
    """For each crop, a matrix that shrinks one axis from a random start. It wraps round, so all pixels count alike."""
    shrinking = shrinking[:, None, None]
    centres = torch.arange(VIEW_SIDE, device=shrinking.device)[:, None] * shrinking + side * torch.rand_like(shrinking)
    apart = ((torch.arange(side, device=shrinking.device) - centres + side / 2) % side - side / 2).abs() / shrinking
    near, far = (1.5 * apart - 2.5) * apart**2 + 1, ((-0.5 * apart + 2.5) * apart - 4) * apart + 2
    bicubic = torch.where(apart < 1, near, far) * (apart < 2)
    return bicubic / bicubic.sum(2, keepdim=True)


class FeatureDistance(nn.Module):
    def __init__(self, device: torch.device) -> None:
        import timm

        super().__init__()
        try:
            self.network = timm.create_model(f"hf-hub:{NETWORK}", pretrained=True, features_only=True)
        except OSError as error:
            raise SetupError(f"The feature loss needs {NETWORK} from the Hugging Face Hub: {error}") from error
        self.mean, self.deviation = (torch.tensor(part, device=device).view(3, 1, 1) for part in (MEAN, DEVIATION))
        self.stage_weights = torch.tensor(STAGE_SHARES, device=device) / torch.tensor(USUAL_DISTANCES, device=device)
        self.to(device, memory_format=torch.channels_last).requires_grad_(False).eval()  # type: ignore[call-overload]

    def _features(self, blocks: Tensor, down: Tensor, across: Tensor) -> list[Tensor]:
        """Each stage's, of unit length at every position."""
        with torch.autocast("cuda", torch.float16, enabled=blocks.is_cuda, cache_enabled=False):
            pixels = down[:, None] @ unfold(blocks.clamp(-0.5, 0.5), 8) @ across[:, None].mT
            view = ((pixels + 0.5 - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
            return [functional.normalize(stage.float(), eps=1e-3) for stage in self.network(view)[1:]]

    def forward(self, originals: Tensor, decoded: Tensor) -> Tensor:
        shrinking = (torch.rand(len(originals), device=originals.device) * math.log(LARGEST_SHRINKING)).exp()
        matrices = [_resampling(shrinking, 8 * side) for side in originals.shape[2:]]
        pairs = zip(self._features(originals, *matrices), self._features(decoded, *matrices), strict=True)
        distances = [(first - second).square().sum(1).mean((1, 2)) for first, second in pairs]
        return (torch.stack(distances, 1) * self.stage_weights).sum(1)
