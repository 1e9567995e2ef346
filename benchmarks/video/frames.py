"""Random frames from batches of H.264 clips: speed beside the peers, long clips, and memory over many batches.

python -m benchmarks.video.frames [inputs] [speed] [long] [soak] [no-b-frames]

Clips are made once and kept in the temporary folder. `inputs` only makes them.

torchcodec is not a dependency, and its rows hold an error where it is missing. It needs FFmpeg's libraries under their
plain names, such as libavcodec.so.62, on LD_LIBRARY_PATH. Links to those in PyAV 18's wheel will do.
"""

import argparse
import functools
import io
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import skimage.data

from benchmarks.measure import megabytes, sampling, save, seconds, spread
from unspool import read_frames
from unspool.common.cores import core_count
from unspool.common.devices import array_module, resolve_device, to_host
from unspool.common.heap import trim_heap
from unspool.common.outputs import atomic_output

FPS = 30
WANTED = 4
PEER_THREADS = 16
INPUTS = Path(tempfile.gettempdir(), "unspool-video-benchmark")
RANDOM = np.random.default_rng(0)
Results = dict[str, dict[str, Any]]


def make_clip(seed: int, height: int, b_frames: int) -> bytes:
    """One second of a pan across photographs, with one keyframe."""
    width = height * 16 // 9
    photo = (skimage.data.astronaut, skimage.data.coffee, skimage.data.chelsea)[seed % 3]()
    scene = np.pad(np.roll(photo, 37 * seed, 1), ((0, height), (0, width), (0, 0)), "symmetric")
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", FPS, options={"preset": "veryfast", "bf": str(b_frames)})
        context = stream.codec_context
        context.height, context.width, context.thread_count = height, width, 1
        for step in range(FPS):
            left = step * (2 + seed % 5)
            view = np.ascontiguousarray(scene[step : step + height, left : left + width])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(view).reformat(format="yuv420p", threads=1)))
        output.mux(stream.encode())
    return file.getvalue()


def kept(name: str, write: Callable[[Path], object]) -> Path:
    path = INPUTS / name
    if not path.exists():
        INPUTS.mkdir(exist_ok=True)
        with atomic_output(path) as temporary:
            write(temporary)
    return path


def make_clips(count: int, height: int, b_frames: int) -> list[bytes]:
    def clip(seed: int) -> bytes:
        name = f"{height}p-{b_frames}b-{seed}.mp4"
        return kept(name, lambda path: path.write_bytes(make_clip(seed, height, b_frames))).read_bytes()

    with ThreadPoolExecutor(core_count()) as pool:
        return list(pool.map(clip, range(count)))


def join_clips(clips: list[bytes], length: int, container: str, path: Path) -> None:
    """Repeat the clips for `length` seconds, without encoding again."""
    with av.open(str(path), "w", container) as output, av.open(io.BytesIO(clips[0])) as first:
        stream = output.add_stream_from_template(first.streams.video[0])
        for second in range(length):
            with av.open(io.BytesIO(clips[second % len(clips)]), options={"skip_frame": "all"}) as source:
                for packet in source.demux(video=0):
                    if packet.size:
                        shift = second * packet.time_base.denominator // packet.time_base.numerator
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)


def small_clips() -> list[bytes]:
    return make_clips(4, 144, 3) + make_clips(4, 180, 0)


def long_clip(args: argparse.Namespace, container: str) -> Path:
    join = functools.partial(join_clips, make_clips(args.clips, args.height, 3), args.long_seconds, container)
    return kept(f"{args.height}p-{args.clips}-{args.long_seconds}s.{container}", join)


def choose(clips: int, frames: int = FPS, wanted: int = WANTED) -> list[list[int]]:
    return [sorted(RANDOM.choice(frames, wanted, replace=False).tolist()) for _ in range(clips)]


