"""Which packets hold the frames that a player shows, found in the cheapest way that is exact for the clip.

A packet is not always a frame: edit lists hide some, some hold only a reference picture, and an interlaced frame may
take two. An MP4's sample table settles the matter without reading a packet. Failing that the packets' timestamps do,
and failing those every frame is decoded and counted.
"""

import io
import itertools
import operator
import threading
from dataclasses import dataclass
from typing import Literal

import numpy as np

from unspool.common.errors import InputError
from unspool.common.forks import ProcessLocal
from unspool.common.sources import source_bytes
from unspool.video.appearance import Appearance
from unspool.video.bitstream import is_hidden
from unspool.video.reader import KEPT_BYTES, ClipReader, SeekTable
from unspool.video.truncation import is_fragmented_mp4

REORDER_LIMIT = 16  # H.264 and HEVC decode at most this many frames before one that is shown ahead of them
CONTAINERS_WITH_DISPLAY_TIMES = ("mov", "matroska", "mpegts", "flv", "nut")
MPEG4_PLACEHOLDER_BYTES = 19  # A packet this small may stand for no frame.
SHORT_CLIP_PACKETS = 100
# PyAV lets go of the GIL for each table entry and packet, so threads that read them at once only slow each other.
_TABLE_LOCK = ProcessLocal(threading.Lock)


@dataclass(frozen=True)
class Timeline:
    """`shown` holds a packet number and `ticks` a timestamp for each frame. What they mean depends on `origin`.

    table:   from an MP4's sample table, with no packet read. Frames are still in decoding order, with decoding times.
    packets: from reading every packet. Frames are in display order.
    decoder: from decoding every frame, where packets and frames do not pair up. `shown` is only approximate.
    """

    origin: Literal["table", "packets", "decoder"]
    shown: np.ndarray
    ticks: np.ndarray
    last_duration: float  # in ticks
    packet_count: int
    seek_table: SeekTable


def read_timeline(reader: ClipReader, appearance: Appearance) -> Timeline:
    timeline = None
    if not appearance.interlaced:  # Each field may have a packet of its own.
        timeline = _from_table(reader, appearance) or _from_packets(reader, appearance)
    timeline = timeline or _from_decoder(reader)
    if not timeline.shown.size:
        raise InputError(f"{reader.name} has 0 frames to show. Pass a whole, playable clip.")
    if reader.container_name == "mjpeg" and timeline.packet_count == 1:
        raise InputError(f"{reader.name} is a still JPEG image, not a video. Read it with unspool.read_images.")
    return timeline


def _from_table(reader: ClipReader, appearance: Appearance) -> Timeline | None:
    if reader.container_name != "mov":
        return None
    with _TABLE_LOCK.get():
        if _is_short_and_whole(reader):
            return None
        fields = map(operator.attrgetter("pos", "size", "timestamp", "flags"), reader.stream.index_entries)
        offsets, sizes, dts, flags = np.fromiter(itertools.chain.from_iterable(fields), np.int64).reshape(-1, 4).T
    with reader.open_file() as file:
        fragmented = is_fragmented_mp4(file)  # Its table may list only the fragments read so far.
        if (offsets + sizes > file.seek(0, io.SEEK_END)).any():
            raise reader.truncated()
    if not _one_frame_a_packet(reader, appearance, sizes) or reader.codec == "vp8" or fragmented:
        return None
    keys, shown = np.flatnonzero(flags & 1), np.flatnonzero(~flags & 2)  # AVINDEX_KEYFRAME, AVINDEX_DISCARD_FRAME
    one_piece = shown.size and sizes.all() and _rises(offsets) and _rises(dts)
    if not one_piece or not keys.size or keys[0] != 0:
        return None
    head = list(reader.packets(0, 1, keep=True))
    if any(packet.pts is None or packet.pts < (head[0].pts or 0) for packet in head):
        return None  # It was cut at an open GOP, whose leading frames may be lost.
    if (keys.size == dts.size or head[0].pts == head[0].data.dts) and _may_reorder(reader, appearance):
        return None  # The table lacks keyframes or display times.
    group_ends = np.append(keys[1:], dts.size) - 1
    table = SeekTable(keys, offsets[keys], dts[group_ends])
    end = (reader.stream.duration or 0) - (dts[shown[-1]] - dts[shown[0]])
    return Timeline("table", shown, dts[shown], _last_duration(dts[shown], end), dts.size, table)


def _is_short_and_whole(reader: ClipReader) -> bool:
    """Most of a short clip's packets are needed anyway, and they make its table redundant."""
    count = len(reader.stream.index_entries)
    if not reader.in_memory or count > SHORT_CLIP_PACKETS or source_bytes(reader.source, reader.name).size > KEPT_BYTES:
        return False
    return 0 < sum(not packet.data.is_corrupt for packet in reader.packets(0, count, keep=True)) == count


