"""Every CUDA source compiles, which NVRTC can tell without a GPU."""

import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import nvrtc

import unspool
from tests.forking import in_child
from unspool.common.kernels import OPTIONS, Kernels, c_constants, c_struct

PACKAGE = Path(unspool.__file__).parent


class Row(NamedTuple):
    start: int
    length: int


@pytest.fixture
def example(tmp_path):
    (tmp_path / "ends.cu").write_text(
        'extern "C" __global__ void ends(const Row* rows, int shift, float gain, float* out) {\n'
        "  out[threadIdx.x] = (rows[threadIdx.x].end() + shift + OFFSET) * gain * HALF;\n}\n"
    )
    row = c_struct(Row, "__device__ long long end() const { return start + length; }")
    return Kernels(tmp_path, "ends.cu", preamble=row + c_constants(OFFSET=100, HALF=0.5))


def errors(source):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    options = [option.encode() for option in (*OPTIONS, "--gpu-architecture=compute_75")]
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode() if status != nvrtc.nvrtcResult.NVRTC_SUCCESS else None


def test_declarations_from_python_compile(example):
    assert errors(example.source) is None
    assert "start" in errors(example.source.replace("long long start", "long long first"))


@pytest.mark.gpu
def test_a_kernel_reads_pythons_table(example):
    import cupy

    out = cupy.empty(2, np.float32)
    example.launch("ends", (1,), (2,), cupy.array([Row(1, 2), Row(30, 40)], np.int64), 1, 4.0, out)
    assert out.get().tolist() == [208, 342]


def declared_sources():
    # Modules that declare kernels may import CuPy, which a machine with no GPU lacks. This runs in a child.
    if not importlib.util.find_spec("cupy"):
        sys.modules |= {"cupy": mock.MagicMock(), "cupyx": mock.MagicMock()}
    paths = [path.relative_to(PACKAGE.parent) for path in PACKAGE.rglob("*.py") if "= Kernels(" in path.read_text()]
    modules = [importlib.import_module(".".join(path.with_suffix("").parts)) for path in paths]
    return {value.source for module in modules for value in vars(module).values() if isinstance(value, Kernels)}


def test_the_packages_kernels_compile():
    sources = in_child(declared_sources)
    assert [log for log in map(errors, sources) if log] == []
    assert [path for path in PACKAGE.rglob("*.cu") if not any(path.read_text() in source for source in sources)] == []
