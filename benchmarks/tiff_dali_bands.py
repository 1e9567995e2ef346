"""A peer for benchmarks/tiff.py: each band gets a new TIFF header around its own bytes, and DALI decodes it."""

import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from unspool.devices import Device, array_module
from unspool.tiff import describe_tiff
from unspool.tiff.bands import Band, is_sliceable
from unspool.tiff.engine import Task, plan

HEADER_BYTES = 2**16


def band_file(band: Band, buffer: np.ndarray) -> np.ndarray:
    """Write a band of a 16-bit RGB file as a TIFF of strips. A column of tiles is one too."""
    plane, offsets, counts = band.plane, band.offsets, band.counts
    rows, height = plane.segment_height, band.rows
    if is_sliceable(plane):
        starts = np.array(band.segments) * rows
        firsts = np.maximum(starts, band.top)
        offsets = offsets + (firsts - starts) * band.row_bytes
        counts = (np.minimum(starts + rows, band.top + height) - firsts) * band.row_bytes
    elif plane.directory.is_tiled:
        height = len(counts) * rows
    offsets = HEADER_BYTES + band.layout.storage.gather(offsets, counts, buffer[HEADER_BYTES:])
    if is_sliceable(plane):
        rows, offsets, counts = height, offsets[:1], counts.sum(keepdims=True)
    shorts = {258: 16, 259: plane.directory.compression, 262: 2, 277: 3, 317: plane.directory.predictor}
    longs = {256: [plane.segment_width], 257: [height], 273: offsets, 278: [rows], 279: counts}
    entries = {code: struct.pack("<HHII", code, 3, 1, value) for code, value in shorts.items()}
    arrays, arrays_start = b"", 14 + 12 * (len(shorts) + len(longs))
    for code, values in longs.items():
        value = values[0] if len(values) == 1 else arrays_start + len(arrays)
        entries[code] = struct.pack("<HHII", code, 4, len(values), value)
        arrays += np.array(values, "<u4").tobytes()
    header = struct.pack("<4sIH", b"II*\0", 8, len(entries)) + b"".join(map(entries.get, sorted(entries)))
    header += bytes(4) + arrays
    buffer[: len(header)] = np.frombuffer(header, np.uint8)
    return buffer[: offsets[-1] + counts[-1]]


class DaliBands:
    """Decodes `batch` bands at a time, while the next ones are copied into a second set of buffers."""

    def __init__(self, device: Device, batch: int = 12) -> None:
        from nvidia.dali import fn, pipeline_def, types

        self.device, self.batch, self.buffers = device, batch, None
        cores = len(os.sched_getaffinity(0))
        self.pool = ThreadPoolExecutor(cores)

        @pipeline_def(
            batch_size=batch,
            num_threads=min(cores, 4),
            device_id=0 if device == "gpu" else None,
            prefetch_queue_depth=1,
        )
        def decoder() -> Any:
            files = fn.external_source(name="files", no_copy=True)
            return fn.decoders.image(files, device="mixed" if device == "gpu" else "cpu", dtype=types.UINT16)

        self.pipeline = decoder()

    def __call__(self, files: Sequence[np.ndarray]) -> Any:
        xp = array_module(self.device)
        layouts = [describe_tiff(file) for file in files]
        height, width, bands = layouts[0].shape
        result = xp.empty((len(files), bands, height, width), np.float32)
        tasks: list[Task] = []
        for layout, picture in zip(layouts, result, strict=True):
            tasks += plan(layout, (0, 0, height, width), picture, None)
        if self.buffers is None:
            shape = (2, self.batch, HEADER_BYTES + 2 * max(task.band.buffer_bytes for task in tasks))
            if self.device == "gpu":
                from cupyx import empty_pinned
            self.buffers = (empty_pinned if self.device == "gpu" else np.empty)(shape, np.uint8)
        rounds = [tasks[start : start + self.batch] for start in range(0, len(tasks), self.batch)]
        staged = self.pool.map(band_file, [task.band for task in rounds[0]], self.buffers[0])
        for number, (current, following) in enumerate(zip(rounds, [*rounds[1:], []], strict=True)):
            ready = list(staged)
            staged = self.pool.map(band_file, [task.band for task in following], self.buffers[(number + 1) % 2])
            (images,) = self.pipeline.run(files=ready)
            for index, task in enumerate(current):
                samples = xp.asarray(images[index])[task.crop].transpose(2, 0, 1)
                xp.divide(samples, np.float32(65535), out=task.target)
            if self.device == "gpu":
                xp.cuda.get_current_stream().synchronize()  # before DALI reuses its outputs
        return result
