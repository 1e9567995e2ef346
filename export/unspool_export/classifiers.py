"""Pretrained image classifiers from timm or Transformers, each with its own preprocessing."""

import importlib.util
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from unspool.common.errors import InputError, SetupError

_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
_BATCH = {"cpu": 16, "cuda": 256}


@dataclass(frozen=True)
class Framing:
    """How a picture becomes a network's input. The libraries' own code does the same, but holds the GIL."""

    resize: int | tuple[int, int]  # the shorter side, or height and width
    crop: tuple[int, int]
    filter: str
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, image: np.ndarray) -> Tensor:
        """H,W,3 uint8 to 3,H,W uint8."""
        sides, resize = image.shape[:2], self.resize
        size = [resize * side // min(sides) for side in sides] if isinstance(resize, int) else resize
        pixels = torch.from_numpy(np.require(image, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
        resized = functional.interpolate(pixels, size, mode=self.filter, antialias=True)[0]
        top, left = (round((have - want) / 2) for have, want in zip(resized.shape[1:], self.crop, strict=True))
        return resized[:, top : top + self.crop[0], left : left + self.crop[1]]

    def normalize(self, batch: Tensor) -> Tensor:
        mean, std = (torch.tensor(values, device=batch.device)[:, None, None] for values in (self.mean, self.std))
        return (batch / 255 - mean) / std


class Classifier:
    """`name` is a folder with a `config.json`, a model on the Hugging Face Hub, or one of timm's names."""

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self._device = torch.device("cuda" if device == "gpu" and torch.cuda.is_available() else "cpu")
        source, config = _find(name)
        try:
            is_timm = "architecture" in json.loads(config.read_bytes())
            network, self.framing, self._logits = (_from_timm if is_timm else _from_transformers)(source)
        except (InputError, SetupError):
            raise
        except Exception as error:  # Each library, and each of their readers, has its own errors.
            raise InputError(f"{name} cannot be loaded as an image classifier: {error}") from error
        self._network = network.eval().to(self._device, memory_format=torch.channels_last)

    @torch.inference_mode()
    def answers(self, framed: Sequence[Tensor]) -> Tensor:
        """The log probability of each class, N,classes, for the results of `framing`."""
        parts, on_gpu, size = [], self._device.type == "cuda", _BATCH[self._device.type]
        for start in range(0, len(framed), size):
            pixels = torch.stack([image.permute(1, 2, 0) for image in framed[start : start + size]])
            batch = self.framing.normalize(pixels.to(self._device).permute(0, 3, 1, 2))
            with torch.autocast("cuda", torch.float16, enabled=on_gpu):
                parts.append(self._logits(self._network(batch)))
        logits = torch.cat(parts).cpu().double()
        if not logits.isfinite().all():
            raise InputError(f"{self.name} gives answers that are not finite, perhaps only in FP16. Try --device cpu.")
        return logits.log_softmax(1)


_Loaded = tuple[Any, Framing, Callable[[Any], Tensor]]


def _find(name: str) -> tuple[Path | str, Path]:
    """A folder or a repository on the Hub, and its config. Each library then fetches only the files that it needs."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder, folder / "config.json"
    import huggingface_hub
    import timm

    try:
        repository = name if "/" in name else timm.models.get_pretrained_cfg_value(name, "hf_hub_id") or name
        return repository, Path(huggingface_hub.hf_hub_download(repository, "config.json"))
    except Exception as error:
        raise InputError(
            f"The classifier {name} is not a folder, and could not be downloaded ({type(error).__name__}). "
            "Give a folder with its config.json, or a name such as timm/resnet50.a1_in1k."
        ) from error


def _from_timm(source: Path | str) -> _Loaded:
    import timm

    network = timm.create_model(f"{'local-dir' if isinstance(source, Path) else 'hf-hub'}:{source}", pretrained=True)
    settings = timm.data.resolve_model_data_config(network)
    bands, height, width = settings["input_size"]
    resize: Any = tuple(int(side / settings["crop_pct"]) for side in (height, width))
    if settings["crop_mode"] != "squash":
        resize = resize[0]
    framing = Framing(resize, (height, width), settings["interpolation"], settings["mean"], settings["std"])
    if bands != 3 or not network.num_classes:
        raise ValueError("it does not turn RGB pictures into classes")
    _check(framing, timm.data.create_transform(**settings))
    return network, framing, lambda output: output


def _from_transformers(source: Path | str) -> _Loaded:
    if importlib.util.find_spec("transformers") is None:
        raise SetupError(f"{source} is a Transformers model. Run: pip install transformers")
    import transformers

    network, report = transformers.AutoModelForImageClassification.from_pretrained(
        source, output_loading_info=True, trust_remote_code=False
    )
    if report["missing_keys"]:
        raise ValueError(f"it has no weights for {min(report['missing_keys'])}, so it would answer at random")
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    size, shorter = processor.size, processor.size.get("shortest_edge")
    resize = shorter or (size["height"], size["width"])
    crop = (shorter, shorter) if shorter else resize
    if getattr(processor, "do_center_crop", False):
        crop = processor.crop_size["height"], processor.crop_size["width"]
    elif shorter and getattr(processor, "crop_pct", None):  # the rule of ConvNeXt's processor, which ResNet shares
        resize = int(shorter / processor.crop_pct) if shorter < 384 else crop
    framing = Framing(resize, crop, _FILTERS[processor.resample], processor.image_mean, processor.image_std)
    _check(framing, lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0])
    return network.float(), framing, lambda output: output.logits


def _check(framing: Framing, own: Callable[[Image.Image], Tensor]) -> None:
    """A preprocessing that `Framing` cannot express must not be passed over in silence."""
    blobs = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    picture = Image.fromarray(blobs).resize((480, 360), Image.Resampling.BICUBIC)
    ours, theirs = framing.normalize(framing(np.array(picture))), own(picture)
    if ours.shape != theirs.shape or (ours - theirs).abs().mean() * max(framing.std) > 2 / 255:
        raise ValueError("its preprocessing is more than a resize, a centre crop and a mean and deviation")
