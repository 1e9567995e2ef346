"""Decoding to GPU memory: on NVDEC where it gives the right pixels, and otherwise on the CPU."""

import functools
import logging
import threading
from collections.abc import Iterator

import av
import cupy
import numpy as np

from unspool.common.devices import Array
from unspool.video import kernels, nvdec, software
from unspool.video.appearance import Orientation
from unspool.video.bitstream import is_hidden, with_start_codes
from unspool.video.clip import Clip, Run
from unspool.video.frame_array import FrameArray
from unspool.video.nvdec import CodedFrame, Format, Unsuitable
from unspool.video.picture_formats import keeps_format
from unspool.video.surfaces import LUMA_WEIGHTS, SURFACE_FORMATS, SurfaceFormat
from unspool.video.truncation import records_packet_lengths

log = logging.getLogger("unspool.video")

THREADS_AN_ENGINE = 2  # One parses and converts while the engine works for the other.
UPRIGHT = Orientation()


class GpuFrameArray(FrameArray):
    def _allocate(self, shape: tuple[int, ...]) -> Array:
        array = cupy.empty(shape, np.uint8)
        # The memory may come from an array that earlier work on this stream still uses.
        self.ready = cupy.cuda.get_current_stream().record()
        return array

    def only_slot(self, frame: int, size: tuple[int, int]) -> Array | None:
        """The frame's place, if it has just one and needs no turning or resizing."""
        slots = self.slots[frame]
        return self.array[slots[0]] if len(slots) == 1 and (size, UPRIGHT) == (self.size, self.orientation) else None

    def put(self, frame: int, pixels: Array) -> None:
        """Take a frame's H,W,3 pixels, as stored, from the host or the GPU."""
        if not isinstance(pixels, cupy.ndarray):
            pixels = cupy.asarray(np.ascontiguousarray(pixels))
        for slot in self.slots[frame]:
            kernels.resample(self.orientation.apply(pixels), self.array[slot])


class GpuDecoder:
    """Made in the calling thread, whose device and stream it then uses in the workers."""

    def __init__(self) -> None:
        self._gpu = cupy.cuda.runtime.getDevice()
        self._stream = cupy.cuda.get_current_stream()
        kernels.compile_kernels()
        engines = nvdec.capabilities(self._gpu, "h264", SURFACE_FORMATS["yuv420p"])["num_decoder_engines"]
        self.threads = max(8, THREADS_AN_ENGINE * engines)

    def allocate(self, frames: list[int], size: tuple[int, int], orientation: Orientation) -> FrameArray:
        cupy.cuda.runtime.setDevice(self._gpu)
        with self._stream:
            return GpuFrameArray(frames, size, orientation)

    def decode(self, clip: Clip, runs: list[Run], result: GpuFrameArray) -> None:
        cupy.cuda.runtime.setDevice(self._gpu)
        for run in runs:
            try:
                nvdec.POOL.with_room(functools.partial(_decode_on_nvdec, self._gpu, clip, run, result))
                log.debug("%s: decoded on NVDEC", clip.name)
            except Unsuitable as reason:
                log.info("%s: decoding on the CPU, because %s", clip.name, str(reason))
                with self._stream:
                    software.decode_run(clip, run, result.put)
                self._stream.synchronize()


