"""Where GPU decoding spends its time: each stage alone, beside the least that it could take."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
import onnx

from benchmarks.measure import seconds
from unspool import Codec
from unspool.codec.batches import plan_together


def _milliseconds(work: Callable[[], object]) -> float:
    def finished() -> None:
        work()
        cupy.cuda.get_current_stream().synchronize()

    return 1000 * float(np.median(seconds(finished, runs=7)))


def _peak_rates() -> tuple[float, float]:
    """Bytes a millisecond of a device copy, and multiply-adds a millisecond of a large FP16 matrix product."""
    import torch

    data, matrix = cupy.zeros(2**29, np.uint8), torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
    copy = _milliseconds(lambda: [data.data.copy_from_device_async(data.data + 2**28, 2**28) for _ in range(8)])
    product = _milliseconds(lambda: ([matrix @ matrix for _ in range(2)], torch.cuda.synchronize()))
    return 8 * data.nbytes / copy, 2 * 8192**3 / product


def _synthesis_multiply_adds(codec: Codec) -> int:
    """For one latent. Convolutions after the upsampling run at four positions."""
    graph = onnx.load(codec.checkpoint.synthesis_path).graph
    sizes, positions, total = {tensor.name: int(np.prod(tensor.dims)) for tensor in graph.initializer}, 1, 0
    for node in graph.node:
        positions = 4 if node.op_type == "Conv" and "fine" in node.input[1] else positions
        total += positions * sizes[node.input[1]] if node.op_type == "Conv" else 0
    return total


def stage_times(codec: Codec, files: Sequence[bytes]) -> dict[str, Any]:
    backend: Any = codec._backend
    bandwidth, arithmetic = _peak_rates()
    host = _milliseconds(lambda: backend.sheets(plan_together(codec.checkpoint, files)))
    plan = plan_together(codec.checkpoint, files)
    sheets = backend.sheets(plan)

    entropy, latents = codec.checkpoint.entropy, plan.tiles.latents
    values, scale_work, positions = latents * entropy.latent_channels, 0, plan.tiles.cells
    for layer in entropy.layers:
        scale_work += positions * layer.weight.size
        positions *= layer.upsample**2
    scale_work += sum(positions // 2 * layer.weight.size for layer in entropy.context[:2])
    kept: list[Any] = []
    with backend.active():
        symbols, output = backend.decode_tiles(plan), cupy.empty(plan.output_size, np.uint8)
        hyper = cupy.ones((plan.tiles.cells, entropy.hyper_channels), np.int8)
        canvases = [backend.gather(plan, symbols, sheet) for sheet in sheets]
        blocks = [backend.synthesize(*canvas) for canvas in canvases]
        scales = _milliseconds(
            lambda: backend.predict_second_pass(plan.tiles, backend.predict(plan.tiles, hyper), symbols.values)
        )
        rans = (
            _milliseconds(lambda: (setattr(plan, "uploaded", None), kept.append(backend.decode_tiles(plan).faults)))
            - scales
        )
        gather = _milliseconds(lambda: [backend.gather(plan, symbols, sheet) for sheet in sheets])
        synthesis = _milliseconds(lambda: [backend.synthesize(*canvas) for canvas in canvases])
        scatter = _milliseconds(
            lambda: [backend.scatter(plan, *pair, output) for pair in zip(sheets, blocks, strict=True)]
        )
    stages = {
        "parse, checksums and layout (host)": (host, None),
        "upload and rANS": (rans, 4 * values / bandwidth),
        "scale and context networks": (scales, scale_work / (2 * arithmetic)),  # 8-bit tensor cores are twice as fast.
        "dequantize": (gather, 4.4 * values / bandwidth),
        "synthesis": (synthesis, latents * _synthesis_multiply_adds(codec) / arithmetic),
        "write pixels": (scatter, 3 * plan.output_size / bandwidth),
    }
    times = {name: {"ms": round(ms, 3), "floor_ms": floor and round(floor, 3)} for name, (ms, floor) in stages.items()}
    return {
        "images": len(files),
        "stages": times,
        "overlapped_ms": round(_milliseconds(lambda: codec.decode_batch(files)), 3),
    }
