"""The CUDA kernels that decompress segments and restore their samples."""

from pathlib import Path

from unspool.common.kernels import Kernels, c_constants

THREADS = 512  # in each block
KERNELS = Kernels(Path(__file__).parent, "kernels.cu", "inflate.cu", preamble=c_constants(THREADS=THREADS))
