"""DALI's decoder, set to give Pillow's pixels, and the pipelines that feed the fused resize from it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode

from unspool.common.cores import core_count
from unspool.common.devices import array_module
from unspool.loading.order.batches import Refused
from unspool.loading.runtime.fused_resize import areas_in
from unspool.loading.runtime.preparation import FileGroup


class DecoderError(RuntimeError):
    """Files that passed their checks could not be decoded. `refused` has the codec's failed calls."""

    def __init__(self, message: str, refused: Refused) -> None:
        super().__init__(message)
        self.refused = refused


class Decoding(NamedTuple):
    smooths: bool  # chroma, as Pillow does
    hardware_load: float
    threads: int


WHOLE = Decoding(True, 0.65, 8)  # The hardware is slow on whole files, so the CPU helps more.
UNSMOOTHED = Decoding(False, 0.9, 8)
BESIDE_UNSMOOTHED = Decoding(True, 0.0, 8)  # Those keep the hardware busy.


def decode_files(decoding: Decoding, *, on_gpu: bool, cropped: bool) -> DataNode:
    """From the inputs `images` and, if `cropped`, `start` and `shape`."""
    files = fn.external_source(name="images", no_copy=True)
    options: dict[str, Any] = {"adjust_orientation": False, "jpeg_fancy_upsampling": decoding.smooths}
    if on_gpu:
        options |= {"device": "mixed", "hw_decoder_load": decoding.hardware_load, "affine": False}
    if not cropped:
        return fn.decoders.image(files, **options)
    start, shape = fn.external_source(name="start"), fn.external_source(name="shape")
    if on_gpu and decoding.smooths:
        # nvJPEG before 13.2 cannot smooth chroma in a region as Pillow does. Asked for both, nvImageCodec prints a
        # warning for each file and decodes it on the CPU.
        return fn.slice(fn.decoders.image(files, **options), start=start, shape=shape, axes=(0, 1))
    return fn.decoders.image_slice(files, start, shape, axis_names="HW", **options)


@contextmanager
def decoder_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "decoders." in str(error):  # DALI has no error types; a test fails if this text changes
            raise DecoderError(str(error), {}) from error
        raise


class SharedDecoders:
    """All threads share one pipeline of each kind, and hold it only until its work is queued on the GPU."""

    def __init__(self, batch_size: int, gpu: int, building: threading.Lock) -> None:
        self._batch_size, self._gpu, self._building = batch_size, gpu, building
        self._turns = {decoding: threading.Lock() for decoding in (WHOLE, UNSMOOTHED, BESIDE_UNSMOOTHED)}
        self._built: dict[Decoding, Pipeline] = {}

    def crops(self, group: FileGroup, sizes: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        """Each file's crop as `areas_in` gives it, on CuPy's current stream, and the owners of that memory."""
        assert group.regions is not None
        files, (starts, crops), plain = group.files(), np.hsplit(group.regions, 2), group.needs_no_smoothing
        # Decoding only the crop is faster, but a second call repays itself only if most files allow that.
        parts = {UNSMOOTHED: plain, BESIDE_UNSMOOTHED: ~plain} if plain.mean() > 0.5 else {WHOLE: np.ones_like(plain)}
        areas, owners = np.empty((len(files), 4), np.int64), []
        for decoding, chosen in parts.items():
            if not chosen.any():
                continue
            regions = {} if decoding.smooths else {"start": starts[chosen], "shape": crops[chosen]}
            decoded = self._run(decoding, [files[row] for row in np.flatnonzero(chosen)], regions)
            extents, corners = (sizes, starts) if decoding.smooths else (crops, np.zeros_like(starts))
            if not np.array_equal(np.array(decoded.shape())[:, :2], extents[chosen]):
                raise DecoderError("A file is not of the size that its header states.", {})
            addresses = [decoded[row].data_ptr() for row in range(len(decoded))]
            areas[chosen] = areas_in(addresses, extents[chosen], corners[chosen], crops[chosen])
            owners.append(decoded)
        return areas, owners

    def _run(self, decoding: Decoding, files: list[np.ndarray], regions: dict[str, np.ndarray]) -> Any:
        with self._turns[decoding], decoder_errors():
            # Taken out while it runs, because a pipeline that has failed cannot be used again.
            pipeline = self._built.pop(decoding, None) or self._build(decoding)
            (decoded,) = pipeline.run(array_module("gpu").cuda.get_current_stream().ptr, images=files, **regions)
            self._built[decoding] = pipeline
        return decoded

    def _build(self, decoding: Decoding) -> Pipeline:
        threads = core_count(decoding.threads)
        pipeline = Pipeline(self._batch_size, threads, self._gpu, prefetch_queue_depth=1, exec_dynamic=True)
        with self._building, pipeline:
            pipeline.set_outputs(decode_files(decoding, on_gpu=True, cropped=not decoding.smooths))
        return pipeline
