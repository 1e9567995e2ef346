import numpy as np
import onnx
import pytest

from unspool import SetupError
from unspool.codec import load_checkpoint
from unspool.codec.learned.checkpoint import shipped_checkpoint
from unspool.codec.learned.synthesis.stages import stages_of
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


def test_the_stages_compute_the_whole(checkpoint, sheet):
    (inputs, expected), stages = sheet, stages_of(onnx.load(checkpoint.synthesis_path))
    coarse, fine, head = (cpu_session(onnx.load_from_string(graph)) for graph in stages[:3])
    mask, [folded] = inputs["inside"].repeat(2, 1).repeat(2, 2), coarse.run(None, {"given": inputs["latents"]})
    features = folded.reshape(7, 9, 2, -1).swapaxes(1, 2).reshape(1, 14, 18, stages.channels)
    [refined] = fine.run(None, {"given": features * mask})
    np.testing.assert_allclose(head.run(None, {"given": refined * mask})[0], expected, atol=0.004)


@pytest.mark.gpu
def test_the_staged_engine_computes_the_whole(checkpoint, sheet):
    import cupy

    from unspool.codec.learned.synthesis.staged_engine import StagedEngine

    (inputs, expected), stages = sheet, stages_of(onnx.load(checkpoint.synthesis_path))
    engine = StagedEngine(stages, {name: array.shape for name, array in inputs.items()})
    blocks = engine.run({name: cupy.asarray(array) for name, array in inputs.items()})["blocks"]
    np.testing.assert_allclose(blocks.get(), expected, atol=0.02)


@pytest.mark.gpu
def test_an_engine_with_wrong_pixels_is_refused(monkeypatch):
    from unspool.codec.learned.synthesis import sheet_engines

    def shifted(checkpoint, shapes, build=sheet_engines.sheet_engine):
        engine = build(checkpoint, shapes)
        engine.run = lambda inputs, run=engine.run: {"blocks": run(inputs)["blocks"][:, :, 1:]}
        return engine

    monkeypatch.setattr(sheet_engines, "sheet_engine", shifted)
    with pytest.raises(SetupError, match="wrong pixels"):
        sheet_engines.SheetEngines(load_checkpoint())


def unfolds_in_another_order(nodes):
    step = next(node for node in nodes if node.op_type == "DepthToSpace" and "cat" not in node.input[0])
    step.CopyFrom(onnx.helper.make_node(step.op_type, step.input, step.output, blocksize=2, mode="CRD"))


def skips_a_stage(nodes):
    first_mask = next(node for node in nodes if node.op_type == "Mul" and "clamp" in node.input[0])
    [node for node in nodes if node.op_type == "Conv"][-1].input[0] = first_mask.output[0]


def masks_with_something_else(nodes):
    next(node for node in nodes if node.op_type == "Concat").input[0] = "latents"


@pytest.mark.parametrize("edit", [unfolds_in_another_order, skips_a_stage, masks_with_something_else])
def test_a_graph_of_another_shape_is_left_whole(checkpoint, edit):
    model = onnx.load(checkpoint.synthesis_path)
    edit(model.graph.node)
    assert stages_of(model) is None


def test_version_one_is_left_whole_so_that_its_files_keep_their_pixels():
    assert stages_of(onnx.load(shipped_checkpoint("350edae94c12981f").synthesis_path)) is None
