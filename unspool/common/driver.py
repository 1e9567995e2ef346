"""Questions for the NVIDIA driver, whose answers do not depend on CuPy or PyTorch.

Once a process has started CUDA, no child forked from it can use a GPU, and DALI refuses to fork at all. Even after NVML
was started and shut down again, a child can crash on its first use of CUDA. So GPUs are listed by nvidia-smi, in a
process of its own. It ignores CUDA_VISIBLE_DEVICES, so CUDA's rules for that are applied here. CUDA itself is asked
only where nvidia-smi cannot say what it would see.
"""

import ctypes
import functools
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unspool.common.errors import SetupError
from unspool.common.forks import is_forked, per_process

NOT_INITIALIZED = 3  # a CUresult
_forking_with_cuda = _inherited_cuda = False


def gpu_count() -> int:
    """How many GPUs CUDA would show this process."""
    uuids, setting = _whole_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting == "":
        return 0
    return _count_with_cuda() if uuids is None else count_visible(uuids, setting)


def count_visible(uuids: Sequence[str], setting: str | None) -> int:
    """Each entry is an index or the start of a UUID. The list ends at one that names no GPU, and a repeat voids it."""
    if setting is None:
        return len(uuids)
    chosen: list[int] = []
    for entry in map(str.strip, setting.split(",")):
        if number := re.match(r"\+?[0-9]+", entry):
            matches = [index for index in range(len(uuids)) if index == int(number[0])]
        else:
            matches = [index for index, uuid in enumerate(uuids) if entry.startswith("GPU-") and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return 0
        chosen += matches
    return len(chosen)


@functools.cache
def _whole_gpus() -> list[str] | None:
    """The machine's GPUs, or None if the driver came without nvidia-smi."""
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None if Path("/dev/nvidiactl").exists() else []
    return whole_gpus_in(listing.decode(errors="replace"))


def whole_gpus_in(listing: str) -> list[str] | None:
    """Their UUIDs, or None if a line is anything else, as for a GPU that is hidden or split by MIG."""
    found = [re.fullmatch(r"GPU \d+: .* \(UUID: (GPU-\S+)\)", line) for line in listing.strip().splitlines()]
    return [match[1] for match in found if match] if found and all(found) else None


@functools.cache
def _count_with_cuda() -> int:
    try:
        call_cuda("cuInit", 0)
        return int(call_cuda("cuDeviceGetCount")[0])
    except RuntimeError:  # also what the bindings raise where there is no driver
        return 0


def _has_started_cuda() -> bool:
    """Asking starts nothing, and does not even load the driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != NOT_INITIALIZED)


def _before_fork() -> None:
    global _forking_with_cuda
    _forking_with_cuda = _inherited_cuda or _has_started_cuda()


def _after_fork() -> None:
    global _inherited_cuda
    _inherited_cuda = _forking_with_cuda


# The parent is asked, so that the child need not touch a driver whose threads and mappings it has lost.
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


@per_process
def check_cuda_is_usable() -> None:
    """Refuse at once in a child whose parent had started CUDA. Any other process is left untouched."""
    try:
        if _inherited_cuda:
            raise SetupError("CUDA was started before the fork")
        if is_forked():
            call_cuda("cuInit", 0)
    except SetupError as error:
        raise SetupError(
            f"This forked process cannot use the GPU ({error}), as happens when its parent already had. "
            'Start it with multiprocessing\'s "spawn" method, or choose device "cpu".'
        ) from None


def free_gpu_bytes(gpu: int) -> int:
    """What a new process could allocate. Unlike CuPy, this leaves no CUDA context behind."""
    try:
        call_cuda("cuInit", 0)
        [device] = call_cuda("cuDeviceGet", gpu)
        [context] = call_cuda("cuDevicePrimaryCtxRetain", device)
    except SetupError as error:
        raise SetupError(f"GPU {gpu} is full or cannot be used ({error}). See what nvidia-smi says of it.") from None
    try:
        call_cuda("cuCtxPushCurrent", context)
        free, _ = call_cuda("cuMemGetInfo")
        call_cuda("cuCtxPopCurrent")
    finally:
        call_cuda("cuDevicePrimaryCtxRelease", device)
    return int(free)


def call_cuda(function: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise SetupError(status.name)
    return results