class _Trial:
    """Whether NVDEC matches FFmpeg on a format. Its wrapper misplaces some, such as frames cropped at the top."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.passed: bool | None = None


@functools.lru_cache(maxsize=4096)
def _trial(form: Format) -> _Trial:
    return _Trial()


def _decode_on_nvdec(gpu: int, clip: Clip, run: Run, result: GpuFrameArray) -> None:
    form = _format(gpu, clip, run)
    nvdec.check_supported(form)
    trial = _trial(form)
    with trial.lock:
        if trial.passed is None:
            trial.passed = _matches_software(form, clip, run)
    if trial.passed is False:
        raise Unsuitable("NVDEC's pixels differ from FFmpeg's for this format")
    matrix = _rgb_matrix(gpu, form.surface_format, clip.appearance.matrix, clip.appearance.full_range)
    with nvdec.POOL.borrow(form) as session:
        session.stream.wait_event(result.ready)
        for number, surface in session.decode(_pictures(form, clip, run), run.wanted):
            slot = result.only_slot(run.wanted[number], (form.height, form.width))
            rgb = session.rgb if slot is None else slot
            kernels.yuv_to_rgb(surface, form.surface_format.sample_bytes, form.surface_format.subsampled, matrix, rgb)
            if slot is None:
                result.put(run.wanted[number], rgb)


def _format(gpu: int, clip: Clip, run: Run) -> Format:
    reader, look = clip.reader, clip.appearance
    if reader.codec not in nvdec.CODECS or look.pixel_format not in SURFACE_FORMATS or look.matrix not in LUMA_WEIGHTS:
        raise Unsuitable(f"it is {reader.codec} in {look.pixel_format} with colour matrix {look.matrix}")
    if look.height % 2 or look.width % 2:
        raise Unsuitable("its size is odd")
    if clip.timeline.origin == "decoder":
        raise Unsuitable("only decoding all of it tells which frame is which")
    if run.last == clip.timeline.packet_count - 1 and not records_packet_lengths(reader.container_name):
        raise Unsuitable("its last packet may be cut short, which NVDEC would conceal")
    headers = reader.syntax.sequence_headers(reader.syntax.parameter_sets) if reader.syntax else {reader.extradata}
    surface_format = SURFACE_FORMATS[look.pixel_format]
    return Format(
        gpu, reader.codec, look.height, look.width, surface_format, frozenset(headers), _starts_open_gop(clip, run)
    )


def _starts_open_gop(clip: Clip, run: Run) -> bool:
    """H.264 frames that lead such a keyframe lack their references. NVDEC drops some of them and shows others."""
    reader = clip.reader
    if reader.codec != "h264" or reader.syntax is None:
        return False
    key = next(reader.packets(run.first, run.first, keep=True), None)
    if key is None:
        raise reader.truncated()
    return not reader.syntax.is_idr(reader.syntax.split(bytes(key.data)))


def _matches_software(form: Format, clip: Clip, run: Run) -> bool | None:
    """Both decoders are bit-exact, so one frame is compared exactly. A match on a flat frame settles nothing."""
    packet = min(run.wanted)
    short_run = Run(run.first, packet, {packet: run.wanted[packet]})
    frames: dict[int, av.VideoFrame] = {}
    software.decode_wanted(clip, short_run, frames.__setitem__)
    [frame] = frames.values()
    found = frame.height, frame.width, SURFACE_FORMATS.get(frame.format.name)
    if found != (form.height, form.width, form.surface_format):
        raise Unsuitable("its format changes along the way")
    samples = form.surface_format.pack(frame)
    with nvdec.POOL.borrow(form) as session:
        surfaces = session.decode(_pictures(form, clip, short_run), short_run.wanted)
        matches = [session.holds(surface, samples) for _, surface in surfaces]
    if matches != [True]:
        return False
    return True if np.ptp(samples[: form.height * form.width]) else None


def _pictures(form: Format, clip: Clip, run: Run) -> Iterator[CodedFrame]:
    """The run's packets in the form that `Session.decode` takes."""
    syntax, key_time = clip.reader.syntax, 0
    for packet in clip.reader.packets(run.first, run.last):
        data, time = bytes(packet.data), packet.pts or 0
        if syntax is None:
            if not keeps_format(form.codec, data, clip.appearance.declared):
                raise Unsuitable("its format changes along the way")
            yield data, None if is_hidden(form.codec, memoryview(data)) else (packet.number, packet.number)
            continue
        units = syntax.split(data)
        if packet.number != run.first and packet.number not in run.wanted and syntax.is_disposable(units):
            continue
        if not syntax.is_well_formed(data, units):
            raise Unsuitable("a packet looks damaged, which NVDEC would conceal")
        if not syntax.sequence_headers(units) <= form.sequence_headers:
            raise Unsuitable("its format changes along the way")
        if packet.number == run.first:
            if not syntax.is_whole_picture(units):
                raise Unsuitable("its keyframes refresh only part of the picture")
            units, key_time = syntax.parameter_sets + units, time
        elif time < key_time and syntax.is_skipped_after_seek(units):
            continue
        # H.264 frames that lead the keyframe are still fed, to keep the reference lists whole.
        leading = form.one_by_one and time < key_time
        if leading and packet.number in run.wanted:
            raise Unsuitable("a frame may depend on others from before the clip's start")
        yield with_start_codes(units), None if leading else (time, packet.number)


@functools.cache
def _rgb_matrix(gpu: int, surface_format: SurfaceFormat, matrix: int, full_range: bool) -> Array:
    weights = cupy.asarray(surface_format.rgb_matrix(matrix, full_range))
    cupy.cuda.get_current_stream().synchronize()  # Other streams will read it.
    return weights
