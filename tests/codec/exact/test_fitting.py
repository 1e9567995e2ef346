import numpy as np

from unspool.codec.exact.fitting import _normal_equations


def test_the_fit_does_not_depend_on_where_its_arrays_lie():
    """A compiled loop stops using vectors when its input ends just before its output. Both ways must round alike."""
    random = np.random.default_rng(0)
    features, spread = random.normal(size=(17, 296)).astype(np.float32), random.uniform(0.5, 2, 296).astype(np.float32)
    held, results = [], set()
    for _ in range(3000):
        # As the heap grows, the function's working space often comes right after the latest block.
        hole, block = np.empty(2400, np.uint8), np.empty(5000, np.float32)
        block[-len(spread) :] = spread
        held.append(block)
        del hole
        results.add(_normal_equations(features, 0, block[-len(spread) :]).tobytes())
    assert len(results) == 1
    scaled = features.astype(float) / spread
    assert np.allclose(np.frombuffer(results.pop()), (scaled[:-1] @ scaled.T).ravel(), atol=1e-3)
