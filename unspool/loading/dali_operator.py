"""The codec as an operator in a DALI pipeline."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType, DALIImageType

from unspool.codec import Codec, load_checkpoint, read_header
from unspool.common.band_meaning import BandMeaning
from unspool.common.devices import Array, Device, array_module
from unspool.common.errors import InputError, SetupError
from unspool.common.forks import HomeProcess
from unspool.images import LossNotice, rgb8_losses
from unspool.images.colours import LUMA_WEIGHTS, colour_losses, shown_colours
from unspool.loading.data.catalog import Location
from unspool.loading.fields.images import refuse_stack
from unspool.loading.fields.shared_codec import shared_codec
from unspool.loading.runtime.cuda_streams import side_stream

# BT.601 with studio range, as DALI has it: rows are Y, Cb and Cr, and the last column is the offset.
_YCBCR = np.array([[65.481, 128.553, 24.966, 16], [-37.797, -74.203, 112, 128], [112, -93.786, -18.214, 128]]) / 255
_SAMPLE_TYPES = {
    DALIDataType.UINT8: np.uint8,
    DALIDataType.UINT16: np.uint16,
    DALIDataType.INT8: np.int8,
    DALIDataType.INT16: np.int16,
    DALIDataType.FLOAT16: np.float16,
    DALIDataType.FLOAT: np.float32,
}

# DALI holds one lock for the whole process while a Python operator runs, and a fork can copy it held.
_have_run: "weakref.WeakKeyDictionary[_NicFunction, HomeProcess]" = weakref.WeakKeyDictionary()


def neural_codec(
    encoded: DataNode,
    checkpoint: Location | None = None,
    device: str = "auto",
    *,
    dtype: DALIDataType = DALIDataType.UINT8,
    output_type: DALIImageType = DALIImageType.RGB,
    region: DataNode | Sequence[int] | None = None,
    name: str | None = None,
) -> DataNode:
    """Decode a batch of `.nic` files to H,W,C images, in place of `fn.decoders.image`.

    Args:
        encoded: The files' bytes, on the CPU.
        checkpoint: The codec's folder. None is the shipped codec.
        device: "cpu", or "gpu" or its DALI name "mixed". "auto" is the GPU if the pipeline was given a `device_id`.
        dtype: Values are scaled to the type's range, which is 0 to 1 for floats.
        output_type: RGB, BGR, GRAY, YCbCr, or ANY_DATA for the bands as they are stored.
        region: `(top, left, height, width)` in pixels: four integers, or a CPU node that has them for each sample.
    """
    pipeline = Pipeline.current()
    if pipeline is None:
        raise InputError("neural_codec was called outside a pipeline. Call it in a @pipeline_def, or use Codec.")
    if device not in ("auto", "cpu", "gpu", "mixed"):
        raise InputError(f'device is {device!r}; use "auto", "cpu", "gpu" or "mixed".')
    if dtype not in _SAMPLE_TYPES:
        raise InputError(f"dtype is {dtype}; use one of {', '.join(kind.name for kind in _SAMPLE_TYPES)}.")
    if not isinstance(output_type, DALIImageType):
        raise InputError(f"output_type is {output_type}; use RGB, BGR, GRAY, YCbCr or ANY_DATA.")
    inputs = [encoded]
    if region is not None:
        inputs.append(region if isinstance(region, DataNode) else types.Constant(np.asarray(region), device="cpu"))
    if any(getattr(node, "device", None) != "cpu" for node in inputs):
        raise InputError('neural_codec takes `encoded` and `region` on the CPU. Use device="mixed" instead of .gpu().')
    load_checkpoint(checkpoint)
    if not all(home.is_current for home in list(_have_run.values())):
        raise SetupError(
            "This process was forked while its parent had a running pipeline with neural_codec, whose lock DALI never "
            "releases here. Delete that pipeline before forking, or use the spawn start method."
        )

    on_gpu = device != "cpu" and (device != "auto" or pipeline.device_id is not None)
    decoder = _NicFunction(
        checkpoint, "gpu" if on_gpu else "cpu", pipeline.device_id, _SAMPLE_TYPES[dtype], output_type
    )
    options: dict[str, Any] = {"batch_processing": True, "output_layouts": "HWC", "name": name}
    if not on_gpu:
        return fn.python_function(*inputs, function=decoder.decode, **options)
    # A GPU function gets only GPU inputs, but the codec parses on the host. So a CPU function sets the bytes aside,
    # and all that passes through DALI is a token that makes the GPU function run after it.
    token = fn.python_function(*inputs, function=decoder.set_aside, batch_processing=True)
    return fn.dl_tensor_python_function(
        token.gpu(), function=decoder.decode_next, device="gpu", synchronize_stream=True, **options
    )


def register() -> None:
    """Make `neural_codec` available as `fn.decoders.neural_codec`."""
    fn.decoders.neural_codec = neural_codec  # type: ignore[attr-defined]


class _NicFunction:
    def __init__(
        self, checkpoint: Location | None, device: Device, device_id: int | None, dtype: type, output_type: Any
    ) -> None:
        self._checkpoint, self._device, self._device_id = checkpoint, device, device_id
        self._dtype: np.dtype = np.dtype(dtype)
        self._output_type = output_type
        self._codec: Codec | None = None  # made late: DALI refuses to fork its workers once CUDA has started
        self._waiting: deque[list[list[np.ndarray]]] = deque()
        self._being_copied: list[Array] = []
        self._notice = LossNotice("To keep them, pass output_type=ANY_DATA and the stored dtype to neural_codec.")

    def decode(self, files: list[np.ndarray], regions: list[np.ndarray] | None = None) -> list[Array]:
        _have_run[self] = HomeProcess()
        self._codec = self._codec or shared_codec(self._checkpoint, self._device)
        names = [f"sample {index} of the batch" for index in range(len(files))]
        headers = [read_header(file, name) for file, name in zip(files, names, strict=True)]
        for header, name in zip(headers, names, strict=True):
            refuse_stack(header, name)
        images = self._codec.decode_batch(files, None if regions is None else list(map(_whole, regions)), names)
        return list(map(self._convert, images, (header.meaning for header in headers), names))

    def set_aside(self, *inputs: list[np.ndarray]) -> list[np.ndarray]:
        self._waiting.append([[sample.copy() for sample in batch] for batch in inputs])
        return [np.zeros(1, np.uint8)] * len(inputs[0])

    def decode_next(self, _tokens: list[object]) -> list[object]:
        with side_stream(self._device_id) as stream:
            # DALI copies the images after this returns, and waits for that before it calls again. Holding them until
            # then keeps CuPy from handing their memory to someone else.
            self._being_copied = self.decode(*self._waiting.popleft())
            stream.synchronize()
            return [image.__dlpack__(stream=-1) for image in self._being_copied]

    def _convert(self, image: Array, meaning: BandMeaning, name: str) -> Array:
        if image.ndim == 2:
            image = image[:, :, None]
        bands, keeps_bands = image.shape[2], self._output_type == DALIImageType.ANY_DATA
        is_rgb = self._output_type == DALIImageType.RGB and bands == 3 and meaning.colour == "rgb"
        if image.dtype == self._dtype and (keeps_bands or is_rgb):
            return image
        losses = [] if keeps_bands else colour_losses(meaning, bands)
        if self._dtype.itemsize == 1:
            losses += rgb8_losses(BandMeaning("gray"), 1, image.dtype)
        self._notice.tell(losses, name)
        xp, white = array_module(self._device), np.iinfo(image.dtype).max
        if keeps_bands:
            values = image.astype(np.float32) / white
        else:
            values = _convert_colours(shown_colours(image, meaning, np.float32, 1 / white), self._output_type, xp)
        if self._dtype.kind != "f":
            held = np.iinfo(self._dtype)
            values = xp.rint(values * held.max).clip(held.min, held.max)
        return xp.ascontiguousarray(values.astype(self._dtype))


def _whole(region: np.ndarray) -> list[Any]:
    """DALI's random operators give floats by default. Fractions are left for the codec to refuse."""
    return [int(value) if float(value).is_integer() else value for value in region.ravel().tolist()]


def _convert_colours(values: Array, output_type: Any, xp: Any) -> Array:
    """From gray or RGB."""
    if values.shape[2] == 1 and output_type == DALIImageType.GRAY:
        return values
    rgb = values if values.shape[2] == 3 else xp.repeat(values, 3, 2)
    if output_type == DALIImageType.BGR:
        return rgb[:, :, ::-1]
    if output_type == DALIImageType.GRAY:
        return sum(weight * rgb[:, :, band : band + 1] for band, weight in enumerate(LUMA_WEIGHTS))
    if output_type == DALIImageType.YCbCr:
        rows = _YCBCR.tolist()
        return xp.stack([sum(row[band] * rgb[:, :, band] for band in range(3)) + row[3] for row in rows], 2)
    return rgb
