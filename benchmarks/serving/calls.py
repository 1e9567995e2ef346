"""Plain tritonclient calls, for measuring the server without `Client`."""

import queue
from collections.abc import Iterable
from typing import Any

import numpy as np
import tritonclient.grpc
from tritonclient.utils import np_to_triton_dtype

Arrays = dict[str, np.ndarray]


def rows(*files: bytes) -> Arrays:
    """`encoded`, and `length` if there are several files."""
    encoded = np.zeros((len(files), max(map(len, files))), np.uint8)
    for row, file in zip(encoded, files, strict=True):
        row[: len(file)] = np.frombuffer(file, np.uint8)
    length = np.array([[len(file)] for file in files], np.int64)
    return {"encoded": encoded} | ({"length": length} if len(files) > 1 else {})


def tensors(inputs: Arrays) -> list[Any]:
    return [
        tritonclient.grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]


def infer(triton: Any, model: str, inputs: Arrays, *outputs: str) -> Arrays:
    wanted = [tritonclient.grpc.InferRequestedOutput(name) for name in outputs] or None
    result = triton.infer(model, tensors(inputs), outputs=wanted, client_timeout=200)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def send_together(
    triton: Any, model: str, requests: Iterable[Arrays], outputs: dict[int, Any] | None = None
) -> dict[int, Any]:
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
