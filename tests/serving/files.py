"""Files to send, and plain tritonclient calls that send them."""

import io
import queue
import time

import numpy as np
import tifffile
import tritonclient.grpc
from PIL import Image
from tritonclient.utils import np_to_triton_dtype

from unspool.serving.handlers.request import Request
from unspool.serving.local_http import ask_server


def picture(height=70, width=100, bands=3, dtype=np.uint16, seed=0):
    """Smooth waves that differ for each seed and band, with every bit of the type in use."""
    rng = np.random.default_rng(seed)
    down, across = rng.uniform(0.02, 0.1, (2, bands)).astype(np.float32)
    rows, columns = (np.arange(size, dtype=np.float32)[:, None] for size in (height, width))
    waves = 0.5 + 0.45 * np.sin(rows * down + seed)[:, None] * np.cos(columns * across)[None]
    return (waves * np.iinfo(dtype).max).astype(dtype)


def tiff(image, **options):
    file = io.BytesIO()
    defaults = {"photometric": "rgb" if image.shape[2] == 3 else "minisblack", "planarconfig": "contig"}
    if options.get("planarconfig") == "separate":
        image = image.transpose(2, 0, 1)
    elif image.shape[2] == 1:
        image, defaults = image[..., 0], {}
    tifffile.imwrite(file, image, **defaults | options)
    return file.getvalue()


def pillow_file(image, format):
    file = io.BytesIO()
    Image.fromarray(image).save(file, format)
    return file.getvalue()


def rows(*files):
    """`encoded`, and `length` if there are several files."""
    encoded = np.zeros((len(files), max(map(len, files))), np.uint8)
    for row, file in zip(encoded, files, strict=True):
        row[: len(file)] = np.frombuffer(file, np.uint8)
    length = np.array([[len(file)] for file in files], np.int64)
    return {"encoded": encoded} | ({"length": length} if len(files) > 1 else {})


def request(files, *wanted, **options):
    """For a handler."""
    arrays = {name: np.asarray(rows) for name, rows in options.items()}
    return Request([np.frombuffer(file, np.uint8) for file in files], wanted, arrays)


def tensors(inputs):
    return [
        tritonclient.grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]


def infer(triton, model, inputs, *outputs):
    wanted = [tritonclient.grpc.InferRequestedOutput(name) for name in outputs] or None
    result = triton.infer(model, tensors(inputs), outputs=wanted, client_timeout=200)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def send_together(triton, model, requests, outputs=None):
    """Each request's result or error, by its position. `outputs` gives some positions their own."""
    answers, requests = queue.Queue(), [tensors(inputs) for inputs in requests]
    for index, inputs in enumerate(requests):
        triton.async_infer(
            model,
            inputs,
            lambda result, error, index=index: answers.put((index, error or result)),
            outputs=(outputs or {}).get(index),
        )
    return dict(answers.get(timeout=100) for _ in requests)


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


def levels_apart(first, second):
    """The largest difference in 8-bit levels, between integer images or floats in 0..1."""
    first, second = (a if a.dtype.kind == "f" else a / np.iinfo(a.dtype).max for a in (first, second))
    assert first.shape == second.shape
    return round(np.abs(first - second).max() * 255, 3)


def overflowed_gpu_pool(server):
    return "falling back to pinned system memory" in server.log.read_text()


def psnr(image, original):
    return -10 * np.log10(np.mean((image - original / np.iinfo(original.dtype).max) ** 2))
