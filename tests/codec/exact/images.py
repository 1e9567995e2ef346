import numpy as np

from unspool.common.devices import to_host


def measured(shape, dtype=np.uint16, seed=0):
    """Waves that the bands share, with an edge, a flat corner and noise that grows with the signal."""
    *pages, height, width, bands = shape if len(shape) > 2 else (*shape, 1)
    random, (y, x) = np.random.default_rng(seed), np.mgrid[:height, :width]
    scene = 1.2 + np.sin(y / 7 + x / 11) * np.cos(x / 23) + (x > y + 5)
    peak = 50 if np.dtype(dtype) == np.uint8 else 2000
    image = random.poisson(peak * scene[..., None] * random.uniform(0.5, 1, (*pages, 1, 1, bands)))
    image[..., : height // 4, : width // 4, :] = 7
    return (image - 1000 * (np.dtype(dtype).kind == "i")).astype(dtype).reshape(shape)


def largest_error(decoded, image):
    decoded = to_host(decoded)
    assert (decoded.shape, decoded.dtype) == (image.shape, image.dtype.newbyteorder("="))
    return np.abs(decoded.astype(int) - image).max()
