"""NVDEC sessions, and the pool that reuses them.

A session is a hardware decoder that is set up for one format. Creating one takes longer than decoding a short clip, so
idle ones wait in a pool for the next clip of their format. FFmpeg reads the container, and a session gets its packets.
Whenever NVDEC's frames cannot be trusted to be FFmpeg's, `Unsuitable` sends the clip to the CPU.
"""

import atexit
import functools
import heapq
import itertools
import re
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from unspool.common.devices import Array
from unspool.common.errors import SetupError
from unspool.common.forks import HomeProcess
from unspool.video.bitstream import NAL_CODECS
from unspool.video.surfaces import SurfaceFormat

CODECS = {"h264": "H264", "hevc": "HEVC", "vp8": "VP8", "vp9": "VP9", "av1": "AV1"}
IDLE_SESSIONS = 48
IDLE_PIXELS = 32 * 1920 * 1080  # A session holds about twenty frames, and those of one call.
# Each call to the decoder ends in a wait for the GIL, so one call takes several pictures where start codes part them.
PICTURES_A_CALL = 32
PIXELS_A_CALL = 32 * 1280 * 720
END_OF_STREAM = 1  # CUVID_PKT_ENDOFSTREAM, which flushes and resets
END_OF_PICTURE = 8  # CUVID_PKT_ENDOFPICTURE

CodedFrame = tuple[bytes, tuple[int, int] | None]  # data, and (display time, label) if it is sure to give a frame


class Unsuitable(Exception):
    """NVDEC cannot be relied on for this clip. The message says why."""


@dataclass(frozen=True)
class Format:
    """Clips share a session only if all of this is equal: a session keeps the surfaces that its first clip needed."""

    gpu: int
    codec: str
    height: int
    width: int
    surface_format: SurfaceFormat
    sequence_headers: frozenset[bytes]
    one_by_one: bool  # Each picture is decoded and returned by its own call: slower, but it shows which are dropped.


@functools.cache
def _library() -> Any:
    try:
        import PyNvVideoCodec
    except (ImportError, RuntimeError) as error:
        raise _setup_error(error) from error
    return PyNvVideoCodec


def _setup_error(error: Exception) -> SetupError:
    return SetupError(
        f'NVDEC cannot be used: {str(error).partition(chr(10))[0]}. Install the "gpu" or "gpu-cuda13" extra, give a '
        'container the "video" driver capability, or choose device "cpu".'
    )


@functools.cache
def capabilities(gpu: int, codec: str, surface_format: SurfaceFormat) -> dict[str, int]:
    nvc = _library()
    chroma = getattr(nvc.cudaVideoChromaFormat, "420" if surface_format.subsampled else "444")
    try:
        return nvc.GetDecoderCaps(gpu, getattr(nvc.cudaVideoCodec, CODECS[codec]), chroma, surface_format.bits)
    except (RuntimeError, nvc.PyNvVCException) as error:
        raise _setup_error(error) from error


