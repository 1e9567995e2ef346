"""The models' work, without a server."""

import subprocess
import sys
import time

import numpy as np
import pytest

from benchmarks.inputs import picture, tiff
from benchmarks.measure import levels_apart
from tests.serving.files import request, wait_until
from tests.video.clips import encode, numbers
from unspool import InputError
from unspool.common.devices import to_host
from unspool.serving.handlers.compress import Compress
from unspool.serving.handlers.decompress import Decompress
from unspool.serving.handlers.handler import MAX_MERGED_BYTES, Job, MergingHandler
from unspool.serving.handlers.inspect import Inspect
from unspool.serving.handlers.tiff import TiffToTensor
from unspool.serving.handlers.video import VideoFrames
from unspool.serving.models.resting import RestTimer


def test_handlers_import_nothing_of_triton():
    code = """
import pkgutil, sys, unspool.serving.handlers as handlers
for module in pkgutil.iter_modules(handlers.__path__, "unspool.serving.handlers."):
    __import__(module.name)
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "unspool.serving.handlers.video" in loaded
    assert not [name for name in loaded if name.startswith(("triton", "unspool.serving.models"))]


def test_an_image_is_compressed_inspected_and_decompressed(codec):
    original = picture()
    (file,) = Compress(codec).answer(request([tiff(original)], "bitstream", quality=[[6.0]]))["bitstream"]
    assert Inspect().answer(request([file], "shape"))["shape"].tolist() == [[70, 100, 3]]
    (crop,) = Decompress(codec).answer(request([file], "image_u16", region=[[5, 6, 30, 40]]))["image_u16"]
    assert levels_apart(to_host(crop), original[5:35, 6:46]) < 16


def test_tiffs_and_clips_are_read(device):
    (tensor,) = TiffToTensor(device).answer(request([tiff(picture())], "image", mean=[[0.5]]))["image"]
    np.testing.assert_allclose(to_host(tensor), picture().transpose(2, 0, 1) / 65535 - 0.5, atol=1e-6)
    (frames,) = VideoFrames(device).answer(request([encode()], "frames", indices=[[7, -1]]))["frames"]
    assert numbers(to_host(frames)) == [7, 39]


class Doubling(MergingHandler):
    """Doubles each request's one byte. It cannot check 0 and cannot run 13. Odd and even bytes do not mix."""

    def __init__(self, result_bytes=1):
        self.result_bytes, self.batches = result_bytes, []

    def check(self, request):
        if not request.files[0][0]:
            raise InputError("zero")
        return Job(request, self.result_bytes, kind=request.files[0][0] % 2)

    def run(self, jobs):
        self.batches.append([int(job.request.files[0][0]) for job in jobs])
        if 13 in self.batches[-1]:
            raise InputError("thirteen")
        return [{"double": 2 * value} for value in self.batches[-1]]


def test_alike_requests_share_a_batch_and_a_bad_one_fails_alone():
    handler, requests = Doubling(), [request([bytes([value])]) for value in (1, 2, 0, 13, 4, 5)]
    answers = dict(handler.answer_all(requests))
    found = [
        str(answer) if isinstance(answer, InputError) else answer["double"] for answer in map(answers.get, requests)
    ]
    assert found == [2, 4, "zero", "thirteen", 8, 10]
    assert handler.batches[0] == [1, 13, 5] and handler.batches[-1] == [2, 4]


def test_a_batch_holds_no_more_than_its_share_of_memory():
    handler = Doubling(MAX_MERGED_BYTES // 2)
    assert len(list(handler.answer_all([request([bytes([value])]) for value in (2, 4, 6)]))) == 3
    assert handler.batches == [[2, 4], [6]]


@pytest.mark.parametrize(("limit", "whose"), [("server_limit", "server's"), ("caller_limit", "request's")])
def test_a_result_over_a_limit_is_refused(limit, whose):
    asked = request([tiff(picture())], "image_f16")
    setattr(asked, limit, 41_999)
    with pytest.raises(InputError, match=f"needs 42000 bytes, over the {whose} limit of 41999"):
        TiffToTensor("cpu").answer(asked)


def test_a_model_rests_once_after_its_work_and_never_during_it():
    rests = []
    timer = RestTimer(lambda: rests.append(time.monotonic()), seconds=0.05)
    with timer.working():
        rests.clear()
        time.sleep(0.2)
        assert not rests
        finished = time.monotonic()
    wait_until(lambda: rests)
    time.sleep(0.2)
    timer.stop()
    (rested,) = rests
    assert rested > finished + 0.05
