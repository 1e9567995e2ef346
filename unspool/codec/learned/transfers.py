"""Small copies to and from the GPU. CuPy's general ones take longer to start than a small image's kernels run."""

import cupy
import numpy as np


def small_upload(table: np.ndarray) -> cupy.ndarray:
    """The driver takes its own copy of ordinary memory before it returns."""
    table = np.ascontiguousarray(table)
    on_gpu = cupy.empty(table.shape, table.dtype)
    on_gpu.data.copy_from_host_async(table.ctypes.data, table.nbytes)
    return on_gpu


def mapped(count: int, dtype: type) -> np.ndarray:
    """An empty array in the host's memory, to which kernels can write. That saves a copy and a wait."""
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize), dtype, count)


def row_starts(rows: cupy.ndarray, most: int) -> np.ndarray:
    """The first bytes of each row, on the host, once the current stream's work is done."""
    (count, length), runtime, stream = rows.shape, cupy.cuda.runtime, cupy.cuda.get_current_stream()
    width = min(most, length)
    starts = mapped(count * width, np.uint8).reshape(count, width)
    runtime.memcpy2DAsync(
        starts.ctypes.data, width, rows.data.ptr, length, width, count, runtime.memcpyDefault, stream.ptr
    )
    stream.synchronize()
    return starts
