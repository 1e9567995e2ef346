import io

import av
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import unspool
from benchmarks.serving.calls import infer, rows, send_together
from tests.serving.files import statistics
from tests.video.clips import HEIGHT, WIDTH, encode, numbers
from unspool.common.devices import to_host
from unspool_client import FileInfo, InputError


def test_plain_call_pads_and_counts(triton):
    inputs = {"indices": np.int64([[7, 0, -1], [3, 999, 999]]), "count": np.int64([[3], [1]])}
    result = infer(triton, "video_frames", rows(encode(), encode(size=(192, 192))) | inputs)
    assert result["shape"].tolist() == [[3, HEIGHT, WIDTH, 3], [1, 192, 192, 3]]
    assert numbers(result["frames"][0, :, :HEIGHT]) == [7, 0, 39]
    assert numbers(result["frames"][1, :1, :, :192]) == [3]
    assert not result["frames"][1, 1:].any()


@pytest.mark.parametrize(
    "options",
    [
        {"indices": [[5, 5, 1], [], [-2]]},
        {"indices": [[], [], []]},
        {"seconds": [[0.5], [1, 0], [0.1]], "size": (64, 96)},
        {"indices": [[1], [2], [3]], "size": 50},
        {"indices": [range(3), [1], [2]], "rotate": False},
    ],
)
def test_client_equals_the_in_process_reader(client, device, options):
    clips = [encode(), encode(size=(192, 192)), encode()]
    expected = unspool.read_frames(clips, device=device, **options)
    for frames, same in zip(client.read_frames(clips, **options), expected, strict=True):
        np.testing.assert_array_equal(frames, to_host(same), strict=True)


def test_inspect_counts_frames(client):
    assert client.inspect([encode()]) == [FileInfo((40, HEIGHT, WIDTH, 3), np.dtype(np.uint8))]
    with pytest.raises(InputError, match="input 0 is not"):
        client.inspect([b"neither an image nor a clip"])


def test_bad_requests_name_the_clip(client, triton):
    with pytest.raises(InputError, match=r"input 1.* 40 frames"):
        client.read_frames([encode(), encode()], [[0], [40]])
    with pytest.raises(InputError, match="whole numbers"):
        client.read_frames([encode()], [[0.5]])
    with pytest.raises(InferenceServerException, match="`indices` or `seconds`"):
        infer(triton, "video_frames", rows(encode()))
    with pytest.raises(InferenceServerException, match="`count` 2"):
        infer(triton, "video_frames", rows(encode()) | {"indices": np.int64([[1]]), "count": np.int64([[2]])})


def test_requests_run_together_and_a_bad_one_fails_alone(triton):
    wanted = [[index, 39 - index][: 1 + index % 2] for index in range(24)]
    clips = [b"no clip" if index == 9 else encode() for index in range(24)]
    wanted[14] = [40]
    before = statistics(triton, "video_frames").execution_count
    requests = [rows(clip) | {"indices": np.int64([row])} for clip, row in zip(clips, wanted, strict=True)]
    for index, answer in send_together(triton, "video_frames", requests).items():
        if index in (9, 14):
            assert answer.status() == "StatusCode.INVALID_ARGUMENT"
        else:
            assert numbers(answer.as_numpy("frames")[0]) == wanted[index]
    assert statistics(triton, "video_frames").execution_count - before < len(clips)


def test_frames_can_be_spread_evenly(triton):
    result = infer(triton, "video_frames", rows(encode(), encode()) | {"spread": np.int64([[4], [1]])})
    assert numbers(result["frames"][0]) == [0, 13, 26, 39]
    assert result["shape"][:, 0].tolist() == [4, 1]
    with pytest.raises(InferenceServerException, match="`spread` 0"):
        infer(triton, "video_frames", rows(encode()) | {"spread": np.int64([[0]])})


def test_a_video_stream_can_be_chosen(client):
    with av.open(clip := io.BytesIO(), "w", "matroska") as container:
        streams = [container.add_stream("h264", 10, width=width, height=160) for width in (160, 192)]
        for stream, level in zip(streams, (40, 200), strict=True):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((160, stream.width, 3), level, np.uint8))))
            container.mux(stream.encode())
    assert client.inspect([clip.getvalue()], stream=1)[0].shape == (1, 160, 192, 3)
    (frames,) = client.read_frames([clip.getvalue()], [[0]], stream=1)
    assert frames.shape == (1, 160, 192, 3) and abs(frames.mean() - 200) < 4
