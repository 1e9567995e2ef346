"""What `unspool pack` and `unspool.pack` can be asked for."""

from dataclasses import dataclass

from unspool.codec import Checkpoint, EncodeOptions
from unspool.common.errors import InputError
from unspool.loading.data.catalog import Location
from unspool.loading.order.schedule import whole_number

DEFAULT_QUALITY = 3.5  # for "vision": the lowest at which both measured classifiers lose under a point of top-1
PSNR_QUALITY = 3.0


@dataclass
class PackOptions:
    quality: float | None = None
    tune: str | None = None
    effort: int = 1
    max_error: int | None = None
    keep_bands: bool = False
    max_side: int | None = None
    samples_per_shard: int = 1000
    image_field: str = "image"
    label_field: str = "label"
    masks: Location | None = None
    coco: Location | None = None
    checkpoint: Location | None = None
    device: str = "auto"
    threads: int = 1
    job: int = 0
    jobs: int = 1

    def __post_init__(self) -> None:
        for name in ("samples_per_shard", "threads", *["max_side"] * (self.max_side is not None)):
            setattr(self, name, whole_number(name, getattr(self, name), 1))
        if self.max_error is not None and (self.quality is not None or self.tune is not None or self.effort != 1):
            raise InputError("max_error sets the fidelity itself, so it does not go with quality, tune or effort.")
        self.keep_bands = bool(self.keep_bands) or self.max_error is not None  # or the bound would not hold

    def encoding(self, checkpoint: Checkpoint, *, default_tune: str = "vision") -> EncodeOptions:
        if self.max_error is not None:
            return EncodeOptions(max_error=self.max_error)
        tunes = checkpoint.tunes
        tune = self.tune or (default_tune if default_tune in tunes else "psnr")
        default_quality = DEFAULT_QUALITY if tune == "vision" else PSNR_QUALITY
        encoding = EncodeOptions(default_quality if self.quality is None else self.quality, tune, self.effort)
        if tune not in tunes:
            raise InputError(f"These weights have no tune {tune!r}, only {' and '.join(map(repr, tunes))}.")
        return encoding
