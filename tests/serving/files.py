"""Requests for handlers, and what a running server reports."""

import time

import numpy as np

from unspool.serving.handlers.request import Request
from unspool.serving.local_http import ask_server


def request(files, *wanted, **options):
    """For a handler."""
    arrays = {name: np.asarray(rows) for name, rows in options.items()}
    return Request([np.frombuffer(file, np.uint8) for file in files], wanted, arrays)


def statistics(triton, model):
    """Triton counts a request just after answering it, so this waits for the figures to settle."""
    earlier = None
    while (found := triton.get_inference_statistics(model).model_stats[0]) != earlier:
        earlier = found
        time.sleep(0.2)
    return found


def counter(server, name, **labels):
    lines = ask_server(f"127.0.0.1:{server.ports[2]}", "/metrics").splitlines()
    pieces = [name + "{", *(f'{label}="{value}"' for label, value in labels.items())]
    (line,) = [line for line in lines if all(piece in line for piece in pieces)]
    return float(line.split()[-1])


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def overflowed_gpu_pool(server):
    return "falling back to pinned system memory" in server.log.read_text()


def psnr(image, original):
    return -10 * np.log10(np.mean((image - original / np.iinfo(original.dtype).max) ** 2))
