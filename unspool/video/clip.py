"""From frame numbers and times to the runs of packets that must be decoded.

A frame depends on those before it, back to a keyframe. So the wanted frames are grouped into runs, each of which starts
at a keyframe and ends at the last wanted packet after it. Packets are stored in decoding order and frames are numbered
in display order; the clip's timeline joins the two.
"""

import bisect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import av
import numpy as np

from unspool.common.errors import InputError
from unspool.common.shared_cache import SharedCache
from unspool.common.sources import Source, file_version
from unspool.video.appearance import Appearance, read_appearance
from unspool.video.open_lock import OpenLock
from unspool.video.reader import ClipReader, Packet
from unspool.video.timeline import REORDER_LIMIT, Timeline, read_timeline
from unspool.video.truncation import is_truncated

# Surveying a long file costs more than decoding a few of its frames, so the last few surveys are remembered.
LONG_CLIP_PACKETS = 1000
REMEMBERED_CLIPS = 64
_surveys: SharedCache[tuple[Appearance, Timeline]] = SharedCache(REMEMBERED_CLIPS)


@dataclass
class Run:
    """Packets to decode in one go, starting at a keyframe."""

    first: int
    last: int
    wanted: dict[int, int]  # frame index by packet number


class Clip:
    def __init__(self, reader: ClipReader, survey: tuple[Appearance, Timeline] | None = None) -> None:
        self.reader, self.name = reader, reader.name
        self.appearance, self.timeline = survey or _survey(reader)
        self.frame_count = len(self.timeline.shown)
        reader.seek_table = self.timeline.seek_table
        self._keys = self.timeline.seek_table.keys
        self._display_times: dict[int, int] = {}
        self._display_orders: dict[int, list[tuple[int, int]]] = {}  # each group's (time, packet), as far as read

    def runs_for(self, frames: list[int]) -> list[Run]:
        """`frames` are distinct and ascending."""
        if frames and self.timeline.origin == "decoder":
            return [Run(int(self._keys[0]), self.timeline.packet_count - 1, {frame: frame for frame in frames})]
        runs: list[Run] = []
        for first, packet, frame in sorted((*self._span(frame), frame) for frame in frames):
            if not runs or first > runs[-1].last + 1:
                runs.append(Run(first, packet, {}))
            runs[-1].last = max(runs[-1].last, packet)
            runs[-1].wanted[packet] = frame
        return runs

    def packets(self, run: Run) -> Iterator[Packet]:
        """The run's packets, without those that are neither wanted nor referred to."""
        syntax = self.reader.syntax if self.reader.codec == "h264" else None
        for packet in self.reader.packets(run.first, run.last):
            if packet.number in run.wanted or not (syntax and syntax.is_disposable(syntax.split(bytes(packet.data)))):
                yield packet

    def frame_at(self, seconds: float) -> int:
        """The frame on screen at a time, counted from the first frame."""
        tick = self.reader.seconds_a_tick
        # Matroska rounds to milliseconds, which must not make 2/30 s miss the third frame of a 30 fps clip.
        target = (seconds + min(tick / 2, 5e-4) + 1e-6) / tick
        ticks, start = self.timeline.ticks, self._locate(0)[1]
        frame = max(0, int(np.searchsorted(ticks - ticks[0], target, "right")) - 1)
        while frame > 0 and self._locate(frame)[1] - start > target:
            frame -= 1
        while frame + 1 < self.frame_count and self._locate(frame + 1)[1] - start <= target:
            frame += 1
        if seconds < 0 or frame == self.frame_count - 1:
            duration = self.duration()
            if not 0 <= seconds <= duration + 1e-3:
                raise InputError(
                    f"{self.name} has {self.frame_count} frames and lasts {duration:.3f} s, so it shows nothing at "
                    f"{seconds:g} s. Give times from 0 to its duration."
                )
        return frame

    def duration(self) -> float:
        """Seconds from the first frame's appearing until the last one's going."""
        ticks = self._locate(self.frame_count - 1)[1] - self._locate(0)[1] + self.timeline.last_duration
        return ticks * self.reader.seconds_a_tick

    def frame_rate(self) -> float:
        """The stated rate if the clip keeps to it within its clock's rounding, and otherwise the mean."""
        stated, duration = float(self.reader.stream.guessed_rate or 0), self.duration()
        rounding = min(2 * self.reader.seconds_a_tick, 0.002)
        is_steady = stated and abs(self.frame_count / stated - duration) <= rounding
        return stated if is_steady or duration <= 0 else self.frame_count / duration

    def _span(self, frame: int) -> tuple[int, int]:
        """The keyframe's packet to start from, and the frame's own."""
        packet, time = self._locate(frame)
        group = self._group(packet)
        # In an open GOP, frames shown before their keyframe depend on the previous group too.
        if group and self.reader.syntax and time < self._display_time(int(self._keys[group])):
            group -= 1
        return int(self._keys[group]), packet

    def _locate(self, frame: int) -> tuple[int, float]:
        """A frame's packet and its display time in ticks."""
        shown = self.timeline.shown
        if self.timeline.origin != "table" or not self.reader.syntax:
            return int(shown[frame]), float(self.timeline.ticks[frame])
        # Reordering stays within a keyframe's group, so only that group's display times need reading.
        group = self._group(int(shown[frame]))
        end = self._keys[group + 1] if group + 1 < len(self._keys) else self.timeline.packet_count
        start, stop = np.searchsorted(shown, [self._keys[group], end]).tolist()
        known = self._display_orders.setdefault(group, [])
        for number in shown[start + len(known) : min(stop, frame + REORDER_LIMIT + 1)].tolist():
            bisect.insort(known, (self._display_time(number), number))
        time, packet = known[frame - start]
        return packet, time

    def _group(self, packet: int) -> int:
        return bisect.bisect_right(self._keys, packet) - 1  # Unlike searchsorted, it keeps the GIL.

    def _display_time(self, number: int) -> int:
        if number not in self._display_times:
            packet = next(self.reader.packets(number, number, keep=True), None)
            if packet is None or packet.pts is None:
                raise self.reader.truncated()
            self._display_times[number] = packet.pts
        return self._display_times[number]


@contextmanager
def open_clip(source: Source, name: str, stream: int | None, like: Clip | None = None) -> Iterator[Clip]:
    """Open a clip, or a second view of `like` for another thread. FFmpeg's errors inside the block name the clip."""
    open_lock = OpenLock()
    try:
        with ClipReader(source, name, stream, open_lock) as reader:
            clip = Clip(reader, (like.appearance, like.timeline) if like else None)
            open_lock.release()
            yield clip
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise InputError(f"{name} is truncated or damaged ({error.strerror}). Copy or encode it again.") from error
    finally:
        open_lock.release()


def _survey(reader: ClipReader) -> tuple[Appearance, Timeline]:
    identity = (*_file_identity(reader.path.stat()), reader.stream.index) if reader.path else ()
    if known := _surveys.get(identity):
        return known
    with reader.open_file() as file:
        if is_truncated(file, reader.container_name):
            raise reader.truncated()
    appearance = read_appearance(reader)
    timeline = read_timeline(reader, appearance)
    if identity and timeline.packet_count >= LONG_CLIP_PACKETS:
        _surveys.put(identity, (appearance, timeline))
    return appearance, timeline


def _file_identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, *file_version(status), status.st_ctime_ns