def check_supported(form: Format) -> None:
    caps = capabilities(form.gpu, form.codec, form.surface_format)
    if not caps["supported"]:
        chroma = "4:2:0" if form.surface_format.subsampled else "4:4:4"
        raise Unsuitable(f"this GPU does not decode {form.surface_format.bits}-bit {chroma} {form.codec}")
    fits = (
        caps["width_min"] <= form.width <= caps["width_max"] and caps["height_min"] <= form.height <= caps["height_max"]
    )
    if not fits or (form.width // 16) * (form.height // 16) > caps["mb_num_max"]:
        raise Unsuitable(f"this GPU does not decode {form.codec} at {form.width}x{form.height}")


class Session:
    """A decoder with a stream of its own. Work queued there is done before the decoder overwrites a surface."""

    def __init__(self, form: Format) -> None:
        nvc = _library()
        self.format = form
        self.stream = cupy.cuda.Stream(non_blocking=True)
        # Outside CuPy's pool, which would keep the memory for this stream after the stream is gone.
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(form.height * form.width * 3), 0)
        self.rgb: Array = cupy.ndarray((form.height, form.width, 3), np.uint8, memory)
        self._packet = nvc.PacketData()
        latency = {"latency": nvc.DisplayDecodeLatencyType.ZERO} if form.one_by_one else {}
        with _library_errors():
            self._decoder = nvc.CreateDecoder(
                gpuid=form.gpu,
                codec=getattr(nvc.cudaVideoCodec, CODECS[form.codec]),
                cudacontext=cupy.cuda.driver.ctxGetCurrent(),
                cudastream=self.stream.ptr,
                usedevicememory=True,
                **latency,
            )

    def decode(self, pictures: Iterable[CodedFrame], wanted: Container[int]) -> Iterator[tuple[int, int]]:
        """Give the label and the surface's address of each wanted picture.

        A surface is valid until the next one is asked for. NVDEC moves timestamps between frames, so frames are told
        apart by their order instead. That holds only if each picture gave one frame, which the end of the run checks.
        """
        waiting: list[tuple[int, int]] = []
        form, pictures = self.format, iter(pictures)
        fitting = min(PICTURES_A_CALL, PIXELS_A_CALL // (form.height * form.width))
        count = max(1, fitting) if form.codec in NAL_CODECS and not form.one_by_one else 1
        is_last = False
        while not is_last:
            group = list(itertools.islice(pictures, count))
            is_last = len(group) < count
            for _, identity in group:
                if identity is not None:
                    heapq.heappush(waiting, identity)
            frames = self._feed(b"".join([data for data, _ in group]), is_last)
            if form.one_by_one and group and not waiting:
                continue
            if len(frames) > len(waiting):
                raise Unsuitable("NVDEC gave more frames than the clip has")
            if frames and (self._decoder.GetHeight(), self._decoder.GetWidth()) != (form.height, form.width):
                raise Unsuitable("NVDEC gave frames of another size than the clip's")
            for frame in frames:
                if (label := heapq.heappop(waiting)[1]) in wanted:
                    yield label, frame.GetPtrToPlane(0)
            if waiting and (form.one_by_one or is_last):
                raise Unsuitable("NVDEC left out frames")

    def holds(self, surface: int, samples: np.ndarray) -> bool:
        if self._decoder.GetFrameSize() != samples.nbytes:
            return False
        found = np.empty_like(samples)
        self.stream.synchronize()
        cupy.cuda.runtime.memcpy(found.ctypes.data, surface, found.nbytes, cupy.cuda.runtime.memcpyDeviceToHost)
        return np.array_equal(found, samples)

    def close(self) -> None:
        self.stream.synchronize()
        del self._decoder  # before its stream

    def _feed(self, data: bytes, is_last: bool) -> list[Any]:
        # The packet only borrows the address. The parser has copied the bytes by the time Decode returns.
        self._packet.bsl_data = np.frombuffer(data, np.uint8).ctypes.data if data else 0
        self._packet.bsl = len(data)
        self._packet.decode_flag = END_OF_STREAM if is_last else END_OF_PICTURE if self.format.one_by_one else 0
        self._packet.pts = self._packet.pts % 2**30 + 1
        with _library_errors():
            return self._decoder.Decode(self._packet)


@contextmanager
def _library_errors() -> Iterator[None]:
    nvc = _library()
    try:
        yield
    except (RuntimeError, nvc.PyNvVCException, nvc.PyNvVCExceptionUnsupported) as error:
        message = " ".join(str(error).split())
        if re.search(r"Error code : 2\b|OUT_OF_MEMORY", message):
            raise MemoryError("The GPU has no memory left for a video decoder. Free some, or ask for less.") from error
        raise Unsuitable(f"NVDEC failed ({message})") from error


class SessionPool:
    def __init__(self) -> None:
        self._idle: list[Session] = []  # least recently used first
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, form: Format) -> Iterator[Session]:
        """The session's stream is current in the block and idle after it. After an error the session is not reused."""
        with self._lock:
            session = next((idle for idle in reversed(self._idle) if idle.format == form), None)
            if session:
                self._idle.remove(session)
        session = session or Session(form)
        try:
            with session.stream:
                yield session
            session.stream.synchronize()
        except BaseException:
            session.close()
            raise
        with self._lock:
            self._idle.append(session)
        self.trim(IDLE_SESSIONS)

    def with_room(self, work: Callable[[], None]) -> None:
        """Run `work`, and again without the idle sessions if it runs out of room. Other processes share that room."""
        try:
            work()
        except MemoryError:
            self.trim(0)
            work()

    def trim(self, sessions: int) -> None:
        with self._lock:
            surplus = []
            while len(self._idle) > sessions or sum(idle.rgb.size // 3 for idle in self._idle) > IDLE_PIXELS:
                surplus.append(self._idle.pop(0))
        for session in surplus:
            session.close()


POOL = SessionPool()
_HOME = HomeProcess()


@atexit.register
def _close_sessions() -> None:
    """While the CUDA context still exists. A forked child cannot use it at all."""
    if _HOME.is_current:
        POOL.trim(0)
