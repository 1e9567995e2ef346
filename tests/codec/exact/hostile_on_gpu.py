"""Run the exact method's kernels on odd and hostile files, for compute-sanitizer to watch: `make sanitize`."""

import cupy
import numpy as np

from tests.codec.exact.hostile import hostile
from tests.codec.exact.images import largest_error, measured
from unspool import Codec, InputError, read_images


def main():
    cupy.cuda.set_allocator(None)  # A pool would hide overruns inside its blocks.
    codec, half_noise = Codec(device="gpu"), measured((9, 330), np.uint8)
    codec._backends.exact().fewest_samples = 0
    half_noise[:, 165:] = np.random.default_rng(0).integers(0, 256, (9, 165))
    images = [measured((35, 50, 3), np.int16), half_noise, measured((1, 1)), measured((400, 1)), measured((1, 400, 2))]
    files = codec.encode_batch(images, max_error=0)
    for image, file in zip(images, files, strict=True):
        top, left = len(image) // 2, image.shape[1] * 2 // 3
        region = (top, left, len(image) - top, image.shape[1] - left)
        whole, corner = codec.decode_batch([file, file], [None, region])
        assert largest_error(whole, image) == largest_error(corner, image[top:, left:]) == 0
        assert read_images([file], bands="all", region=region, codec=codec).shape[2:] == region[2:]
    refused = 0
    for seed in range(36):
        try:
            codec.decode_batch([files[2], hostile(files[0], seed)])
        except InputError:
            refused += 1
    assert refused >= 30  # A change to a part of the model that no sample uses leaves a valid file.
    print(f"{refused} of 36 hostile files were refused")


if __name__ == "__main__":
    main()
