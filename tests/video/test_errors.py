import io
import wave

import av
import pytest

from tests.video.clips import assert_close, encode, numbers, played, remux
from unspool import InputError, read_frames
from unspool.video import describe_clip
from unspool.video.bitstream import NalSyntax


@pytest.mark.parametrize("index", [40, -41, 2**70])
def test_index_out_of_range(index, device):
    with pytest.raises(InputError, match=f"input 1 has 40 frames, so index {index} "):
        read_frames([encode(), encode()], [[0], [3, index]], device=device)
    assert numbers(read_frames([encode()], [[3]], device=device)[0]) == [3]


def test_the_first_bad_clip_is_named_though_another_starts_earlier():
    with pytest.raises(InputError, match="input 1 has 40 frames, so index 41 "):
        read_frames([encode()] * 40, [[0], [41], *[[99]] * 38], device="cpu")


@pytest.mark.parametrize("time", [-0.1, 1.34, 1e300])
def test_time_out_of_range(time):
    with pytest.raises(InputError, match=r"walk has 40 frames and lasts 1\.333 s"):
        read_frames([encode()], seconds=[[time]], names=["walk"], device="cpu")


@pytest.mark.parametrize(
    "name, options",
    [
        ("index-last.mp4", {}),
        ("index-first.mp4", {"movflags": "faststart"}),
        ("fragments.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("whole.mkv", {}),
        ("live.mkv", {"live": "1"}),
        ("old.avi", {"bitstream_filter": "h264_mp4toannexb"}),
        ("broadcast.ts", {}),
        ("disc.m2ts", {}),
    ],
)
def test_truncated_file(name, options, device, tmp_path):
    path = remux(encode(), tmp_path / name, **options)
    whole = path.read_bytes()
    assert numbers(read_frames([path], [[-1]], device=device)[0]) == [39]
    for share in (0.55, 0.8, 0.95):
        path.write_bytes(whole[: int(len(whole) * share) | 1])
        with pytest.raises(InputError, match=f"{name} is truncated"):
            read_frames([path], [[0]], device=device)


def test_truncated_file_gives_its_frame_count(tmp_path):
    whole = remux(encode(), tmp_path / "clip.mp4", movflags="faststart").read_bytes()
    with pytest.raises(InputError, match=r"the input is truncated.* 40 frames"):
        describe_clip(whole[:-1])
    assert describe_clip(whole + b"a camera's own trailer").frames == 40


def test_stream_that_ends_in_mid_frame(device):
    clip = encode("libx264", "mpegts", params="keyint=1", count=4)
    with pytest.raises(InputError, match="truncated or damaged"):
        read_frames([clip[: -188 * 2]], [[-1]], device=device)


# Packet 12 is a keyframe. Packet 13 is frame 16, which the B-frames shown before it depend on.
@pytest.mark.parametrize("packet, kept, index", [(12, 0.5, 16), (13, 0.5, 16), (13, 0.5, 13), (13, 0, 20)])
def test_damaged_frame_is_not_concealed(packet, kept, index, device, tmp_path):
    def damage(packets):
        data = memoryview(packets[packet])[int(packets[packet].size * kept) :]
        data[:] = bytes(len(data))
        return packets

    clip = remux(encode(), tmp_path / "damaged.mp4", edit=damage)
    assert_close(read_frames([clip], [[3, 30]], device=device)[0], played(encode())[[3, 30]])
    with pytest.raises(InputError, match=rf"damaged\.mp4 has 40 frames, but .* frame {index} cannot"):
        read_frames([clip], [[index]], device=device)


@pytest.mark.parametrize("place", [0, 20, 47])
def test_a_run_of_zeros_anywhere_in_a_packet_keeps_it_from_nvdec(place):
    syntax = NalSyntax("h264", bytes([1, 100, 0, 31, 0xFF, 0xE0, 0]))  # Lengths take four bytes.

    def is_well_formed(zeros):
        data = (50).to_bytes(4) + (b"a" * place + bytes(zeros)).ljust(50, b"a")
        return syntax.is_well_formed(data, syntax.split(data))

    assert is_well_formed(2) and not is_well_formed(3)


def test_colour_matrix_that_cannot_be_converted(device, tmp_path):
    clip = remux(encode(), tmp_path / "ictcp.mp4", bitstream_filter="h264_metadata=matrix_coefficients=14")
    with pytest.raises(InputError, match=r"ictcp\.mp4 is yuv420p with colour matrix 14"):
        read_frames([clip], [[0]], device=device)


def test_files_without_video(device, tmp_path):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as output:
        output.setparams((1, 2, 8000, 0, "NONE", ""))
        output.writeframes(bytes(16000))
    with av.open(io.BytesIO(sound.getvalue())) as source, av.open(str(tmp_path / "sound.mkv"), "w") as output:
        stream = output.add_stream("flac", 8000, layout="mono")
        for frame in [*source.decode(audio=0), None]:
            output.mux(stream.encode(frame))
    with pytest.raises(InputError, match=r"sound\.mkv has no video"):
        read_frames([tmp_path / "sound.mkv"], [[0]], device=device)
    for data in (b"", b"not a clip" * 100, sound.getvalue()):
        with pytest.raises(InputError, match="input 0 is truncated or is not a video"):
            read_frames([data], [[]], device=device)
    for path in (tmp_path / "absent.mp4", tmp_path):
        with pytest.raises(InputError, match="cannot be read"):
            read_frames([path], [[0]], device=device)


def test_playlist_is_not_followed(tmp_path):
    (tmp_path / "other.mp4").write_bytes(encode())
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="not a video"):
        describe_clip(tmp_path / "list.mp4")


