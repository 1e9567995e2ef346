"""Decoding on the CPU, with FFmpeg."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from unspool.errors import InputError
from unspool.video.clip import Clip, Run


def decode_run(clip: Clip, run: Run, put: Callable[[int, np.ndarray], None]) -> None:
    """Call `put` with each wanted frame's index and its H,W,3 pixels."""
    height, width = clip.appearance.height, clip.appearance.width
    reformatter = VideoReformatter()
    for index, frame in wanted_frames(clip, run):
        # Repeating chroma samples is what the GPU does. A frame of another size than the first is scaled to it.
        regular = (frame.height, frame.width) == (height, width) and height % 2 == width % 2 == 0
        interpolation = Interpolation.POINT if regular else Interpolation.BILINEAR
        put(
            index,
            reformatter.reformat(frame, width, height, "rgb24", interpolation=interpolation, threads=1).to_ndarray(),
        )


def wanted_frames(clip: Clip, run: Run) -> Iterator[tuple[int, av.VideoFrame]]:
    missing = dict(run.wanted)
    keys = clip.timeline.seek_table.keys
    group = int(np.searchsorted(keys, run.first))
    # A stream with gradual refresh has no whole picture until some time after a keyframe, so try further back.
    for first in sorted({run.first, int(keys[max(0, group - 1)]), int(keys[0])}, reverse=True):
        for number, frame in _intact_frames(clip, replace(run, first=first)):
            if number in missing:
                yield missing.pop(number), frame
                if not missing:
                    return
    raise InputError(
        f"{clip.name} has {clip.frame_count} frames, but is truncated or damaged so that frame "
        f"{min(missing.values())} cannot be decoded. Copy or encode it again."
    )


def _intact_frames(clip: Clip, run: Run) -> Iterator[tuple[int | None, av.VideoFrame]]:
    """Frames by their key in `run.wanted`, up to the first damage."""
    counted = clip.timeline.origin == "decoder"
    packets = clip.reader.packets(run.first) if counted else clip.packets(run)
    try:
        for count, frame in enumerate(clip.reader.decode(packets)):
            if frame.is_corrupt:
                return
            yield count if counted else frame.pts, frame
    except av.InvalidDataError:
        return
