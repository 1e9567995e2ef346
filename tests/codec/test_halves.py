import numpy as np
import onnx
import pytest

from unspool.codec import load_checkpoint
from unspool.codec.learned.synthesis.halves import halves_of
from unspool.common.runtimes import cpu_session


@pytest.fixture(scope="module")
def checkpoint():
    return load_checkpoint()


@pytest.fixture(scope="module")
def sheet(checkpoint):
    """Its inputs, with a gutter, and the whole graph's answer."""
    inside = np.ones((1, 7, 9, 1), np.float16)
    inside[:, 4] = 0
    latents = np.random.default_rng(0).normal(0, 0.3, (1, 7, 9, checkpoint.latent_channels)).astype(np.float16)
    inputs = {"latents": latents * inside, "inside": inside}
    return inputs, cpu_session(checkpoint.synthesis_path).run(None, inputs)[0]


def test_the_halves_compute_the_whole(checkpoint, sheet):
    (inputs, expected), halves = sheet, halves_of(onnx.load(checkpoint.synthesis_path))
    coarse, fine = (cpu_session(onnx.load_from_string(graph)) for graph in (halves.coarse, halves.fine))
    features = coarse.run(None, inputs)[0].reshape(7, 9, 2, -1).swapaxes(1, 2).reshape(1, 14, 18, halves.channels)
    blocks = fine.run(None, {"features": features, "inside": inputs["inside"]})[0]
    np.testing.assert_allclose(blocks, expected, atol=0.004)


@pytest.mark.gpu
def test_the_split_engine_computes_the_whole(checkpoint, sheet):
    import cupy

    from unspool.codec.learned.synthesis.split_engine import SplitEngine

    (inputs, expected), halves = sheet, halves_of(onnx.load(checkpoint.synthesis_path))
    engine = SplitEngine(halves, {name: array.shape for name, array in inputs.items()})
    blocks = engine.run({name: cupy.asarray(array) for name, array in inputs.items()})["blocks"]
    np.testing.assert_allclose(blocks.get(), expected, atol=0.02)


def test_a_graph_that_unfolds_in_another_order_is_left_whole(checkpoint):
    model = onnx.load(checkpoint.synthesis_path)
    step = next(node for node in model.graph.node if node.op_type == "DepthToSpace" and "conv" in node.input[0])
    step.CopyFrom(onnx.helper.make_node(step.op_type, step.input, step.output, blocksize=2, mode="CRD"))
    assert halves_of(model) is None
