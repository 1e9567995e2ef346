"""Decoding on the CPU, with FFmpeg."""

import contextlib
import errno
from collections.abc import Callable
from dataclasses import replace

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from unspool.common.errors import InputError
from unspool.video.clip import Clip, Run
from unspool.video.timeline import REORDER_LIMIT

Take = Callable[[int, av.VideoFrame], None]


def decode_run(clip: Clip, run: Run, put: Callable[[int, np.ndarray], None]) -> None:
    """Call `put` with each wanted frame's index and its H,W,3 pixels."""
    height, width = clip.appearance.height, clip.appearance.width
    reformatter = VideoReformatter()

    def convert(index: int, frame: av.VideoFrame) -> None:
        # Repeating chroma samples is what the GPU does. A frame of another size than the first is scaled to it.
        regular = (frame.height, frame.width) == (height, width) and height % 2 == width % 2 == 0
        interpolation = Interpolation.POINT if regular else Interpolation.BILINEAR
        try:
            rgb = reformatter.reformat(frame, width, height, "rgb24", interpolation=interpolation, threads=1)
        except av.FFmpegError as error:
            if error.errno != errno.ENOTSUP:
                raise
            raise InputError(
                f"{clip.name} is {frame.format.name} with colour matrix {frame.colorspace} of ITU-T H.273, which "
                "FFmpeg cannot convert to RGB. Encode it with BT.601, BT.709 or non-constant-luminance BT.2020."
            ) from error
        put(index, rgb.to_ndarray())

    decode_wanted(clip, run, convert)


def decode_wanted(clip: Clip, run: Run, take: Take) -> None:
    """Call `take` with each wanted frame's index and picture. If a frame comes twice, the second is the right one."""
    keys = clip.timeline.seek_table.keys
    group = int(np.searchsorted(keys, run.first))
    # A stream with gradual refresh has no whole picture until some time after a keyframe, so try further back.
    for first in sorted({run.first, int(keys[max(0, group - 1)]), int(keys[0])}, reverse=True):
        lost = _first_lost_frame(clip, replace(run, first=first), take)
        if lost is None:
            return
    raise InputError(
        f"{clip.name} has {clip.frame_count} frames, but is truncated or damaged so that frame {lost} cannot be "
        "decoded. Copy or encode it again."
    )


def _first_lost_frame(clip: Clip, run: Run, take: Take) -> int | None:
    """Decode the run, and return the index of a wanted frame that is missing or may depend on a damaged one."""
    counted = clip.timeline.origin == "decoder"
    packets = clip.reader.packets(run.first) if counted else clip.packets(run)
    missing, taken, last = dict(run.wanted), list[tuple[int, int]](), max(run.wanted)
    with contextlib.suppress(av.InvalidDataError):
        for count, frame in enumerate(clip.reader.decode(packets)):
            number = frame.pts or 0
            if frame.is_corrupt:
                # B-frames come out before a frame that they depend on, so its damage shows only afterwards.
                return min([*missing.values(), *(index for packet, index in taken if packet > number)], default=None)
            if (index := missing.pop(count if counted else number, None)) is not None:
                take(index, frame)
                taken.append((number, index))
            if counted and count >= last + REORDER_LIMIT:
                break
    return min(missing.values(), default=None)
