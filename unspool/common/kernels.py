"""Compiling and launching CUDA kernels. Importing this, and declaring kernels, needs no GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

OPTIONS = ("--std=c++17",)
_C_TYPES = {int: np.int32, float: np.float32}
Launch: TypeAlias = Callable[[], None]  # runs a kernel on the current stream, and keeps its arrays alive
_deferred: ContextVar[list[Launch] | None] = ContextVar("deferred", default=None)


@contextmanager
def deferred_launches() -> Iterator[list[Launch]]:
    """Collect this thread's launches in place of running them."""
    launches: list[Launch] = []
    token = _deferred.set(launches)
    try:
        yield launches
    finally:
        _deferred.reset(token)


def c_struct(row: Any, *methods: str, field_type: str = "long long") -> str:
    """The C struct for a row of a table whose columns are a NamedTuple's fields, with any member functions given."""
    members = [f"{field_type} {', '.join(row._fields)};", *methods]
    return f"struct {row.__name__} {{\n" + "".join(f"  {member}\n" for member in members) + "};\n"


def c_constants(**values: int | float) -> str:
    """C's `constexpr int` and `constexpr float` for Python's numbers."""
    return "".join(
        f"constexpr float {name} = {float(value)!r}f;\n"
        if isinstance(value, float)
        else f"constexpr int {name} = {int(value)};\n"
        for name, value in values.items()
    )


class Kernels:
    """The `extern "C"` kernels of some source files, compiled as one unit on first use on each GPU.

    `preamble` goes before the files. It is for `c_struct` and `c_constants`, so that each is declared once.
    `most_shared_bytes` names kernels that should leave the rest of a multiprocessor's shared memory to its cache.
    """

    def __init__(
        self, folder: Path, *files: str, preamble: str = "", most_shared_bytes: dict[str, int] | None = None
    ) -> None:
        self._most_shared_bytes = most_shared_bytes or {}
        self._paths, self._preamble = [folder / file for file in files], preamble
        self._loaded: dict[tuple[str, int], Any] = {}

    @property
    def source(self) -> str:
        return "\n".join([self._preamble, *(path.read_text("utf-8") for path in self._paths)])

    def load(self, name: str) -> Any:
        """The CuPy kernel for the current GPU. Load one before starting threads, so that they do not all compile."""
        import cupy

        key = name, cupy.cuda.runtime.getDevice()
        if key not in self._loaded:
            kernel = cupy.RawModule(code=self.source, options=OPTIONS).get_function(name)
            if wanted := self._most_shared_bytes.get(name):
                whole = cupy.cuda.Device().attributes["MaxSharedMemoryPerMultiprocessor"]
                kernel.preferred_shared_memory_carveout = min(100, 100 * wanted // whole)
            self._loaded[key] = kernel
        return self._loaded[key]

    def launch(
        self, name: str, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any, shared_bytes: int = 0
    ) -> None:
        """Run a kernel on the current stream. Python's numbers are passed as C's `int` and `float`."""
        values = [_C_TYPES[type(value)](value) if type(value) in _C_TYPES else value for value in arguments]
        launch = partial(self.load(name), grid, block, tuple(values), shared_mem=shared_bytes)
        if (launches := _deferred.get()) is None:
            launch()
        else:
            launches.append(launch)
