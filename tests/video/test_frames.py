import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image

from tests.video.clips import COLOURS, HEIGHT, WIDTH, assert_close, encode, numbers, played, remux, with_edits
from unspool import InputError, read_frames
from unspool.common.devices import array_module, to_host
from unspool.video import ClipInfo, describe_clip, reader, timeline

KINDS = {
    "h264": lambda: encode(),
    "h264 open GOP": lambda: encode(params="open-gop=1"),
    "h264 open GOP in Matroska": lambda: encode("libx264", "matroska", params="open-gop=1"),
    "h264 with 16 B-frames": lambda: encode(params="keyint=100:bframes=16"),
    "h264 gradual refresh": lambda: encode(params="intra-refresh=1:bframes=0:ref=1"),
    "h264 interlaced": lambda: encode(params="interlaced=1"),
    "h264 10-bit": lambda: encode(pixel_format="yuv420p10le"),
    "h264 in MPEG-TS": lambda: encode("libx264", "mpegts"),
    "h264 in AVI": lambda: encode("libx264", "avi"),
    "h264 in FLV": lambda: encode("libx264", "flv"),
    "h264 with no container": lambda: encode("libx264", "h264"),
    "h264 fragmented": lambda: encode(movflags="frag_keyframe"),
    "h264 with negative offsets": lambda: encode(movflags="negative_cts_offsets"),
    "h264 late and uneven": lambda: encode(times=tuple(150 + n + n // 3 * 4 for n in range(40))),
    "hevc open GOP": lambda: encode("libx265"),
    "hevc in Matroska": lambda: encode("libx265", "matroska"),
    "hevc 10-bit": lambda: encode("libx265", pixel_format="yuv420p10le"),
    "hevc 4:4:4": lambda: encode("libx265", pixel_format="yuv444p"),
    "vp8": lambda: encode("libvpx", "webm"),
    "vp9": lambda: encode("libvpx-vp9", "webm"),
    "av1": lambda: encode("libsvtav1"),
    "mpeg4": lambda: encode("mpeg4"),
    "mpeg4 B-frames": lambda: encode("mpeg4", "avi", bf="2"),
    "mpeg2": lambda: encode("mpeg2video", "mpegts"),
    "mjpeg": lambda: encode("mjpeg", "avi", pixel_format="yuvj420p", full_range=True),
}


def assert_plays_the_same(clip, device):
    """Each frame is read alone, so that every way of seeking is tried, and then all together."""
    expected = played(clip)
    count = len(expected)
    is_mp4 = (clip if isinstance(clip, bytes) else clip.read_bytes())[4:8] == b"ftyp"
    for short in (100, 0) if is_mp4 else (100,):  # Only a long MP4 is numbered from its table.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(timeline, "SHORT_CLIP_PACKETS", short)
            assert describe_clip(clip) == ClipInfo(count, *expected.shape[1:3])
            alone = read_frames([clip] * count, [[index] for index in range(count)], device=device)
            assert_close(np.concatenate([to_host(frame) for frame in alone]), expected)
            assert_close(read_frames([clip], [range(count)], device=device)[0], expected)
    return numbers(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_index_is_the_frame_a_player_shows(kind, device):
    assert assert_plays_the_same(KINDS[kind](), device) == list(range(40))


@pytest.mark.parametrize("entropy_coder", ["cabac=0", "cabac=1"])
def test_detailed_keyframes_are_exact(entropy_coder, device):
    """Describing a clip decodes a keyframe that is cut short, which must leave no trace in the frames."""
    clips = [encode(count=3, crf=str(crf), params=entropy_coder, grain=20) for crf in range(10, 34, 2)]
    for clip, frames in zip(clips, read_frames(clips, [range(3)] * len(clips), device=device), strict=True):
        assert_close(frames, played(clip), levels=0 if device == "cpu" else 5)


def test_corpus(shared_data, device):
    folder = shared_data("video")
    for entry in json.loads((folder / "manifest.json").read_text()):
        path, count, first = folder / entry["file"], entry["frames"], entry["first_number"]
        assert describe_clip(path).frames == count, path
        rows = [list(range(count)), *([index] for index in range(count))]
        for row, frames in zip(rows, read_frames([path] * len(rows), rows, rotate=False, device=device), strict=True):
            assert frames.shape == (len(row), entry["height"], entry["width"], 3), path
            assert numbers(frames) == [first + index for index in row], path
        [stored], [shown] = (read_frames([path], [[-1]], rotate=rotate, device=device) for rotate in (False, True))
        assert np.array_equal(to_host(shown), np.rot90(to_host(stored), entry["rotation"] // 90, (1, 2))), path


@pytest.mark.parametrize("kind", ["h264", "hevc open GOP", "av1"])
@pytest.mark.parametrize("hidden", [5, 14])
def test_edit_list_hides_frames(kind, hidden, device, tmp_path):
    def start_early(packets):
        for packet in packets:
            shift = round(hidden / 30 / packet.time_base)
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    clip = remux(KINDS[kind](), tmp_path / "trimmed.mp4", edit=start_early)
    assert assert_plays_the_same(clip, device) == list(range(hidden, 40))
    assert numbers(read_frames([clip], seconds=[[0, 0.5]], device=device)[0]) == [hidden, hidden + 15]


@pytest.mark.parametrize("kind", ["h264", "hevc open GOP", "av1"])
@pytest.mark.parametrize(
    "spans", [[(2, 15)], [(None, 9), (3, 18)], [(3, 6), (26, 9)], [(25, 6), (1, 6)], [(0, 6), (3, 6)]], ids=str
)
def test_edit_list_trims_pauses_and_splices(kind, spans, device):
    expected = [number for first, count in spans if first is not None for number in range(first, first + count)]
    assert assert_plays_the_same(with_edits(KINDS[kind](), spans), device) == expected


@pytest.mark.parametrize("kind", ["h264 open GOP", "hevc open GOP"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_clip_cut_at_an_open_gop_starts_at_its_keyframe(kind, suffix, device, tmp_path):
    def from_an_open_gop(packets):
        opens = (n for n, key in enumerate(packets) if key.is_keyframe and packets[n + 1].pts < key.pts)
        return packets[next(opens) :]

    source = encode(params="open-gop=1:keyint=10") if kind.startswith("h264") else KINDS[kind]()
    shown = assert_plays_the_same(remux(source, tmp_path / f"cut.{suffix}", edit=from_an_open_gop), device)
    assert shown == list(range(shown[0], 40))


def test_b_frames_stored_without_display_times(device, tmp_path):
    def forget_display_times(packets):
        for packet in packets:
            packet.pts = packet.dts = packet.dts + 2 * packet.duration
        return packets

    clip = remux(encode(), tmp_path / "from-raw.mp4", edit=forget_display_times)
    assert assert_plays_the_same(clip, device) == list(range(40))


def test_joined_recordings(device):
    assert assert_plays_the_same(encode("libx264", "mpegts", count=16) * 2, device) == list(range(16)) * 2


def test_hidden_frames_are_not_counted(device, tmp_path):
    def hide_the_sixth(packets):
        memoryview(packets[5])[0] &= ~0x10  # VP8's show_frame
        return packets

    clip = remux(KINDS["vp8"](), tmp_path / "hidden.webm", edit=hide_the_sixth)
    assert assert_plays_the_same(clip, device) == [number for number in range(40) if number != 5]


def test_frames_cropped_at_the_top(device, tmp_path):
    clip = remux(encode(), tmp_path / "cropped.mp4", bitstream_filter="h264_metadata=crop_top=6")
    assert_close(read_frames([clip], [[3, 20]], device=device)[0], played(clip)[[3, 20]])


def test_frames_that_change_size_are_scaled_to_the_first(device, tmp_path):
    later = encode("libx264", "mpegts", size=(240, 320), times=tuple(range(30, 42)))
    clip = remux(encode("libx264", "mpegts", count=12) + later, tmp_path / "growing.ts")
    [frames] = read_frames([clip], [[5, 15]], device=device)
    assert frames.shape == (2, HEIGHT, WIDTH, 3)
    assert numbers(frames) == [5, 3]


@pytest.mark.parametrize("later_size", [(144, 192), (240, 320)])
@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9", "libsvtav1"])
def test_a_size_that_changes_as_in_a_video_call(codec, later_size, device, tmp_path):
    later = encode(codec, "webm", size=later_size, times=tuple(range(12, 24)))
    with av.open(io.BytesIO(later)) as source:
        rest = [packet for packet in source.demux() if packet.size]
        clip = remux(encode(codec, "webm", count=12), tmp_path / "call.webm", edit=lambda first: first + rest)
    for row, expected in (([5], [5]), ([15], [3]), ([11, 13], [11, 1]), ([5], [5])):
        [frames] = read_frames([clip], [row], device=device)
        assert frames.shape[1:] == (HEIGHT, WIDTH, 3)
        assert numbers(frames) == expected


def test_av1_that_shrinks_between_keyframes(device):
    clip = encode("libsvtav1", "webm", count=8, **{"svtav1-params": "resize-mode=1:resize-denom=16"})
    [frames] = read_frames([clip], [[0, 3, 7]], device=device)
    assert frames.shape[1:] == (HEIGHT, WIDTH, 3)
    assert numbers(frames) == [0, 3, 7]


def test_any_indices_from_a_mixed_batch(device, tmp_path):
    path = tmp_path / "klip: 50%d ü.mp4"
    path.write_bytes(encode())
    odd = encode("libvpx-vp9", "webm", size=(131, 203), count=5)
    clips = [path, np.frombuffer(KINDS["av1"](), np.uint8), bytearray(odd), encode()]
    batch = read_frames(clips, [[30, 2, 30, -1, np.array(-40)], np.array([7]), range(5), []], device=device)
    assert [numbers(frames) for frames in batch] == [[30, 2, 30, 39, 0], [7], [0, 1, 2, 3, 4], []]
    assert [frames.shape[1:] for frames in batch[2:]] == [(131, 203, 3), (HEIGHT, WIDTH, 3)]
    assert all(isinstance(frames, array_module(device).ndarray) and frames.dtype == np.uint8 for frames in batch)
    assert read_frames([], [], device=device) == []


@pytest.mark.parametrize("container, short", [("mp4", 100), ("mp4", 0), ("matroska", 100), ("mpegts", 100)])
def test_seconds_give_the_frame_on_screen(container, short, device, monkeypatch):
    monkeypatch.setattr(timeline, "SHORT_CLIP_PACKETS", short)
    times = tuple(150 + n + n // 3 * 4 for n in range(40))
    starts = (np.array(times) - 150) / 30
    clip = encode("libx264", container, times=times)
    exact, before = read_frames([clip, clip], seconds=[starts, starts[1:] - 0.005], device=device)
    assert numbers(exact) == list(range(40))
    assert numbers(before) == list(range(39))


@pytest.mark.parametrize("kind", ["h264 in AVI", "h264 with no container", "mpeg4 B-frames", "mjpeg", "vp9"])
def test_seconds_at_a_constant_rate(kind):
    assert numbers(read_frames([KINDS[kind]()], seconds=[[0, 0.51, 1.32]], device="cpu")[0]) == [0, 15, 39]


@pytest.mark.parametrize("codec, pixel_format", [("libx264", "yuv420p"), ("libx265", "yuv420p10le")])
@pytest.mark.parametrize("matrix", ["ITU601", "ITU709", "BT2020"])
@pytest.mark.parametrize("full_range", [False, True])
def test_colours_follow_matrix_and_range(codec, pixel_format, matrix, full_range, device):
    clip = encode(codec, count=6, pixel_format=pixel_format, matrix=matrix, full_range=full_range)
    [frames] = read_frames([clip], [[1]], device=device)
    assert_close(to_host(frames)[0, -12, WIDTH // 8 :: WIDTH // 4], COLOURS)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation(degrees, mirrored, device, tmp_path):
    clip = remux(encode(), tmp_path / "turned.mp4", prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    stored = played(encode())[[9]]
    shown = np.rot90(stored, degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    assert_close(read_frames([clip], [[9]], device=device)[0], shown)
    assert_close(read_frames([clip], [[9]], rotate=False, device=device)[0], stored)
    assert describe_clip(clip) == ClipInfo(40, *shown.shape[1:3])


def test_clips_with_the_same_stream_keep_their_containers_rotation_and_colours(device, tmp_path):
    def tag(matrix, colour_range):
        return lambda stream: (
            setattr(stream.codec_context, "colorspace", matrix),
            setattr(stream.codec_context, "color_range", colour_range),
        )

    untagged = encode(params="colormatrix=undef")
    for number, prepare in enumerate([None, tag(1, 1), tag(6, 1), tag(6, 2)]):
        clip = remux(untagged, tmp_path / f"{number}.mkv", prepare=prepare)
        assert_close(read_frames([clip], [[9]], device=device)[0], played(clip)[[9]])
    for turns in range(4):
        clip = remux(encode(), tmp_path / "turned.mp4", prepare=lambda s, n=turns: s.set_display_rotation(90 * n))
        assert_close(read_frames([clip], [[9]], device=device)[0], np.rot90(played(encode())[[9]], turns, (1, 2)))


@pytest.mark.parametrize("size", [(37, 50), (300, 201), (1, 1)])
def test_size_resizes_after_rotation_as_pillow_does(size, device, tmp_path):
    clips = [remux(encode(), tmp_path / "turned.mp4", prepare=lambda s: s.set_display_rotation(90)), KINDS["mpeg4"]()]
    whole, resized = (read_frames(clips, [[9], [4]], size=target, device=device) for target in (None, size))
    for original, frames in zip(whole, resized, strict=True):
        expected = Image.fromarray(to_host(original)[0]).resize(size[::-1], Image.Resampling.BILINEAR)
        assert_close(frames, np.asarray(expected)[None], levels=1)


def test_only_the_groups_with_wanted_frames_are_read(device, monkeypatch):
    clip, read, original = encode(count=250), set(), reader.ClipReader._read
    monkeypatch.setattr(reader.ClipReader, "_read", lambda self, number: read.add(number) or original(self, number))
    assert numbers(read_frames([clip], [[200, 100]], device=device)[0]) == [200, 100]
    assert read <= {0, 1, *range(96, 108), *range(192, 204)}


@pytest.mark.parametrize("kind", ["h264 open GOP", "h264 in MPEG-TS", "hevc in Matroska", "h264 in AVI", "vp9"])
def test_clips_too_large_to_keep_are_read_again(kind, device, monkeypatch, tmp_path):
    monkeypatch.setattr(reader, "KEPT_BYTES", 0)
    monkeypatch.setattr(reader, "SMALL_FILE_BYTES", 0)
    (path := tmp_path / "klip: 50%d ü").write_bytes(KINDS[kind]())
    assert assert_plays_the_same(path, device) == list(range(40))


def test_a_rewritten_file_is_surveyed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("unspool.video.clip.LONG_CLIP_PACKETS", 1)
    path = tmp_path / "clip.mp4"
    for count in (40, 250):
        path.write_bytes(encode(count=count))
        assert [numbers(read_frames([path], [[-1]], device="cpu")[0]) for _ in range(2)] == [[count - 1]] * 2


def test_concurrent_calls(device):
    clips = [encode(), KINDS["vp9"](), KINDS["hevc open GOP"]()]
    with ThreadPoolExecutor(6) as pool:
        batches = pool.map(lambda index: read_frames(clips, [[index, 39 - index]] * 3, device=device), range(18))
        for index, batch in enumerate(batches):
            assert [numbers(frames) for frames in batch] == [[index, 39 - index]] * 3


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_short_clips_are_opened_in_turn_but_decoded_at_once(codec, monkeypatch):
    clip, both, frames = encode(codec), threading.Barrier(2, timeout=30), reader.ClipReader._frames
    with pytest.raises(InputError):
        describe_clip(clip[:40])  # A failure must give up its turn too.
    describe_clip(clip)  # From now on, an H.264 clip with these headers is opened without decoding.

    def meet_and_decode(self, packets):
        both.wait()
        return frames(self, packets)

    monkeypatch.setattr(reader.ClipReader, "_frames", meet_and_decode)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    assert [numbers(batch) for batch in read_frames([clip] * 2, [[3], [7]], device="cpu")] == [[3], [7]]


def test_every_demuxer_is_closed_because_pyav_leaks_those_that_are_not(monkeypatch):
    demuxers, demux = [], reader.ClipReader._demux
    monkeypatch.setattr(reader.ClipReader, "_demux", lambda self: demuxers.append(demux(self)) or demuxers[-1])
    assert numbers(read_frames([encode()], [[1, 25]], device="cpu")[0]) == [1, 25]
    assert len(demuxers) > 1
    assert [next(demuxer, None) for demuxer in demuxers] == [None] * len(demuxers)
