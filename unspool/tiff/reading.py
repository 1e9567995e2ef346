"""The public reader: checks the request, allocates the result and has the engine fill it."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from unspool.common.devices import Array, Device, array_module, resolve_device
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.sources import Source, check_region, source_name
from unspool.tiff.engine import Task, check_size, plan_tasks, run_on_cpu
from unspool.tiff.layout import Layout, describe_tiff
from unspool.tiff.uploads import slab_scale
from unspool.tiff.values import as_stored, check_viewable, coefficients, stored_window


def read_tiffs(
    sources: Sequence[Source],
    dtype: Literal["float32", "float16", "stored"] = "float32",
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    white_level: float | None = None,
    page: int | None = None,
    region: Sequence[int] | None = None,
    device: str = "auto",
    *,
    level: int = 0,
    names: Sequence[str] | None = None,
) -> Array:
    """Read TIFFs of one size into an N,C,H,W array: NumPy on the CPU, CuPy on the GPU, finished on return.

    Args:
        sources: Paths or bytes-like objects.
        dtype: "float32" and "float16" give the picture as a viewer shows it. "stored" gives the file's own samples.
        mean: Subtracted after scaling. One number, or one for each band.
        std: Divides the result last. One number, or one for each band.
        white_level: The unsigned sample that becomes 1.0, such as 4095 for 12-bit data in 16 bits.
        page: Which full-resolution page to read, from 0. Needed when a file has several.
        region: (top, left, height, width) in the result's orientation. Only the strips or tiles under it are read.
        device: "auto", "cpu" or "gpu".
        level: Which level of a pyramid to read. 0 is the full resolution, and `region` is in the level's own pixels.
        names: What error messages call the sources.
    """
    kind = _check_dtype(dtype)
    stored = kind == "stored"
    if stored and not (mean is None and std is None and white_level is None):
        raise InputError('dtype="stored" returns samples unchanged. Leave out mean, std and white_level.')
    if white_level is not None and not (isinstance(white_level, numbers.Real) and 0 < white_level < math.inf):
        raise InputError(f"white_level is {white_level!r}; give one positive number.")
    place = resolve_device(device)
    layouts = _describe_all(sources, names, page, level)
    regions = [check_region(region, *_shape(layout, stored)[:2], layout.name) for layout in layouts]
    for layout, (_, _, height, width) in zip(layouts, regions, strict=True):
        check_size(layout, height, width)
        if not stored:
            check_viewable(layout)
    _check_alike(layouts, stored)
    bands = _shape(layouts[0], stored)[2]
    means, stds = _per_band("mean", mean, 0, bands), _per_band("std", std, 1, bands)
    if not stds.all():
        raise InputError(f"std is {std!r}; it divides, so no value may be 0.")

    xp = array_module(place)
    shape = (len(layouts), bands, *regions[0][2:])
    try:
        batch = xp.empty(shape, layouts[0].stored_dtype if stored else kind)
        tasks = []
        for layout, window, picture in zip(layouts, regions, batch, strict=True):
            scale = slab_scale(layout) if place == "gpu" else 1
            if stored:
                tasks += plan_tasks(layout, window, picture, None, scale)
            else:
                target = as_stored(picture, layout.orientation)
                window = stored_window(window, layout.orientation, layout.height, layout.width)
                white = white_level if layout.palette is None else None  # a colour map has its own white
                tasks += plan_tasks(layout, window, target, xp.asarray(coefficients(layout, white, means, stds)), scale)
        _runner(place)(tasks)
    except MemoryError as error:
        raise InputError(
            f"{layouts[0].name}: a {kind} result of shape {shape} does not fit in the {place.upper()}'s free memory. "
            "Read fewer files at a time, or a region."
        ) from error
    return batch


def _runner(device: Device) -> Callable[[Sequence[Task]], None]:
    if device == "cpu":
        return run_on_cpu
    from unspool.tiff.gpu import run_on_gpu  # needs CuPy

    return run_on_gpu


def _check_dtype(dtype: object) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)  # np.float16 and np.dtype("float16") work too
    if name in ("float32", "float16", "stored"):
        return name
    raise InputError(f'dtype is {dtype!r}; use "float32", "float16" or "stored".')


def _describe_all(sources: Sequence[Source], names: Sequence[str] | None, page: int | None, level: int) -> list[Layout]:
    single = isinstance(sources, str | bytes | bytearray | memoryview) or getattr(sources, "ndim", 2) < 2
    if not hasattr(sources, "__iter__") or (single and getattr(sources, "dtype", np.uint8) == np.uint8):
        raise InputError("read_tiffs takes a list of files. For one file, pass [source].")
    sources = list(sources)
    if not sources:
        raise InputError("read_tiffs was given no files. Pass at least one.")
    check_limit("batch", len(sources), "The call")
    if names is None:
        names = [source_name(source, index) for index, source in enumerate(sources)]
    if len(names) != len(sources):
        raise InputError(f"There are {len(names)} names for {len(sources)} files. Give one for each.")
    return [
        describe_tiff(source, name=name, page=page, level=level) for source, name in zip(sources, names, strict=True)
    ]


def _shape(layout: Layout, stored: bool) -> tuple[int, int, int]:
    return (layout.height, layout.width, layout.stored_bands) if stored else layout.shape


def _check_alike(layouts: list[Layout], stored: bool) -> None:
    first = layouts[0]
    for layout in layouts[1:]:
        if _shape(layout, stored) != _shape(first, stored):
            sizes = ["x".join(map(str, _shape(each, stored))) for each in (layout, first)]
            raise InputError(
                f"{layout.name} is {sizes[0]} (height, width, bands), but {first.name} is {sizes[1]}. "
                "Files in one call must be the same size; read different sizes in separate calls."
            )
        if stored and layout.stored_dtype != first.stored_dtype:
            raise InputError(
                f"{layout.name} holds {layout.stored_dtype} samples, but {first.name} holds {first.stored_dtype}. "
                'Read them in separate calls, or with dtype="float32".'
            )


def _per_band(option: str, value: float | Sequence[float] | None, default: float, bands: int) -> np.ndarray:
    try:
        values = np.ravel(np.asarray(default if value is None else value, np.float32))
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if len(values) not in (1, bands) or not np.isfinite(values).all():
        raise InputError(f"{option} is {value!r}; give one finite number, or one for each of the {bands} bands.")
    return values