def pyav_reader() -> Callable[..., Any]:
    pool = ThreadPoolExecutor(PEER_THREADS)

    def read(clip: bytes, indices: list[int]) -> np.ndarray:
        frames = []
        with av.open(io.BytesIO(clip)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for index, frame in zip(range(indices[-1] + 1), container.decode(video=0), strict=False):
                if index in indices:
                    frames.append(frame.to_ndarray(format="rgb24", threads=1))
        return np.stack(frames)

    return lambda clips, indices: list(pool.map(read, clips, indices))


@functools.cache
def dali_reader(batch: int) -> Callable[..., Any]:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=batch, num_threads=PEER_THREADS, device_id=0, prefetch_queue_depth=1)
    def stock() -> Any:
        encoded, indices = fn.external_source(name="encoded"), fn.external_source(name="indices")
        return fn.decoders.video(encoded, frames=indices, device="mixed")

    pipeline = stock()

    def read(clips: list[bytes], indices: list[list[int]]) -> Any:
        [frames] = pipeline.run(
            encoded=[np.frombuffer(clip, np.uint8) for clip in clips], indices=list(np.array(indices, np.int32))
        )
        array_module("gpu").cuda.runtime.deviceSynchronize()
        return frames

    return read


def torchcodec_reader(device: str, threads: int) -> Callable[..., Any]:
    """Its approximate seeking skips a scan of each file, and is exact for these clips."""
    import torch
    from torchcodec.decoders import VideoDecoder

    pool = ThreadPoolExecutor(threads)

    def read_one(clip: bytes, indices: list[int]) -> Any:
        place = "cuda" if device == "gpu" else "cpu"
        return VideoDecoder(clip, device=place, seek_mode="approximate").get_frames_at(indices).data

    def read(clips: list[bytes], indices: list[list[int]]) -> Any:
        frames = list(pool.map(read_one, clips, indices))
        if device == "gpu":
            torch.cuda.synchronize()
        return frames

    return read


@functools.cache
def _nvml() -> tuple[Any, Any]:
    import pynvml

    pynvml.nvmlInit()
    return pynvml, pynvml.nvmlDeviceGetHandleByIndex(0)


def nvdec_percent(device: str) -> float:
    return _nvml()[0].nvmlDeviceGetDecoderUtilization(_nvml()[1])[0] if device == "gpu" else 0


def record(results: Results, name: str, case: Callable[..., dict[str, Any]], *arguments: Any) -> None:
    """Run one case and print it. One that fails does not stop the others."""
    try:
        results[name] = case(*arguments)
    except Exception as error:
        results[name] = {"error": " ".join(repr(error).split())[:300]}
    figures = (
        f"{key} {value.get('median', value) if isinstance(value, dict) else value}"
        for key, value in results[name].items()
    )
    print(f"  {name:42}", *figures, sep="  ", flush=True)


