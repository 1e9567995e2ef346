"""Choosing a stream, its timing and its size, and streams with no container."""

import io
import multiprocessing
import threading

import av
import pytest
from PIL import Image

from tests.video.clips import encode, numbers, picture
from unspool import InputError, read_frames
from unspool.video import describe_clip, open_lock, reader, timeline

MULTIPART = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: 9000\r\n\r\n%b\r\n"


def jpeg(number):
    Image.fromarray(picture(number)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_each_video_stream_can_be_chosen(suffix, device, tmp_path, monkeypatch):
    monkeypatch.setattr("unspool.video.clip.LONG_CLIP_PACKETS", 1)
    sources = [av.open(io.BytesIO(clip)) for clip in (encode(), encode(count=30, size=(192, 320)))]
    with av.open(str(path := tmp_path / f"two.{suffix}"), "w") as output:
        streams = [output.add_stream_from_template(source.streams.video[0], opaque=True) for source in sources]
        for source, stream in zip(sources, streams, strict=True):
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)
    described = [describe_clip(path, stream=number) for number in (None, 0, 1)]
    assert [(clip.frames, clip.height, clip.streams) for clip in described] == [(40, 160, 2)] * 2 + [(30, 192, 2)]
    first, second = read_frames([path, path.read_bytes()], [[2, -1]] * 2, stream=[0, 1], device=device)
    assert (numbers(first), numbers(second), second.shape[1]) == ([2, 39], [2, 29], 192)
    assert numbers(read_frames([path], [[1, -1]], stream=1, device=device)[0]) == [1, 29]
    with pytest.raises(InputError, match=r"no video stream 2\. Its video streams are numbered 0 to 1"):
        describe_clip(path, stream=2)


@pytest.mark.parametrize(
    "options",
    [{}, {"container": "matroska"}, {"container": "mpegts"}, {"codec": "mpeg4", "container": "avi"}, {"count": 250}],
)
def test_frame_rate_and_duration(options):
    clip = describe_clip(encode(**options))
    assert (clip.fps, clip.duration) == (30, pytest.approx(options.get("count", 40) / 30, abs=0.002))


def test_a_varying_frame_rate_is_its_mean():
    clip = describe_clip(encode("libvpx-vp9", "webm", times=(0, 1, 2, 10, 11, 29)))
    assert (clip.fps, clip.duration) == pytest.approx((6, 1), rel=0.01)


def test_size_may_be_the_shorter_side(device):
    wide, tall = read_frames([encode(), encode(size=(256, 160))], [[5], [6]], size=99, device=device)
    assert (wide.shape, tall.shape, numbers(wide), numbers(tall)) == ((1, 99, 158, 3), (1, 158, 99, 3), [5], [6])


@pytest.mark.parametrize("part", [b"%b", b"%b\0\0\0", MULTIPART], ids=["plain", "padded", "multipart"])
def test_bare_mjpeg(part, device, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "SMALL_FILE_BYTES", 0)
    (path := tmp_path / "camera").write_bytes(
        b"".join(part % jpeg(number).ljust(9000 * (part == MULTIPART), b"\0") for number in range(10))
    )
    for source in (path, path.read_bytes()):
        assert numbers(read_frames([source], [[9, 0, 4]], device=device)[0]) == [9, 0, 4]
        assert (describe_clip(source).frames, describe_clip(source).fps) == (10, 25)


def test_jpeg_that_is_no_whole_stream():
    with pytest.raises(InputError, match="not a video"):
        describe_clip(jpeg(0))
    with pytest.raises(InputError, match="is truncated"):
        describe_clip((jpeg(0) + jpeg(1))[:-900])


@pytest.mark.parametrize("lock", [open_lock._LOCK, timeline._TABLE_LOCK], ids=["opening", "numbering"])
def test_a_child_forked_while_another_thread_holds_a_lock(lock):
    def check():
        assert numbers(read_frames([encode()], [[3, 30]], device="cpu")[0]) == [3, 30]

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    holder = threading.Thread(target=lock.get().acquire)
    holder.start(), holder.join()
    try:
        child.start(), child.join(60)
    finally:
        lock.get().release()
        child.kill()
    assert child.exitcode == 0
