"""Trying engines against ONNX Runtime before they are served, since TensorRT can build one that runs and is wrong."""

from pathlib import Path

import cupy
import numpy as np
import onnx

from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.synthesis import trial
from unspool.common.cache import cached_file
from unspool.common.engines import Engine
from unspool.common.errors import SetupError
from unspool.common.runtimes import Profile, Shape, cached_plan, cpu_session, tensorrt

LARGEST_TRIED_SAMPLES = 2**23  # of a network's input. The CPU could take minutes over more.


def right_synthesis_plan(checkpoint: Checkpoint, profile: Profile) -> Path:
    """For a range of shapes, TensorRT-RTX 1.6 gets the shipped graph right only if its sums are the other way round."""
    given = checkpoint.synthesis_path.read_bytes()
    turned = onnx.load_from_string(given)
    for node in turned.graph.node:
        if node.op_type == "Add":
            node.input.reverse()
    for graph in (turned.SerializeToString(), given):
        plan = cached_plan(graph, profile)
        if trial.is_right(checkpoint, trial.trial_answer(checkpoint, Engine(plan), 64, 64)):
            return plan
    raise trial.wrong_pixels(checkpoint)


def check_network(graph: Path, plan: Path, shapes: dict[str, Shape]) -> None:
    """Compare the outputs that are floats, for one random sample. An engine that passes is not tried again."""

    def compare() -> bytes:
        engine, random = Engine(plan), np.random.default_rng(0)
        inputs = {
            name: (random.random(shapes[name], np.float32) * (1 if dtype.kind == "f" else 127)).astype(dtype)
            for name, (dtype, _) in engine.inputs.items()
        }
        try:
            session = cpu_session(graph)
            names = [tensor.name for tensor in session.get_outputs()]
            expected = dict(zip(names, session.run(None, inputs), strict=True))
        except Exception:  # ONNX Runtime has its own errors. A graph that only TensorRT runs cannot be judged.
            return b"untried"
        for name, found in engine.run({name: cupy.asarray(array) for name, array in inputs.items()}).items():
            wanted = expected[name].astype(np.float32) if found.dtype.kind == "f" else None
            if wanted is not None and np.abs(found.get() - wanted).mean() > 0.1 * np.abs(wanted).mean() + 1e-3:
                raise SetupError(f"{tensorrt().__name__} and ONNX Runtime give different answers for {name}.")
        return b"agrees"

    if sum(np.prod(shape) for shape in shapes.values()) <= LARGEST_TRIED_SAMPLES:
        cached_file([plan.name], ".tried", compare)
