"""A checkpoint's identity: eight bytes in each file that name everything its pixels depend on."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from unspool.common.runtimes import cpu_session


def version_two(arrays: Mapping[str, np.ndarray], synthesis: bytes, halo: int) -> str:
    digest = hashlib.sha256(f"halo {halo}\n".encode())
    for name, values in sorted(arrays.items()):
        digest.update(" ".join(map(str, (name, values.dtype.name, *values.shape))).encode() + b"\n" + values.tobytes())
    digest.update(synthesis)
    return digest.hexdigest()[:16]


def version_one(arrays: Mapping[str, np.ndarray], synthesis: onnx.ModelProto) -> str:
    """It covers only the large tensors, so `computes_alike` has to check the rest of the graph."""
    tensors = (*arrays.values(), *graph_weights(synthesis).values())
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(part.tobytes()).digest() for part in tensors))).hexdigest()[
        :16
    ]


def graph_weights(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """A graph's learned tensors, without the constants that an exporter may write in different ways."""
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {name: values for name, values in tensors.items() if values.dtype.kind == "f" and values.size > 4}


def computes_alike(graph: onnx.ModelProto, reference_path: Path, *, own_weights: bool) -> bool:
    """Whether a synthesis graph gives what the reference does. With `own_weights`, the reference takes the graph's."""
    reference = onnx.load(reference_path, load_external_data=False)
    if own_weights:
        weights, wanted = graph_weights(graph), graph_weights(reference)
        if any(name not in weights or weights[name].shape != values.shape for name, values in wanted.items()):
            return False
        for tensor in reference.graph.initializer:
            if tensor.name in wanted:
                tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    if graph.graph == reference.graph and graph.opset_import == reference.opset_import:
        return True
    # Another version of the exporter may have written the same computation differently.
    inside = np.ones((1, 9, 9, 1), np.float16)
    inside[:, 6] = 0
    channels = reference.graph.input[0].type.tensor_type.shape.dim[3].dim_value
    latents = (np.random.default_rng(0).normal(size=(1, 9, 9, channels)) * np.geomspace(0.1, 8, 9)[:, None]).astype(
        "f2"
    )
    found, expected = (
        cpu_session(model).run(None, {"latents": latents * inside, "inside": inside})[0] for model in (graph, reference)
    )
    return found.shape == expected.shape and np.allclose(found, expected, rtol=2e-3, atol=1e-3)