def test_tags_in_a_legacy_encoding():
    assert describe_clip(encode().replace(b"Lavf", b"L\xe9\xe8f")).frames == 40


def test_slanted_clip(tmp_path):
    clip = remux(encode(), tmp_path / "slanted.mp4", prepare=lambda stream: stream.set_display_rotation(30))
    with pytest.raises(InputError, match="rotate=False"):
        read_frames([clip], [[1]], device="cpu")
    assert numbers(read_frames([clip], [[1]], rotate=False, device="cpu")[0]) == [1]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"clips": "clip.mp4", "indices": [[0]]}, "must be a list"),
        ({"clips": [3], "indices": [[0]]}, "input 0 is a int"),
        ({}, "either indices or seconds"),
        ({"indices": [[0]], "seconds": [[0]]}, "either indices or seconds"),
        ({"indices": [[0], [1]]}, "length 2, but there are 1 clips"),
        ({"indices": [0]}, "one list for each clip"),
        ({"indices": [[1.0]]}, "not an integer"),
        ({"indices": [[True]]}, "not an integer"),
        ({"indices": [range(10**12)]}, "UNSPOOL_MAX_FRAMES"),
        ({"seconds": [[float("nan")]]}, "not a time"),
        ({"indices": [[0]], "size": 22.4}, "two positive integers"),
        ({"indices": [[0]], "size": 20_000}, "A resized frame of input 0 has 640,000,000 pixels"),
        ({"indices": [[0]], "stream": -1}, "stream is -1"),
        ({"indices": [[0]], "stream": 1}, "input 0 has no video stream 1. It has only stream 0"),
        ({"indices": [[0]], "size": (0, 4)}, "two positive integers"),
        ({"indices": [[0]], "size": (10**6, 10**6)}, "UNSPOOL_MAX_PIXELS"),
        ({"indices": [[0]], "names": []}, "names is of length 0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        read_frames(**{"clips": [encode()], "device": "cpu"} | arguments)


def test_frame_over_the_pixel_limit(monkeypatch):
    monkeypatch.setenv("UNSPOOL_MAX_PIXELS", "1000")
    with pytest.raises(InputError, match="40,960 pixels"):
        describe_clip(encode())


def test_result_too_large_for_memory(device):
    with pytest.raises(InputError, match=r"input 0: 10,000 frames of 20000x20000.* do not fit in free memory"):
        read_frames([encode()], [[0] * 10_000], size=(20_000, 20_000), device=device)


def test_clips_that_fit_in_memory_only_one_at_a_time(monkeypatch):
    monkeypatch.setattr("unspool.common.host_memory.UNCHECKED_BYTES", 0)
    monkeypatch.setattr("unspool.common.host_memory.free_host_bytes", lambda: 200_000)
    assert numbers(read_frames([encode()], [[1]], device="cpu")[0]) == [1]
    with pytest.raises(InputError, match="do not fit in free memory"):
        read_frames([encode()] * 2, [[1]] * 2, device="cpu")
