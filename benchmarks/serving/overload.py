"""Requests at several times the rate that a model can answer: how soon they are refused, and what the server holds.

    python -m benchmarks.serving.overload [--factors 2 10] [--seconds 6]

It sends one 6-megapixel JPEG to `compress`, or a 0.1-megapixel one on the CPU, without waiting for the answers.
"""

import argparse
import functools
import queue
import time
from typing import Any

import tritonclient.grpc

from benchmarks.inputs import photograph, pillow_file
from benchmarks.measure import check, sampling, save, seconds, spread
from benchmarks.serving.calls import rows, send_together, tensors
from benchmarks.serving.memory import host_bytes, shared_bytes
from unspool.common.devices import resolve_device
from unspool.serving.background import RunningServer, running_server

BURST = 16  # fits in the queue


def overload(server: RunningServer, triton: Any, inputs: list[Any], rate: float, duration: float) -> dict[str, Any]:
    answers: queue.Queue[tuple[float, Any]] = queue.Queue()

    def note(sent: float, result: Any, error: Any) -> None:
        answers.put((1000 * (time.perf_counter() - sent), error))

    count, start = round(rate * duration), time.perf_counter()
    with sampling(lambda: round((host_bytes(server) + shared_bytes(server)) / 1e6), duration / 12) as held:
        for number in range(count):
            time.sleep(max(0, start + number / rate - time.perf_counter()))
            triton.async_infer("compress", inputs, functools.partial(note, time.perf_counter()))
        sending = time.perf_counter() - start
    outcomes = [answers.get(timeout=100) for _ in range(count)]
    check(all("--max-queue" in str(error) for _, error in outcomes if error), "a refusal")
    answered, refused = ([ms for ms, error in outcomes if bool(error) == failed] for failed in (False, True))
    return {
        "sent_per_second": round(count / sending),
        "answered_per_second": round(len(answered) / (time.perf_counter() - start), 1),
        "answered_ms": spread(answered),
        "refused_ms": spread(refused) | {"longest": round(max(refused))} if refused else None,
        "host_and_shared_mb": held,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", type=resolve_device)
    parser.add_argument("--factors", type=float, nargs="+", default=[2, 10])
    parser.add_argument("--seconds", type=float, default=6)
    args = parser.parse_args()
    file = pillow_file(photograph(*((2000, 3000) if args.device == "gpu" else (250, 400))), "JPEG")
    with (
        running_server(f"--device={args.device}", "--models=compress", "--drain-seconds=0") as server,
        tritonclient.grpc.InferenceServerClient(server.grpc) as triton,
    ):
        capacity = BURST / min(seconds(lambda: send_together(triton, "compress", [rows(file)] * BURST), runs=1))
        results = {"device": args.device, "file_bytes": len(file), "capacity_per_second": round(capacity, 1)}
        for factor in args.factors:
            results[f"{factor:g} times"] = overload(
                server, triton, tensors(rows(file)), factor * capacity, args.seconds
            )
    print(*(f"{name}: {value}" for name, value in results.items()), sep="\n")
    save("overload", results)


if __name__ == "__main__":
    main()
