"""Mixed requests from many clients, one in ten bad, to a server that this starts on loopback.

    python -m benchmarks.serving.soak [--requests 10000 --clients 16]

Every answer is checked against the in-process result for that request's own file. It fails on a wrong answer, or if
the server's memory at the end is above what it was half-way by more than a margin.
"""

import argparse
import contextlib
import functools
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from benchmarks.inputs import picture, tiff
from benchmarks.measure import levels_apart, save
from benchmarks.serving.memory import gpu_gauge, heaps, host_bytes, shared_bytes
from benchmarks.video.frames import FPS, make_clip
from unspool import Codec, read_frames
from unspool.common.devices import resolve_device, to_host
from unspool.serving.background import RunningServer, running_server
from unspool_client import Client, InputError

ROUNDS = 10
MARGIN_MB = 64
VIDEO_LEVELS = 8  # The devices round colours differently. Neighbouring frames are much further apart.


class Job(NamedTuple):
    model: str
    file: bytes
    send: Callable[[Client, bytes], Any]
    is_right: Callable[[Any], bool]


def jobs_for(seed: int, codec: Codec, clip: bytes) -> list[Job]:
    """Sizes repeat between seeds, so that only the pixels tell one request's answer from another's."""
    image = picture(48 + 16 * (seed % 3), 80, dtype=(np.uint8, np.uint16)[seed % 2], seed=seed)
    wide = picture(400, 500, seed=seed) if seed % 4 == 0 else image  # large enough for shared memory
    bitstream = codec.encode(image)
    decoded, indices = to_host(codec.decode(bitstream)), [seed % FPS, 7 * seed % FPS, -1]
    [frames] = read_frames([clip], [indices], device="cpu")

    def close(answer: np.ndarray, levels: float = 2) -> bool:
        return levels_apart(answer, decoded) <= levels

    return [
        Job("reconstruct", tiff(image), Client.reconstruct, lambda answer: close(answer.image)),
        Job(
            "compress",
            tiff(image),
            Client.compress,
            lambda answer: answer == bitstream or close(to_host(codec.decode(answer)), 16),
        ),
        Job("decompress", bitstream, lambda client, file: client.decompress([file])[0], close),
        Job(
            "tiff_to_tensor",
            tiff(wide),
            lambda client, file: client.read_tiffs([file])[0],
            lambda answer: levels_apart(answer.transpose(1, 2, 0), wide) == 0,
        ),
        Job(
            "image_to_tensor",
            bitstream,
            lambda client, file: client.read_images([file], crop=(32, 80))[0],
            lambda answer: levels_apart(answer.transpose(1, 2, 0), decoded[len(image) // 2 - 16 :][:32]) <= 2,
        ),
        Job(
            "video_frames",
            clip,
            lambda client, file: client.read_frames([file], [indices])[0],
            lambda answer: levels_apart(answer, frames) <= VIDEO_LEVELS,
        ),
        Job(
            "inspect",
            tiff(wide),
            lambda client, file: client.inspect([file])[0],
            lambda answer: answer.shape == wide.shape,
        ),
    ]


def spoiled(job: Job, chance: random.Random) -> bytes:
    choices = [b"no file of any kind %d" % chance.getrandbits(64)]
    if job.model != "inspect":  # It reads only headers.
        choices.append(job.file[: chance.randrange(1, len(job.file) // 2)])
    if job.model in ("decompress", "image_to_tensor"):
        choices.append(job.file[:-9] + bytes([job.file[-9] ^ 1]) + job.file[-8:])
    return chance.choice(choices)


def run_one(client: Client, jobs: list[Job], number: int) -> str:
    chance = random.Random(number)
    job, bad = chance.choice(jobs), number % 10 == 9
    try:
        answer = job.send(client, spoiled(job, chance) if bad else job.file)
        if bad:
            return f"wrong: {job.model} accepted a bad file"
        return "right" if job.is_right(answer) else f"wrong: {job.model} gave another answer"
    except Exception as error:
        return "refused" if bad and isinstance(error, InputError) else f"wrong: {job.model} raised {error!r:.200}"


def soak(
    server: RunningServer, device: str, requests: int, clients: int, report: Callable[[Any], None]
) -> Counter[str]:
    """Count the outcomes, and report the server's memory after each tenth of the requests."""
    codec, clip = Codec(device=device), make_clip(0, 144, 3)
    jobs = [job for seed in range(24) for job in jobs_for(seed, codec, clip)]
    outcomes: Counter[str] = Counter()
    gpu_bytes = gpu_gauge(server) if device == "gpu" else int

    def run_share(numbers: np.ndarray, client: Client, share: int) -> list[str]:
        return [run_one(client, jobs, number) for number in numbers[share::clients].tolist()]

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(clients) as threads:
        urls = [(server.grpc, server.http)[index % 2] for index in range(clients)]
        connected = [stack.enter_context(Client(url, retries=0, timeout=120)) for url in urls]
        for part in np.array_split(np.arange(requests), ROUNDS):
            for share in threads.map(functools.partial(run_share, part), connected, range(clients)):
                outcomes.update(share)
            held = {
                "host": host_bytes(server),
                "shared": shared_bytes(server),
                "gpu": gpu_bytes(),
            }
            report({"requests": outcomes.total()} | {f"{kind}_mb": round(size / 1e6) for kind, size in held.items()})
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    device, memory, by_process = resolve_device(args.device), [], []

    def report(reading: dict[str, int]) -> None:
        memory.append(reading)
        by_process.append(heaps(server))
        print(reading, flush=True)

    with running_server(f"--device={device}") as server:
        start = time.perf_counter()
        outcomes = soak(server, device, args.requests, args.clients, report)
        took = round(time.perf_counter() - start, 1)
    growth = {key: memory[-1][key] - memory[ROUNDS // 2 - 1][key] for key in ("host_mb", "shared_mb", "gpu_mb")}
    growers = {
        name: round((size - by_process[ROUNDS // 2 - 1][name]) / 1e6, 1) for name, size in by_process[-1].items()
    }
    results = {"device": device, "clients": args.clients, "seconds": took, "outcomes": outcomes, "growth": growth}
    results["host_growth_mb"] = growers
    save("soak", results | {"memory": memory})
    print(results)
    if outcomes.keys() - {"right", "refused"} or max(growth.values()) > MARGIN_MB:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
