import numpy as np
import pytest
from nvidia.dali import fn, pipeline_def

from tests.video.clips import HEIGHT, WIDTH, encode, numbers
from unspool import InputError
from unspool.video import frame_source


def flipping_pipeline(batches, device, **options):
    @pipeline_def(batch_size=8, num_threads=2, device_id=0 if device == "gpu" else None)
    def flip():
        return fn.flip(frame_source(batches, device=device, **options), horizontal=1)

    return flip()


def next_batch(pipeline):
    [batch] = pipeline.run()
    assert batch.layout() == "FHWC"
    return [np.array(sample)[:, :, ::-1] for sample in batch.as_cpu()]


def test_batch_size_changes_every_iteration(device):
    clips = [encode(), encode("libvpx-vp9", "webm", size=(131, 203), count=5)] * 4
    rows = [[30, 2], [4], [7, 7, 1], [0, 3], [39], [1], [20, 21, 22, 23], [2]]
    counts = [3, 8, 0, 1, 5]
    pipeline = flipping_pipeline([(clips[:count], rows[:count]) for count in counts], device)
    for _epoch in range(2):
        for count in filter(None, counts):
            batch = next_batch(pipeline)
            assert [numbers(frames) for frames in batch] == rows[:count]
            assert batch[0].shape == (2, HEIGHT, WIDTH, 3)
        with pytest.raises(StopIteration):
            pipeline.run()
        pipeline.reset()


def test_seconds_and_size(device):
    pipeline = flipping_pipeline([([encode()] * 2, [[0.5, 1.0], []])], device, by="seconds", size=(48, 64))
    batch = next_batch(pipeline)
    assert [frames.shape for frames in batch] == [(2, 48, 64, 3), (0, 48, 64, 3)]
    assert numbers(batch[0]) == [15, 30]


def test_bad_index_keeps_its_error(device):
    with pytest.raises(InputError, match="input 0 has 40 frames"):
        flipping_pipeline([([encode()], [[40]])], device).run()


def test_batch_that_is_not_a_pair():
    with pytest.raises(InputError, match="must be a pair"):
        flipping_pipeline([[encode()] * 3], "cpu").run()
