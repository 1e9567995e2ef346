"""The other tests pass whichever decoder ran. These show that it was NVDEC."""

import logging

import numpy as np
import pytest

from tests.video.clips import assert_close, encode, played
from unspool import read_frames

pytestmark = pytest.mark.gpu

ROWS = [[39, 0, 17], [11], [12, 25], list(range(40)), [23, 35]]


@pytest.fixture
def decoders_used(caplog):
    """Check frames from all over a clip, and return what the log says of who decoded them."""

    def read(clip):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "unspool.video"):
            batch = read_frames([clip] * len(ROWS), ROWS, names=["clip"] * len(ROWS), device="gpu")
        expected = played(clip)
        for frames, row in zip(batch, ROWS, strict=True):
            assert_close(frames, expected[row])
        return {record.getMessage() for record in caplog.records if record.name == "unspool.video"}

    return read


@pytest.mark.parametrize(
    "codec, container, options",
    [
        ("libx264", "mp4", {}),
        ("libx264", "matroska", {"size": (270, 482)}),
        ("libx264", "mp4", {"matrix": "ITU709", "full_range": True}),
        ("libx264", "mp4", {"params": "open-gop=1"}),
        ("libx265", "mp4", {}),
        ("libx265", "mp4", {"pixel_format": "yuv420p10le"}),
        ("libvpx-vp9", "webm", {}),
        ("libvpx-vp9", "mp4", {}),
    ],
)
def test_common_codecs(codec, container, options, decoders_used):
    assert decoders_used(encode(codec, container, **options)) == {"clip: decoded on NVDEC"}


@pytest.mark.parametrize(
    "encoder, codec, pixel_format",
    [("libsvtav1", "av1", "yuv420p"), ("libx264", "h264", "yuv420p10le"), ("libx265", "hevc", "yuv444p")],
)
def test_formats_that_only_some_gpus_have(encoder, codec, pixel_format, decoders_used):
    from unspool.video import nvdec, surfaces

    [message] = decoders_used(encode(encoder, pixel_format=pixel_format))
    supported = nvdec.capabilities(0, codec, surfaces.SURFACE_FORMATS[pixel_format])["supported"]
    assert ("decoded on NVDEC" if supported else "this GPU does not decode") in message


def test_fallback_says_why(decoders_used):
    [message] = decoders_used(encode("libx265", size=(32, 64)))
    assert message == "clip: decoding on the CPU, because this GPU does not decode hevc at 64x32"


def test_one_session_serves_clip_after_clip():
    from unspool.video.nvdec import POOL

    clips = [encode(crf=crf) for crf in ("10", "30")]  # They differ in their picture parameters too.
    POOL.trim(0)
    sessions = []
    for index in np.random.default_rng(0).integers(40, size=12).tolist():
        clip = clips[len(sessions) % 2]
        assert_close(read_frames([clip], [[index]], device="gpu")[0], played(clip)[[index]])
        sessions.extend(POOL._idle)
    assert sessions == sessions[:1] * 12


def test_idle_sessions_make_way_for_a_new_one(monkeypatch):
    from unspool.video import nvdec

    nvdec.POOL.trim(0)
    read_frames([encode("libx265")], [[3]], device="gpu")
    idle, start = nvdec.POOL._idle[0], nvdec.Session

    def start_if_room(form):
        if idle in nvdec.POOL._idle:
            raise MemoryError
        return start(form)

    monkeypatch.setattr(nvdec, "Session", start_if_room)
    assert_close(read_frames([encode()], [[7]], device="gpu")[0], played(encode())[[7]])
    assert idle not in nvdec.POOL._idle


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("fresh", [True, False])
def test_open_gop_from_any_keyframe(codec, fresh, caplog):
    """NVDEC drops the H.264 frame that leads keyframe 12, and shows the one that leads 36."""
    from unspool.video.nvdec import POOL

    clip = encode(codec, params="open-gop=1")
    expected = played(clip)
    caplog.set_level(logging.INFO, "unspool.video")
    for index in [17, 39] if fresh else np.random.default_rng(0).permutation(40).tolist():
        POOL.trim(0 if fresh else 2)
        assert_close(read_frames([clip], [[index]], device="gpu")[0], expected[[index]])
    assert not caplog.messages


def test_clips_of_one_size_that_need_more_reference_frames(decoders_used):
    for params in ("ref=1:bframes=0", "ref=16:keyint=40"):
        assert decoders_used(encode(params=params)) == {"clip: decoded on NVDEC"}


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_runs_that_end_at_the_end_of_a_call_or_beside_it(codec, caplog):
    from unspool.video.nvdec import PICTURES_A_CALL

    clip = encode(codec, count=3 * PICTURES_A_CALL, params="keyint=250:bframes=0")
    expected = played(clip)
    caplog.set_level(logging.INFO, "unspool.video")
    for length in (1, PICTURES_A_CALL - 1, PICTURES_A_CALL, PICTURES_A_CALL + 1, 2 * PICTURES_A_CALL, 2):
        row = list(range(length))
        assert_close(read_frames([clip], [row], device="gpu")[0], expected[row])
    assert not caplog.messages


def test_the_librarys_packets_have_the_fields_that_a_session_fills_in():
    import PyNvVideoCodec

    packet, fields = PyNvVideoCodec.PacketData(), {"bsl_data": 2**40, "bsl": 7, "decode_flag": 8, "pts": 3}
    for name, value in fields.items():
        assert hasattr(packet, name)
        setattr(packet, name, value)
    assert {name: getattr(packet, name) for name in fields} == fields
