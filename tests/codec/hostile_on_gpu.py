"""Run every codec kernel on odd and hostile files, for compute-sanitizer to watch: `make sanitize`."""

import cupy
import numpy as np

from tests.codec.files import hostile
from unspool import Codec, InputError


def blank(latents, inside):
    return cupy.zeros((1, 2 * latents.shape[1], 2 * latents.shape[2], 192), np.float16)


def main():
    cupy.cuda.set_allocator(None)  # A pool would hide overruns inside its blocks.
    codec, random = Codec(device="gpu", synthesize=blank), np.random.default_rng(0)
    shapes = [(1, 1), (70, 530, 3), (17, 33, 5)]
    files = codec.encode_batch([random.integers(0, 65536, shape, np.uint16) for shape in shapes], 6)
    others = [codec.encode(random.integers(0, 256, (40, 64, 3), np.uint8), 1, tune) for tune in codec.checkpoint.tunes]
    others.append(codec.encode(random.integers(0, 256, (33, 530, 3), np.uint8), effort=2))
    codec.decode_batch([*others, *files], [None] * len(others) + [None, (3, 500, 67, 30), None])
    refused = 0
    for seed in range(36):
        try:
            codec.decode_batch([files[0], hostile(files[seed // 12], seed)])
        except InputError:
            refused += 1
    assert refused == 36
    print(f"{refused} hostile files were refused")


if __name__ == "__main__":
    main()
