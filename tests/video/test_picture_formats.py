"""What keeps a clip off NVDEC once its pictures change, checked against the sizes that FFmpeg decodes."""

import io

import av
import pytest

from tests.video.clips import HEIGHT, WIDTH, encode, remux
from unspool.video.picture_formats import declared_formats, keeps_format

ENCODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9", "av1": "libsvtav1"}


def packets(clip):
    with av.open(io.BytesIO(clip)) as source:
        return [bytes(packet) for packet in source.demux() if packet.size]


def kept(codec, stream):
    first = frozenset(declared_formats(codec, stream[0]))
    return [keeps_format(codec, packet, first) for packet in stream]


@pytest.mark.parametrize("codec", ENCODERS)
def test_a_plain_clip_keeps_its_format(codec):
    assert kept(codec, packets(encode(ENCODERS[codec], "webm"))) == [True] * 40


@pytest.mark.parametrize(
    "codec, change",
    [(codec, {"size": size}) for codec in ENCODERS for size in [(144, 192), (240, 320), (HEIGHT, WIDTH + 2)]]
    + [("vp9", {"pixel_format": "yuv444p"}), ("av1", {"pixel_format": "yuv420p10le"})]
    + [(codec, change) for codec in ("vp9", "av1") for change in ({"matrix": "ITU709"}, {"full_range": True})],
)
def test_a_keyframe_that_differs(codec, change):
    first, later = (packets(encode(ENCODERS[codec], "webm", count=3, **options)) for options in ({}, change))
    assert kept(codec, first + later)[:4] == [True, True, True, False]


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p"])
def test_vp9_sizes(pixel_format):
    key, predicted = packets(encode("libvpx-vp9", "webm", count=2, size=(131, 203), pixel_format=pixel_format))
    assert ("size", 203, 131) in declared_formats("vp9", key)
    assert declared_formats("vp9", predicted) == set()


def test_vp9_that_shrinks_between_keyframes():
    """The start of the frame at which libvpx, short of bits, went from 640x480 to 480x360."""
    frame, plain = bytes.fromhex("8600c09000ef80b3c09fc077"), packets(encode("libvpx-vp9", "webm"))[1]
    index = b"\xc9" + len(plain).to_bytes(2, "little") + len(frame).to_bytes(2, "little") + b"\xc9"
    assert declared_formats("vp9", frame) == declared_formats("vp9", plain + frame + index) == {("size", 480, 360)}


@pytest.mark.parametrize("rewrite", ["null", "av1_metadata=tick_rate=30:num_ticks_per_picture=5"])
@pytest.mark.parametrize("shrinks", [False, True])
def test_av1_that_shrinks_between_keyframes(shrinks, rewrite, tmp_path):
    clip = encode("libsvtav1", "webm", count=8, **{"svtav1-params": f"resize-mode={shrinks:d}:resize-denom=16"})
    clip = remux(clip, tmp_path / "clip.webm", bitstream_filter=rewrite).read_bytes()
    with av.open(io.BytesIO(clip)) as source:
        assert {frame.width for frame in source.decode()} == ({WIDTH, WIDTH // 2} if shrinks else {WIDTH})
    assert all(kept("av1", packets(clip))) != shrinks


@pytest.mark.parametrize("codec", ENCODERS)
def test_a_keyframe_cut_inside_its_size_differs(codec):
    key = packets(encode(ENCODERS[codec], "webm"))[0]
    assert kept(codec, [key, key[:7]]) == [True, False]