def throughput(make: Callable[[], Any], clips: list[bytes], device: str, duration: float) -> dict[str, Any]:
    read = make()
    [first] = seconds(lambda: read(clips, choose(len(clips))), runs=1, warmup=0)
    times: list[float] = []
    cpu = time.process_time()
    with sampling(lambda: nvdec_percent(device), 0.1) as busy:
        while sum(times) < duration or len(times) < 3:
            times += seconds(lambda: read(clips, choose(len(clips))), runs=1, warmup=0)
    return {
        "clips_per_s": spread([len(clips) / each for each in times]),
        "nvdec_percent": float(np.median(busy[len(busy) // 2 :])),  # NVML's reading lags.
        "cpu_cores": round((time.process_time() - cpu) / sum(times), 1),
        "first_batch_s": round(first, 2),
    }


def agreement(clips: list[bytes], device: str) -> dict[str, Any]:
    """The timed path gives PyAV's pixels, and the log says which decoder made them."""
    indices, decoders = choose(len(clips)), Counter[str]()
    log = logging.getLogger("unspool.video")
    log.setLevel(logging.DEBUG)
    log.addFilter(count := lambda record: decoders.update([record.getMessage().partition(": ")[2]]))
    try:
        pairs = zip(read_frames(clips, indices, device=device), pyav_reader()(clips, indices), strict=True)
    finally:
        log.removeFilter(count)
        log.setLevel(logging.NOTSET)
    worst = max(int(np.abs(to_host(ours).astype(np.int16) - theirs).max()) for ours, theirs in pairs)
    size = sum(map(len, clips)) // len(clips) // 1000
    return {"worst_difference_from_pyav": worst, "decoders": dict(decoders), "clip_kb": size}


def speed(results: Results, args: argparse.Namespace, b_frames: int = 3) -> None:
    readers = {
        f"unspool, {args.device}": lambda: functools.partial(read_frames, device=args.device),
        f"PyAV, {PEER_THREADS} threads": pyav_reader,
    }
    if args.device == "gpu":  # DALI has no H.264 decoder for the CPU.
        readers[f"stock DALI, {PEER_THREADS} threads"] = functools.partial(dali_reader, args.clips)
    for threads in (8, 14, 24) if args.device == "gpu" else (core_count(),):  # Quote the best of them.
        readers[f"torchcodec, {threads} threads"] = functools.partial(torchcodec_reader, args.device, threads)
    if b_frames:
        readers["unspool, cpu"] = lambda: functools.partial(read_frames, device="cpu")
    clips = make_clips(args.clips, args.height, b_frames)
    for name, make in readers.items():
        record(results, name, throughput, make, clips, args.device, args.seconds)
    record(results, "check", agreement, clips, args.device)


def no_b_frames(results: Results, args: argparse.Namespace) -> None:
    """Every frame is a reference frame, so none can be skipped."""
    speed(results, args, b_frames=0)


def cost(read: Callable[[], Any], device: str, runs: int) -> dict[str, Any]:
    times = seconds(read, runs=runs)
    trim_heap()
    with sampling(lambda: megabytes(device), 0.002) as used:
        read()
    host, gpu = (np.max(used, axis=0) - used[0]).round(1).tolist()
    return {"ms": spread([1000 * each for each in times]), "added_host_mb": host, "added_gpu_mb": gpu}


def long(results: Results, args: argparse.Namespace) -> None:
    clips = make_clips(args.clips, args.height, 3)

    def read(source: Any, *, unseen: bool = False) -> None:
        if unseen:
            source.touch()  # A file that has changed is surveyed again.
        read_frames([source], choose(1, args.long_seconds * FPS), device=args.device)

    mp4, mkv = long_clip(args, "mp4"), long_clip(args, "matroska")
    data = mp4.read_bytes()
    record(results, "long clip", lambda: {"seconds": args.long_seconds, "mb": round(len(data) / 1e6)})
    cases = {
        "4 short clips, 4 frames each": lambda: read_frames(clips[:4], choose(4), device=args.device),
        "4 short clips, 1 frame each": lambda: read_frames(clips[:4], choose(4, wanted=1), device=args.device),
        "long MP4, bytes": lambda: read(data),
        "long MP4, new path": lambda: read(mp4, unseen=True),
        "long MP4, known path": lambda: read(mp4),
        "long Matroska, new path": lambda: read(mkv, unseen=True),
        "long Matroska, known path": lambda: read(mkv),
    }
    for name, case in cases.items():
        record(results, name, cost, case, args.device, 5)


def soak(results: Results, args: argparse.Namespace) -> None:
    """Small clips of two sizes: a leak shows by the clip or the decoder, and more of those fit in the time."""
    clips = small_clips()

    def read(batches: int) -> dict[str, Any]:
        for _ in range(batches):
            chosen = RANDOM.integers(len(clips), size=RANDOM.integers(1, args.soak_clips + 1))
            read_frames([clips[index] for index in chosen], choose(len(chosen)), device=args.device)
        return dict(zip(("host_mb", "gpu_mb"), megabytes(args.device), strict=True))

    step = max(1, args.batches // 5)
    for done in range(step, args.batches + 1, step):
        record(results, f"after {done} batches", read, step)


def main() -> None:
    parts: dict[str, Callable[..., None]] = {"speed": speed, "long": long, "soak": soak, "no-b-frames": no_b_frames}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of inputs, {', '.join(parts)}; all by default")
    parser.add_argument("--device", default="auto", type=resolve_device)
    parser.add_argument("--clips", type=int, default=24)
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each reader")
    parser.add_argument("--long-seconds", type=int, default=600)
    parser.add_argument("--batches", type=int, default=1000)
    parser.add_argument("--soak-clips", type=int, default=2, help="the most clips in one of the soak's batches")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"inputs", *parts}:
        parser.error(f"there is no part called {unknown.pop()}")

    if "inputs" in args.parts:
        args.parts.remove("inputs")
        make_clips(args.clips, args.height, 0)
        small_clips()
        print(*(long_clip(args, container) for container in ("mp4", "matroska")))
        if not args.parts:
            return
    for name in args.parts or parts:
        print(name)
        start = time.perf_counter()
        results: Results = {}
        parts[name](results, args)
        save(f"video-{name}", {"settings": vars(args), **results})
        print(f"  saved after {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
