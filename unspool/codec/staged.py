"""The codec with its seams showing, for the loader and the server, which run the stages of decoding apart."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unspool.codec.batches import Pages, Regions, Routed, plan_batch, plan_together
from unspool.codec.codec import Codec
from unspool.codec.exact.plan import ExactPlan
from unspool.codec.format.bitstream import LATENT_PIXELS, parse
from unspool.codec.learned.backend import check_streams
from unspool.codec.learned.planning.canvas import Sheet
from unspool.codec.learned.planning.plan import CANVAS_COLUMNS, Plan
from unspool.codec.nodata import mask_of
from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.common.sources import Source, changed, check_region, source_name


def decodes_into_tensors(codec: Codec) -> bool:
    return hasattr(codec._backends.exact(), "decode_into")


def decode_into_tensors(
    codec: Codec,
    sources: Sequence[Source],
    regions: Regions,
    names: Sequence[str],
    pages: Pages,
    targets: Sequence[Array],
    terms: Sequence[np.ndarray],
) -> None:
    """Decode exact files straight to float32 C,H,W targets, as (sample / white - mean) / std with those `terms`."""
    routed = next(plan_batch(codec.checkpoint, sources, regions, names, codec.device, pages=pages))
    shapes = dict(zip(routed.places, routed.plan.images, strict=True)) if isinstance(routed.plan, ExactPlan) else {}
    for place, (target, name) in enumerate(zip(targets, names, strict=True)):
        if (
            place not in shapes
            or (*shapes[place][0], 1)[:3] != (*target.shape[1:], len(target))
            or len(shapes[place][0]) > 3
        ):
            raise changed(name)
    coder: Any = codec._backends.exact()
    with codec._backends.selected():
        coder.decode_into(routed.plan, targets, terms)


class StagedCodec(Codec):
    def decode_planned(self, plans: Iterable[Routed]) -> list[Array]:
        """Decode what one call of `plan_batch` made for this checkpoint and device, in the order of its files."""
        return self._decode(plans)

    def drop_encoder_buffers(self) -> None:
        """They take 50 MB of a GPU, and the next call makes them again in milliseconds."""
        if drop := getattr(self._backend, "drop_buffers", None):
            with self._backend.active():
                drop()

    def expand(self, sources: Sequence[Source], regions: Regions = None) -> tuple[Array, Array]:
        """The first half of decoding: the synthesis graph's `latents` and `inside`, on one canvas."""
        plan, sheet = self._whole_canvas(sources, regions)
        with self._backend.active():
            symbols = self._backend.decode_tiles(plan)
            canvas = self._backend.gather(plan, symbols, sheet)
        check_streams(symbols.faults, plan)
        return canvas

    def assemble(self, sources: Sequence[Source], blocks: Array, regions: Regions = None) -> list[Array]:
        """The second half: the images in the synthesis graph's output for `expand(sources, regions)`."""
        plan, sheet = self._whole_canvas(sources, regions)
        if blocks.shape != (1, 2 * sheet.rows, 2 * sheet.columns, 192):
            raise InputError(f"blocks has shape {blocks.shape}, which does not belong to these files' canvas.")
        xp = self._backend.xp
        with self._backend.active():
            output = xp.empty(plan.output_size, np.uint8)
            self._backend.scatter(plan, sheet, xp.ascontiguousarray(xp.asarray(blocks), np.float16), output)
            images = self._backend.views(plan, output)
            for image, source, region in zip(images, sources, regions or [None] * len(images), strict=True):
                stream = parse(source, name := source_name(source))
                if (header := stream.header).nodata is not None:
                    mask_of(stream, header.nodata, check_region(region, header.height, header.width, name)).restore(
                        image
                    )
            return images

    def _whole_canvas(self, sources: Sequence[Source], regions: Regions) -> tuple[Plan, Sheet]:
        plan = plan_together(self.checkpoint, sources, regions)
        [sheet] = self._backend.sheets(plan, single=True)
        if sheet.rows > self.checkpoint.canvas_rows and self.device == "gpu":
            raise InputError(
                f"The image is too large to synthesize in one step: it needs a canvas {sheet.rows * LATENT_PIXELS:,} "
                f"pixels tall, and the limit is {self.checkpoint.canvas_rows * LATENT_PIXELS:,} by "
                f"{CANVAS_COLUMNS * LATENT_PIXELS:,} for all bands together. Use compress and decompress instead."
            )
        return plan, sheet
