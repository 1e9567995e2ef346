"""The public face of the codec."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from unspool.codec.batches import Regions, check_batch, plan_batch
from unspool.codec.format.bitstream import LATENT_PIXELS, Header
from unspool.codec.learned.backend import Backend, Synthesize, check_streams
from unspool.codec.learned.checkpoint import load_checkpoint
from unspool.codec.learned.encoder import Encoder, check_image
from unspool.codec.learned.planning.canvas import Page
from unspool.codec.learned.planning.plan import CANVAS_COLUMNS, Plan
from unspool.common.devices import Array, resolve_device, to_host
from unspool.common.errors import InputError
from unspool.common.sources import Source, source_name


class Codec:
    """The learned, lossy image codec. One instance may be shared by threads.

    Args:
        checkpoint: A folder made by `unspool-export`, or None for the shipped weights.
        device: "auto", "cpu" or "gpu". Images come back as NumPy arrays on the CPU, and as CuPy arrays on the GPU
            that is current now. Files are the same format on both.
        synthesize: Runs the synthesis graph somewhere else, such as in a Triton model.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str] | None = None,
        device: str = "auto",
        *,
        synthesize: Synthesize | None = None,
    ) -> None:
        self.device = resolve_device(device)
        self.checkpoint = load_checkpoint(checkpoint)
        self._backend: Backend
        if self.device == "gpu":
            from unspool.codec.learned.gpu import GpuBackend

            self._backend = GpuBackend(self.checkpoint, synthesize)
        else:
            from unspool.codec.learned.cpu import CpuBackend

            self._backend = CpuBackend(self.checkpoint, synthesize)
        self._encoder = Encoder(self.checkpoint, self._backend)

    def encode(self, image: Array, quality: float = 3) -> bytes:
        """Encode a uint8 or uint16 image, H,W or H,W,C, at a quality from 1.0 to 6.0."""
        return self.encode_batch([image], quality, ["The image"])[0]

    def encode_batch(
        self, images: Sequence[Array], quality: float = 3, names: Sequence[str] | None = None
    ) -> list[bytes]:
        """The files that `encode` gives, sooner on a GPU. `names` are for error messages."""
        check_batch(len(images), names=names)
        arrays = [self._as_array(image) for image in images]
        for index, array in enumerate(arrays):
            check_image(array, f"Image {index}" if names is None else names[index])
        with self._backend.active():
            return self._encoder.encode(arrays, quality)

    def _as_array(self, image: Array) -> Array:
        on_host, on_gpu = hasattr(image, "__array_interface__"), hasattr(image, "__cuda_array_interface__")
        return to_host(image) if on_host or (on_gpu and self.device == "cpu") else image

    def decode(self, data: Source, region: Sequence[int] | None = None) -> Array:
        """Decode a file, or only its (top, left, height, width), to the shape and type that went in."""
        return self.decode_batch([data], [region], [source_name(data)])[0]

    def decode_batch(
        self, sources: Sequence[Source], regions: Regions = None, names: Sequence[str] | None = None
    ) -> list[Array]:
        """Decode files of any sizes and qualities, each with an optional region and a name for error messages."""
        return self.decode_planned(plan_batch(self.checkpoint, sources, regions, names, self.device))

    def decode_planned(self, plans: Iterable[Plan]) -> list[Array]:
        """Decode what `plan_batch` made for this checkpoint and device."""
        with self._backend.active():
            decoded = self._backend.decode(plans)
        for faults, plan in decoded.faults:
            check_streams(faults, plan)
        return decoded.images

    def verify(self, source: Source, name: str | None = None) -> Header:
        """Check a file's structure, size, checksums and weights, without decoding it."""
        return self.checkpoint.verify(source, name)

    def expand(self, sources: Sequence[Source], regions: Regions = None) -> tuple[Array, Array]:
        """The first half of decoding: the synthesis graph's `latents` and `inside`, on one canvas."""
        plan, page = self._whole_canvas(sources, regions)
        with self._backend.active():
            symbols = self._backend.decode_tiles(plan)
            canvas = self._backend.gather(plan, symbols, page)
        check_streams(symbols.faults, plan)
        return canvas

    def assemble(self, sources: Sequence[Source], blocks: Array, regions: Regions = None) -> list[Array]:
        """The second half: the images in the synthesis graph's output for `expand(sources, regions)`."""
        plan, page = self._whole_canvas(sources, regions)
        if blocks.shape != (1, 2 * page.rows, 2 * page.columns, 192):
            raise InputError(f"blocks has shape {blocks.shape}, which does not belong to these files' canvas.")
        xp = self._backend.xp
        with self._backend.active():
            output = xp.empty(plan.output_size, np.uint8)
            self._backend.scatter(plan, page, xp.ascontiguousarray(xp.asarray(blocks), np.float16), output)
            return self._backend.views(plan, output)

    def _whole_canvas(self, sources: Sequence[Source], regions: Regions) -> tuple[Plan, Page]:
        plans = list(plan_batch(self.checkpoint, sources, regions))
        if not plans:
            raise InputError("There are no files; give at least one.")
        [page] = self._backend.pages(plans[0], single=True)
        if page.rows > self.checkpoint.canvas_rows and self.device == "gpu":
            raise InputError(
                f"The image is too large to synthesize in one step: it needs a canvas {page.rows * LATENT_PIXELS:,} "
                f"pixels tall, and the limit is {self.checkpoint.canvas_rows * LATENT_PIXELS:,} by "
                f"{CANVAS_COLUMNS * LATENT_PIXELS:,} for all bands together. Use compress and decompress instead."
            )
        return plans[0], page
