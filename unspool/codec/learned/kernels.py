"""The learned method's CUDA kernels, and what Python declares for them."""

from pathlib import Path

from unspool.codec.format.bitstream import STEP_OCTAVE
from unspool.codec.learned.entropy import model, rans, trellis
from unspool.codec.learned.planning.plan import Piece, Tile
from unspool.common.kernels import Kernels, c_constants, c_struct

LAYER_POSITIONS, LAYER_THREADS = 128, 256  # of one block of scales.cu
DECODE_THREADS, ENCODE_THREADS = 64, 512
DECODING_SHARED_BYTES = 96 * 2**10  # of a multiprocessor. The rest is the cache that holds the buckets.

KERNELS = Kernels(
    Path(__file__).parent,
    "common.cuh",
    "entropy/passes.cuh",
    "entropy/rans_decode.cu",
    "entropy/rans_encode.cu",
    "entropy/trellis.cu",
    "entropy/scales.cu",
    "entropy/context.cu",
    "entropy/quantize.cu",
    "synthesis/canvas.cu",
    "analysis/windows.cu",
    preamble=c_struct(
        Tile,
        "__device__ int cell_rows() const { return (int)(rows + 3) >> 2; }",
        "__device__ int cell_columns() const { return (int)(columns + 3) >> 2; }",
    )
    + c_struct(Piece)
    + c_constants(
        ALL_LATENTS=model.ALL_LATENTS,
        CHANNELS_A_GAIN=model.CHANNELS_A_GAIN,
        DECODE_THREADS=DECODE_THREADS,
        ENCODE_THREADS=ENCODE_THREADS,
        FIXED_POINT_BITS=model.FIXED_POINT_BITS,
        GAIN_BOUND=model.GAIN_BOUND,
        GAINS=model.GAINS,
        LANE_SYMBOLS=rans.LANE_SYMBOLS,
        LARGEST_LEVEL=trellis.LARGEST_LEVEL,
        LARGEST_SKIPPED=model.LARGEST_SKIPPED,
        LATENT_BOUND=model.LATENT_BOUND,
        LAYER_POSITIONS=LAYER_POSITIONS,
        LAYER_THREADS=LAYER_THREADS,
        LOWEST_STATE=rans.LOWEST_STATE,
        ON_TRELLIS=trellis.ON_TRELLIS,
        PARTS=trellis.PARTS,
        PREFIX_BYTES=model.PREFIX_BYTES,
        SIGNED_CHANNELS=model.SIGNED_CHANNELS,
        SIGNED_FACTOR=model.SIGNED_FACTOR,
        STEP_OCTAVE=STEP_OCTAVE,
        **{f"TRELLIS_{name.upper()}": value for name, value in trellis.TRELLIS._asdict().items()},
    ),
    most_shared_bytes={"decode_latents": DECODING_SHARED_BYTES},
)
launch = KERNELS.launch
