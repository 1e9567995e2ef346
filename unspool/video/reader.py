"""One open clip: its packets by number, and FFmpeg's decoder for them."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, cast

import av
import numpy as np

from unspool.common.errors import InputError
from unspool.common.limits import check_limit, limit
from unspool.common.memory_file import MemoryFile
from unspool.common.sources import Source, open_source, source_bytes
from unspool.video.bitstream import NAL_CODECS, NalSyntax
from unspool.video.open_lock import OpenLock

# Playlists are left out: they would make FFmpeg open whatever files and URLs they name.
CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,yuv4mpegpipe,gif,dv,obu,h264,hevc,m4v,mpegvideo,mjpeg,mpjpeg"
)
KEPT_BYTES = 8 << 20  # of packets that were read for their timestamps and will be decoded next
READ_BYTES = 256 << 10
SMALL_FILE_BYTES = 2 << 20


class Packet(NamedTuple):
    number: int  # in decoding order
    pts: int | None
    data: av.Packet


class SeekTable(NamedTuple):
    keys: np.ndarray  # the number of each keyframe's packet
    offsets: np.ndarray  # its place in the file; empty where places do not identify packets
    targets: np.ndarray  # a timestamp that seeks to it or to an earlier packet


class ClipReader:
    def __init__(self, source: Source, name: str, stream: int | None, open_lock: OpenLock) -> None:
        self.name, self.chosen_stream, self._open_lock = name, stream, open_lock
        self.path = Path(source) if isinstance(source, str | os.PathLike) and Path(source).is_file() else None
        self.source: Source = _small_file(self.path) if self.path else source
        if not self.path and not isinstance(source, bytes):  # BytesIO reads those without running any Python.
            self.source = source_bytes(source, name)
        self.in_memory = not isinstance(self.source, Path)
        self.seek_table: SeekTable | None = None
        self._kept: dict[int, Packet] = {}
        self._kept_bytes = 0
        self._may_be_spoiled = False
        self._demuxing = contextlib.ExitStack()
        contents = source_bytes(self.source, name).data if self.in_memory else b""
        self._is_mp4_in_memory = contents[4:8] == b"ftyp"
        self._is_bare_jpeg = (contents if self.in_memory else open_source(self.source, name))[:3] == b"\xff\xd8\xff"
        if self._is_mp4_in_memory and len(contents) <= SMALL_FILE_BYTES:
            open_lock.acquire()
        self._open()
        self.container_name = self._container.format.name.partition(",")[0]
        self.codec = self.decoder.codec.canonical_name
        self.seconds_a_tick = float(self.stream.time_base or 1)
        self.extradata = self.decoder.extradata or b""
        self.syntax = NalSyntax(self.codec, self.extradata) if self.codec in NAL_CODECS else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def open_file(self) -> BinaryIO:
        if isinstance(self.source, Path):
            return self.source.open("rb")
        if isinstance(self.source, bytes):
            return io.BytesIO(self.source)
        return cast(BinaryIO, MemoryFile(source_bytes(self.source, self.name)))

    def truncated(self) -> InputError:
        count = f" of the {self.stream.frames} frames that its header lists" if self.stream.frames else ""
        return InputError(f"{self.name} is truncated: it ends before the last{count or ' frame'}. Copy the file again.")

    def packets(self, first: int = 0, last: int | None = None, *, keep: bool = False) -> Iterator[Packet]:
        """Packets `first` to `last` inclusive. With `keep`, asking for them again needs no second read."""
        unread = first
        while unread in self._kept and (last is None or unread <= last):
            unread += 1
        # Seeking resets the decoder, so it is done before the first packet is handed out.
        packet = self._read(unread) if last is None or unread <= last else None
        yield from [self._kept[number] for number in range(first, unread)]
        while packet:
            if keep and self._kept_bytes < KEPT_BYTES:
                self._kept[packet.number] = packet
                self._kept_bytes += packet.data.size
            yield packet
            packet = None if packet.number == last else self._read(packet.number + 1)

    def decode(self, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
        """Decode from a clean state. Each frame's `pts` is the number of the packet it came from."""
        self._open_lock.release()
        # A flush does not undo damage: H.264 keeps a broken block's coefficients and adds them to the next picture.
        if self._may_be_spoiled:
            self._reopen()
        self._may_be_spoiled, damaged = True, False
        for frame in self._frames(packets):
            damaged |= frame.is_corrupt
            yield frame
        self._may_be_spoiled = damaged

    def _frames(self, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
        decoder, offset = self.decoder, -1
        if decoder.is_open:
            decoder.flush_buffers()
        for number, _, data in packets:
            # At a splice in an edit list a keyframe can come twice in a row, which HEVC takes for damage.
            if self.container_name == "mov" and data.pos == offset:
                yield from decoder.decode(None)
                decoder.flush_buffers()
            data.pts, offset = number, data.pos or -1
            yield from decoder.decode(data)
        yield from decoder.decode(None)

    def _demux(self) -> Iterator[av.Packet]:
        """PyAV leaks a packet for each of these generators that is dropped unfinished, unless it is closed."""
        self._demuxing.close()
        packets: Any = self._container.demux(self.stream)
        return self._demuxing.enter_context(contextlib.closing(packets))

    def _close(self) -> None:
        self._demuxing.close()
        self._container.close()

    def _reopen(self) -> None:
        self._close()
        self._open()

    def _open(self) -> None:
        # Without skip_frame, opening a file decodes some of it.
        options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "file", "skip_frame": "all"}
        # PyAV 19 stopped refusing tags that are not UTF-8, and dropped the option.
        tags: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
        file = self.open_file() if self.in_memory else f"file:{self.path}"
        known_format = "mjpeg" if self._is_bare_jpeg else None  # FFmpeg would take it for a still image.
        if self._is_mp4_in_memory:
            # An MP4's header says all that is needed. Guessing the format and trying decoders takes twice as long.
            known_format, options["codec_whitelist"] = "mov", "none"
        try:
            self._container = av.open(file, "r", known_format, options=options, buffer_size=READ_BYTES, **tags)
        except PermissionError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}. Check the path.") from error
        except av.FFmpegError as error:
            raise InputError(
                f"{self.name} is truncated or is not a video ({error.strerror}). "
                "Pass a whole MP4, MOV, Matroska, WebM, AVI or MPEG-TS file."
            ) from error
        cover_art = av.stream.Disposition.attached_pic
        streams = [stream for stream in self._container.streams.video if not stream.disposition & cover_art]
        if not streams:
            raise InputError(f"{self.name} has no video stream. Pass a file that holds video.")
        self.stream_count, number = len(streams), self.chosen_stream
        if number is None:
            self.stream = max(streams, key=lambda stream: bool(stream.disposition & av.stream.Disposition.default))
        elif number < len(streams):
            self.stream = streams[number]
        else:
            known = f"Its video streams are numbered 0 to {len(streams) - 1}" if streams[1:] else "It has only stream 0"
            raise InputError(f"{self.name} has no video stream {number}. {known}.")
        self.decoder = self.stream.codec_context
        if self.decoder is None:
            raise InputError(f"{self.name} uses a video codec that FFmpeg cannot decode. Convert it to H.264.")
        check_limit("pixels", self.decoder.width * self.decoder.height, f"A frame of {self.name}")
        self.decoder.thread_count = 1  # Clips run in parallel instead, and frame threads lose errors.
        # H.264 flags its damaged frames, and only a strict decoder holds back enough frames to reorder every stream.
        checks = {"strict": "strict"} if self.decoder.name == "h264" else {"err_detect": "explode"}
        self.decoder.options = {"max_pixels": str(min(limit("pixels"), 2**31 - 1)), **checks}
        self._demuxed = self._demux()
        self._next = 0

    def _read(self, number: int) -> Packet | None:
        if number != self._next:
            self._move_towards(number)
        for data in self._demuxed:
            if data.size:
                self._next += 1
                if self._next > number:
                    return Packet(number, data.pts, data)
        return None

    def _move_towards(self, number: int) -> None:
        table = self.seek_table
        if table is not None and table.offsets.size:
            group = max(0, int(np.searchsorted(table.keys, number, "right")) - 1)
            key = int(table.keys[group])
            if key <= self._next < number or (key <= number and self._seek(key, table, group)):
                return
        elif self._next < number:
            return
        self._reopen()

    def _seek(self, key: int, table: SeekTable, group: int) -> bool:
        """Containers seek by different clocks and some overshoot, so only the byte offset confirms the place."""
        try:
            self._container.seek(int(table.targets[group]), stream=self.stream)
        except av.FFmpegError:
            return False
        demuxed = self._demux()
        found = next((data for data in demuxed if (data.pos or 0) >= table.offsets[group]), None)
        if found is None or found.pos != table.offsets[group]:
            return False
        self._demuxed, self._next = itertools.chain([found], demuxed), key
        return True


def _small_file(path: Path) -> Source:
    """The contents of a small file, for one read in place of many. Any other stays a path."""
    with contextlib.suppress(OSError):  # Opening it again reports the error.
        if path.stat().st_size <= SMALL_FILE_BYTES:
            return path.read_bytes()
    return path
