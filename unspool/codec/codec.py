"""The public face of the codec."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unspool.codec.backends import Backends
from unspool.codec.batches import EXACT, Pages, Regions, Routed, check_batch, plan_batch, verify_file
from unspool.codec.exact.encoder import encode_exactly
from unspool.codec.format.bitstream import Header, write
from unspool.codec.format.metadata import TAGS_CHUNK, pack_tags
from unspool.codec.learned.backend import Backend, Synthesize, check_streams
from unspool.codec.learned.checkpoint import load_checkpoint
from unspool.codec.nodata import MASK_CHUNK, hide_nodata
from unspool.codec.options import EncodeOptions, is_whole
from unspool.common.band_meaning import BandMeaning, Tags
from unspool.common.devices import Array, resolve_device, to_host
from unspool.common.errors import InputError
from unspool.common.sources import Source, source_name


class Codec:
    """Encodes and decodes `.nic` files. Threads may share an instance, and on the CPU so may forked processes.

    Args:
        checkpoint: A folder made by `unspool-export`, or None for the shipped weights. It encodes. Files of any
            shipped weights, and files with an error bound, decode whichever it is.
        device: "auto", "cpu" or "gpu". Images come back as NumPy arrays on the CPU, and as CuPy arrays on the GPU
            that is current now. Files are the same format on both.
        synthesize: Runs this checkpoint's synthesis graph somewhere else, such as in a Triton model.
    """

    _is_urgent = True

    def __init__(
        self,
        checkpoint: str | os.PathLike[str] | None = None,
        device: str = "auto",
        *,
        synthesize: Synthesize | None = None,
    ) -> None:
        self.device = resolve_device(device)
        self.checkpoint = load_checkpoint(checkpoint)
        self._backends = Backends(self.checkpoint, self.device, synthesize, urgent=self._is_urgent)

    @property
    def _backend(self) -> Backend:
        return self._backends.learned(self.checkpoint.identity)

    def encode(
        self,
        image: Array,
        quality: float = 3,
        tune: str = "psnr",
        effort: int = 1,
        max_error: int | None = None,
        *,
        nodata: int | None = None,
        meaning: BandMeaning | None = None,
        tags: Tags | None = None,
    ) -> bytes:
        """Encode an image with the learned, lossy method, or with the exact method if `max_error` is given.

        Args:
            image: uint8 or uint16, H,W or H,W,C. The exact method also takes int16, and stacks of pages, P,H,W,C.
            quality: From 1.0 to 6.0.
            tune: "psnr" spends bytes on what people see, and "vision" on what models see.
            effort: From 1 to 3. More takes longer to encode and gives smaller files, which decode as fast.
            max_error: No sample comes back further off than this, so 0 is lossless. The three above then do not apply.
            nodata: Samples of this value keep it, and no others get it.
            meaning: What the bands mean, if their number and type would mislead.
            tags: The source's metadata, which `read_tags` gives back.
        """
        return self.encode_batch(
            [image], quality, ["The image"],
            tune=tune, effort=effort, max_error=max_error, nodata=[nodata], meanings=[meaning], tags=[tags],
        )[0]  # fmt: skip

    def encode_batch(
        self,
        images: Sequence[Array],
        quality: float = 3,
        names: Sequence[str] | None = None,
        *,
        tune: str = "psnr",
        effort: int = 1,
        max_error: int | None = None,
        nodata: Sequence[int | None] | None = None,
        meanings: Sequence[BandMeaning | None] | None = None,
        tags: Sequence[Tags | None] | None = None,
    ) -> list[bytes]:
        """The files that `encode` gives, sooner on a GPU. `names` are for error messages."""
        options, blanks = EncodeOptions(quality, tune, effort, max_error), [None] * len(images)
        check_batch(len(images), names=names, nodata=nodata, meanings=meanings, tags=tags)
        names = [f"Image {index}" for index in range(len(images))] if names is None else names
        arrays = [self._as_array(image) for image in images]
        fields: list[dict[str, Any]] = []
        for array, name, value, meaning in zip(
            arrays, names, blanks if nodata is None else nodata, meanings or blanks, strict=True
        ):
            options.check_image(array, name)
            fields.append(
                {"nodata": _checked_nodata(value, array, name), "meaning": _checked_meaning(meaning, array, name)}
            )
        chunks = [
            [(TAGS_CHUNK, pack_tags(own, name))] if own else [] for own, name in zip(tags or blanks, names, strict=True)
        ]
        with self._backends.selected():
            coded = self._encode(arrays, options, [own["nodata"] for own in fields], chunks)
        return [
            write(header._replace(**own), tiles, extra)
            for (header, tiles), own, extra in zip(coded, fields, chunks, strict=True)
        ]

    def _encode(
        self, arrays: list[Array], options: EncodeOptions, nodata: list[Any], chunks: list[list[tuple[bytes, bytes]]]
    ) -> Sequence[tuple[Header, Sequence[bytes | memoryview]]]:
        """Each image's header and tiles. Adds to its `chunks`."""
        if options.max_error is not None:
            coder, bound = self._backends.exact(), int(options.max_error)
            return [encode_exactly(coder, array, bound, value) for array, value in zip(arrays, nodata, strict=True)]
        for index, value in enumerate(nodata):
            if value is not None:
                arrays[index], mask = hide_nodata(arrays[index], value)
                chunks[index] += [(MASK_CHUNK, mask)] if mask else []
        with self._backend.active():
            return self._backends.encoder().encode(arrays, options.quality, options.tune, int(options.effort))

    def _as_array(self, image: Array) -> Array:
        on_host, on_gpu = hasattr(image, "__array_interface__"), hasattr(image, "__cuda_array_interface__")
        return to_host(image) if on_host or (on_gpu and self.device == "cpu") else image

    def decode(self, data: Source, region: Sequence[int] | None = None, *, page: int | None = None) -> Array:
        """Decode a file to the shape and type that went in, or only a (top, left, height, width) or a stack's page."""
        return self.decode_batch([data], [region], [source_name(data)], pages=[page])[0]

    def decode_batch(
        self,
        sources: Sequence[Source],
        regions: Regions = None,
        names: Sequence[str] | None = None,
        *,
        pages: Pages = None,
    ) -> list[Array]:
        """Decode files of any sizes and kinds, each with an optional region, page and name for error messages."""
        return self._decode(plan_batch(self.checkpoint, sources, regions, names, self.device, pages=pages))

    def _decode(self, plans: Iterable[Routed]) -> list[Array]:
        images: list[Array] = []
        done: list[Routed] = []

        def taken(routed: Routed) -> object:
            done.append(routed)
            return routed.plan

        with self._backends.selected():
            for route, group in itertools.groupby(plans, lambda routed: routed.route):
                images += self._decode_route(route, map(taken, group))
            if len({routed.route for routed in done}) > 1:
                places = [place for routed in done for place in routed.places]
                images = [images[index] for index in np.argsort(places)]
            masks = [pair for routed in done for pair in routed.masks.items()]
            for place, mask in masks:
                mask.restore(images[place])
            if masks:
                self._backends.synchronize()
        return images

    def _decode_route(self, route: str, plans: Iterable[Any]) -> list[Array]:
        if route == EXACT:
            return [image for plan in plans for image in self._backends.exact().decode(plan)]
        backend = self._backends.learned(route)
        with backend.active():
            decoded = backend.decode(plans)
        for faults, plan in decoded.faults:
            check_streams(faults, plan)
        return decoded.images

    def verify(self, source: Source, name: str | None = None) -> Header:
        """Check a file's structure, size, checksums and weights, without decoding it."""
        return verify_file(self.checkpoint, source, name)


def _checked_nodata(nodata: Any, image: Array, name: str) -> int | None:
    if nodata is None:
        return None
    held = np.iinfo(image.dtype)
    # rasterio gives it as a float.
    if (
        not (is_whole(nodata) or (isinstance(nodata, float) and nodata.is_integer()))
        or not held.min <= nodata <= held.max
    ):
        raise InputError(f"{name}: nodata is {nodata!r}; give a whole number from {held.min} to {held.max}, or None.")
    return int(nodata)


def _checked_meaning(meaning: BandMeaning | None, image: Array, name: str) -> BandMeaning:
    bands = image.shape[-1] if image.ndim > 2 else 1
    if meaning is None:
        return BandMeaning.assumed(bands, image.dtype.newbyteorder("="))
    if not isinstance(meaning, BandMeaning):
        raise InputError(f"{name}: meaning is {meaning!r}; give an unspool.codec.BandMeaning, or None.")
    try:
        meaning.check(bands)
    except ValueError as error:
        raise InputError(f"{name}: {error}. Give a meaning that fits its bands.") from None
    return meaning
