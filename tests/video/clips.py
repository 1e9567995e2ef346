"""Clips whose frames show their own numbers."""

import contextlib
import functools
import io
import os
import struct
from fractions import Fraction

import av
import numpy as np

from unspool.common.devices import to_host

HEIGHT, WIDTH = 160, 256  # above NVDEC's smallest size for every codec
COLOURS = np.array([[200, 40, 40], [40, 180, 60], [30, 60, 210], [220, 200, 50]], np.uint8)
MATRICES = {"ITU709": 1, "ITU601": 6, "BT2020": 9}
FAST = {
    "libx264": {"crf": "16", "x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:"},
    "libx265": {"crf": "16", "preset": "ultrafast", "x265-params": "log-level=none:keyint=12:scenecut=0:"},
    "libvpx-vp9": {"g": "12", "crf": "16", "b": "0", "cpu-used": "8"},
    "libvpx": {"g": "12", "b": "1M"},
    "libsvtav1": {"g": "12", "crf": "16", "preset": "12"},
    "mpeg4": {"g": "12", "b": "2M"},
    "mpeg2video": {"g": "12", "b": "2M", "bf": "2"},
    "mjpeg": {"b": "4M"},
}


def picture(number, height=HEIGHT, width=WIDTH):
    """The number in binary, then moving texture, then colour bars."""
    rows, columns = np.mgrid[:height, :width]
    image = COLOURS[columns * 4 // width]
    texture = 128 + 90 * np.sin((columns + 3 * number) / 7) * np.cos((rows - number) / 5)
    bits = 255 * (number >> (7 - columns * 8 // width) & 1)
    for part, gray in ((rows < 3 * height // 4, texture), (rows < height // 2, bits)):
        image[part] = gray[part][:, None]
    return image


def numbers(frames):
    frames = to_host(frames)
    height, width = frames.shape[1:3]
    assert all(frame.any() for frame in frames)
    bits = frames[:, height // 4, (2 * np.arange(8) + 1) * width // 16].mean(axis=-1) > 127
    return np.packbits(bits, axis=-1).ravel().tolist()


@contextlib.contextmanager
def same_scheduling():
    """As root, SVT-AV1 leaves its caller a real-time thread. Later, OpenMP's spinning would starve its own workers."""
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, priority)


@functools.cache
@same_scheduling()
def encode(
    codec="libx264",
    container="mp4",
    *,
    count=40,
    size=(HEIGHT, WIDTH),
    pixel_format="yuv420p",
    matrix="ITU601",
    full_range=False,
    times=None,
    params="",
    movflags=None,
    grain=0,
    **options,
):
    """`times` are in 1/30 s. `params` adds to the settings of x264 or x265."""
    options = {key: value + params * key.endswith("-params") for key, value in FAST[codec].items()} | options
    file = io.BytesIO()
    with av.open(file, "w", container, options={"movflags": movflags} if movflags else {}) as output:
        stream = output.add_stream(codec, 30, options=options)
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = size, pixel_format
        context.colorspace, context.color_range = MATRICES[matrix], 2 if full_range else 1
        context.thread_count = 1
        for number, time in enumerate(times or range(count)):
            noise = np.random.default_rng(number).normal(0, grain, (*size, 3)) if grain else 0
            pixels = np.clip(picture(number, *size) + noise, 0, 255).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels).reformat(
                format=pixel_format, dst_colorspace=matrix, dst_color_range=context.color_range
            )
            frame.pts, frame.time_base = time, Fraction(1, 30)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def remux(clip, path, *, edit=list, prepare=None, bitstream_filter="null", **options):
    """Copy a clip's packets to `path`, after `edit` has changed their list and `prepare` the new stream."""
    with av.open(io.BytesIO(clip)) as source, av.open(str(path), "w", options=options) as output:
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        rewrite = av.BitStreamFilterContext(bitstream_filter, source.streams.video[0], stream)
        if prepare:
            prepare(stream)
        for original in edit([packet for packet in source.demux(video=0) if packet.size]):
            for packet in rewrite.filter(original):
                packet.stream = stream
                output.mux(packet)
    return path


def with_edits(clip, spans):
    """Give an MP4 from `encode` an edit list that shows each (first frame, count) in turn. None is a pause."""
    index = clip.rindex(b"moov") - 4
    header = bytearray(clip[index:])
    start = header.index(b"elst") + 8
    delay = int.from_bytes(header[start + 8 : start + 12])
    entries = (
        struct.pack(">Iii", count * 1000 // 30, -1 if first is None else delay + 512 * first, 1 << 16)
        for first, count in spans
    )
    header[start : start + 16] = len(spans).to_bytes(4) + b"".join(entries)
    for box in (b"moov", b"trak", b"edts", b"elst"):
        size = slice(header.index(box) - 4, header.index(box))
        header[size] = (int.from_bytes(header[size]) + 12 * (len(spans) - 1)).to_bytes(4)
    return clip[:index] + header


def played(clip):
    """Every frame, from decoding the clip straight through."""
    with av.open(io.BytesIO(clip) if isinstance(clip, bytes) else str(clip)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return np.stack(
            [frame.to_ndarray(format="rgb24", interpolation="POINT") for frame in container.decode(video=0)]
        )


def assert_close(frames, expected, levels=5):
    """FFmpeg's conversion to RGB rounds coarsely, by up to 4 levels."""
    frames = to_host(frames)
    assert frames.shape == expected.shape
    assert np.abs(frames.astype(np.int16) - expected).max() <= levels
