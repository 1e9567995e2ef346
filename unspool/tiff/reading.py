"""The public reader: checks the request, allocates the result and has the engine fill it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from unspool.common.devices import Array, Device, array_module, resolve_device
from unspool.common.errors import InputError
from unspool.common.sources import Region, Source, check_region
from unspool.common.tensors import check_normalization, check_sources, check_white_level, empty_result, memory_reported
from unspool.tiff.alike import read_layouts
from unspool.tiff.engine import Task, check_size, plan_tasks, run_on_cpu
from unspool.tiff.file_bytes import FileBytes
from unspool.tiff.layout import Layout
from unspool.tiff.uploads import slab_scale
from unspool.tiff.values import as_stored, check_viewable, coefficients, stored_window

SEGMENTS_AT_A_TIME = 2**19  # whose positions are held, at 16 bytes each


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
    check_white_level(white_level)
    place = resolve_device(device)
    files = list(map(FileBytes, *check_sources(sources, names, "read_tiffs")))
    first, batch, filled = None, None, 0
    for layouts in _in_lots(read_layouts(files, page, level)):
        first = first or layouts[0]
        *size, bands = _shape(first, stored)
        window = check_region(region, size[0], size[1], first.name)
        for layout in layouts:
            _check_alike(layout, first, stored)
            check_size(layout, *window[2:])
            if not stored:
                check_viewable(layout)
        means, stds = check_normalization(mean, std, bands)
        shape = (len(files), bands, *window[2:])
        with memory_reported(first.name, kind, shape, place):
            if batch is None:
                batch = empty_result(shape, first.stored_dtype if stored else kind, place)
            tasks = []
            for layout in layouts:
                target, filled = batch[filled : filled + len(layout.files)], filled + len(layout.files)
                if stored:
                    tasks += stored_tasks(layout, window, target, place)
                else:
                    tasks += shown_tasks(layout, window, target, coefficients(layout, white_level, means, stds), place)
            run_tasks(tasks, place)
    return batch


def stored_tasks(layout: Layout, window: Region, target: Array, device: Device) -> list[Task]:
    """The tasks that copy a window of the stored samples to an N,C,H,W target."""
    return plan_tasks(layout, window, target, None, slab_scale(layout) if device == "gpu" else 1)


def shown_tasks(layout: Layout, region: Region, target: Array, terms: np.ndarray, device: Device) -> list[Task]:
    """The tasks that write a region of the upright picture, as floats."""
    window = stored_window(region, layout.orientation, layout.height, layout.width)
    scale = slab_scale(layout) if device == "gpu" else 1
    return plan_tasks(layout, window, as_stored(target, layout.orientation), array_module(device).asarray(terms), scale)


def run_tasks(tasks: Sequence[Task], device: Device) -> None:
    if device == "cpu":
        return run_on_cpu(tasks)
    from unspool.tiff.gpu import run_on_gpu  # needs CuPy

    return run_on_gpu(tasks)


def _in_lots(layouts: Iterable[Layout]) -> Iterator[list[Layout]]:
    """Usually one list of them all. But the tables of large tiled files can take more memory than their regions do."""
    lot: list[Layout] = []
    segments = 0
    for layout in layouts:
        lot.append(layout)
        segments += sum(plane.offsets.size for plane in layout.planes)
        if segments >= SEGMENTS_AT_A_TIME:
            yield lot
            lot, segments = [], 0
    if lot:
        yield lot


def _check_dtype(dtype: object) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)  # np.float16 and np.dtype("float16") work too
    if name in ("float32", "float16", "stored"):
        return name
    raise InputError(f'dtype is {dtype!r}; use "float32", "float16" or "stored".')


def _shape(layout: Layout, stored: bool) -> tuple[int, int, int]:
    return (layout.height, layout.width, layout.stored_bands) if stored else layout.shape


def _check_alike(layout: Layout, first: Layout, stored: bool) -> None:
    if _shape(layout, stored) != _shape(first, stored):
        sizes = ["x".join(map(str, _shape(each, stored))) for each in (layout, first)]
        raise InputError(
            f"{layout.name} is {sizes[0]} (height, width, bands), but {first.name} is {sizes[1]}. Files in one call "
            "must be the same size. Read different sizes in separate calls, or resize them with read_images."
        )
    if stored and layout.stored_dtype != first.stored_dtype:
        raise InputError(
            f"{layout.name} holds {layout.stored_dtype} samples, but {first.name} holds {first.stored_dtype}. "
            'Read them in separate calls, or with dtype="float32".'
        )