def _from_packets(reader: ClipReader, appearance: Appearance) -> Timeline | None:
    if reader.syntax and reader.container_name not in CONTAINERS_WITH_DISPLAY_TIMES:
        return None
    rows = []
    for number, time, data in reader.packets(keep=True):
        if data.is_corrupt and reader.container_name != "mpegts":  # There it also marks where recordings were joined.
            raise InputError(f"{reader.name} is truncated or damaged at packet {number}. Copy the file again.")
        if time is None or data.is_corrupt:
            return None
        visible = not data.is_discard and not is_hidden(reader.codec, memoryview(data))
        earliest = time if data.dts is None else min(time, data.dts)
        rows.append((time, earliest, data.pos or 0, data.size, data.duration or 0, data.is_keyframe, visible))
    pts, targets, offsets, sizes, durations, is_key, is_shown = np.array(rows, np.int64).T
    if not _one_frame_a_packet(reader, appearance, sizes):
        return None
    keys = np.flatnonzero(is_key)
    is_shown[: keys[0]] = 0
    if reader.syntax and not _settle_head(reader, appearance, pts, is_shown, int(keys[0])):
        return None
    shown = np.flatnonzero(is_shown)
    if reader.syntax:
        shown = shown[np.argsort(pts[shown], kind="stable")]
        # Joined recordings repeat or restart their timestamps.
        if not (_rises(pts[shown]) and _rises(pts[keys[is_shown[keys] > 0]])):
            return None
    table = SeekTable(keys, offsets[keys] if _rises(offsets) else offsets[:0], targets[keys])
    recorded = durations[shown[-1]] if shown.size else 0
    if reader.container_name == "mov" and shown.size and reader.stream.frames == pts.size:
        # An MP4's durations are in decoding order, so the last frame's is what remains of the clip's.
        recorded = (reader.stream.duration or 0) - (pts[shown[-1]] - pts[shown[0]])
    return Timeline("packets", shown, pts[shown], _last_duration(pts[shown], recorded), pts.size, table)


def _settle_head(reader: ClipReader, appearance: Appearance, pts: np.ndarray, is_shown: np.ndarray, key: int) -> bool:
    """Decode the first frames if they are in doubt. Hide those that a cut lost; say whether `pts` is their order."""
    last = min(key + 2 * REORDER_LIMIT, pts.size - 1)
    leading = [number for number in range(key, last + 1) if pts[number] < pts[key]]
    if not leading and not (_rises(pts) and _may_reorder(reader, appearance)):
        return True
    decoded = [frame.pts for frame in reader.decode(reader.packets(key, last))]
    is_shown[[number for number in leading if number not in decoded]] = 0
    return _rises(pts[decoded])


def _from_decoder(reader: ClipReader) -> Timeline:
    key = next(packet.number for packet in reader.packets() if packet.data.is_keyframe)
    stamps = [packet.data.dts if packet.pts is None else packet.pts for packet in reader.packets()]
    shown = np.array([frame.pts or 0 for frame in reader.decode(reader.packets(key))], np.int64)
    ticks = np.sort(np.array([stamps[number] or 0 for number in shown], np.float64))
    if not _rises(ticks):
        rate = reader.stream.guessed_rate or reader.stream.average_rate or 25
        ticks = np.arange(shown.size) / (float(rate) * reader.seconds_a_tick)
    none = np.empty(0, np.int64)
    table = SeekTable(np.array([key]), none, none)
    return Timeline("decoder", shown, ticks, _last_duration(ticks, 0), len(stamps), table)


def _one_frame_a_packet(reader: ClipReader, appearance: Appearance, sizes: np.ndarray) -> bool:
    if reader.codec == "mpeg4":
        return not appearance.reordered and bool((sizes > MPEG4_PLACEHOLDER_BYTES).all())
    return reader.codec in ("h264", "hevc", "vp8", "vp9", "av1") or reader.decoder.codec.intra_only


def _may_reorder(reader: ClipReader, appearance: Appearance) -> bool:
    """Many H.264 encoders leave reordering open and never use it, so look for B-frames too."""
    if not appearance.reordered or reader.codec != "h264" or (syntax := reader.syntax) is None:
        return appearance.reordered
    head = reader.packets(0, 2 * REORDER_LIMIT, keep=True)
    return any(syntax.is_b_frame(syntax.split(bytes(packet.data))) for packet in head)


def _rises(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _last_duration(ticks: np.ndarray, recorded: float) -> float:
    if recorded > 0:
        return float(recorded)
    return float(ticks[-1] - ticks[-2]) if ticks.size > 1 else 1.0
