"""The exact method's CUDA kernels, which can be declared and compiled without a GPU."""

from pathlib import Path

from unspool.codec.exact import layout
from unspool.common.kernels import Kernels, c_constants, c_struct

_NUMBERS = {name: value for name, value in vars(layout).items() if name.isupper()}
KERNELS = Kernels(
    Path(__file__).parent,
    "wavefront.cuh",
    "decode.cu",
    "encode.cu",
    preamble=c_constants(**_NUMBERS) + c_struct(layout.ExactTile),
)
