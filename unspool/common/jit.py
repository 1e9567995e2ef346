"""Compiling functions for the CPU with Numba, wherever the package is installed."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

from unspool.common.cache import cache_folder

# A child forked while another thread compiles would wait forever at its own first compilation.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`numba.njit` that releases the GIL and keeps its machine code on disk. Use as `@jit` or `@jit(inline="always")`.

    Numba keeps that code beside the source or in the home folder, and refuses the function if it can write to neither.
    Then it goes to Unspool's cache, and failing that each process compiles for itself.
    """
    if function is None:
        return functools.partial(jit, **options)
    compiler = functools.partial(numba.njit, function, **{"nogil": True, **options})
    with contextlib.suppress(RuntimeError):
        return compiler(cache=True)
    config: Any = numba.config
    chosen, config.CACHE_DIR = config.CACHE_DIR, str(cache_folder() / "numba")
    try:
        return compiler(cache=True)
    except RuntimeError:
        return compiler()
    finally:
        config.CACHE_DIR = chosen
