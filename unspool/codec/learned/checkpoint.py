"""A checkpoint: a folder of ONNX graphs and integer tables."""

import functools
import hashlib
import json
import os
from pathlib import Path

import numpy as np
import onnx

from unspool.codec.format.bitstream import STEP_OCTAVE
from unspool.codec.learned.entropy.model import EntropyModel
from unspool.common.errors import InputError

SHIPPED = Path(__file__).parent / "weights"
VERSION = 1
FILES = ("codec.json", "entropy.npz", "rounding.npy", "analysis.onnx", "hyper_analysis.onnx", "synthesis.onnx")
QUALITIES = (1, 2, 3, 4, 5, 6)
MAX_HALO = 12


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.analysis_path = folder / "analysis.onnx"
        self.hyper_analysis_path = folder / "hyper_analysis.onnx"
        self.synthesis_path = folder / "synthesis.onnx"

        settings = json.loads((folder / "codec.json").read_text())
        if settings["version"] != VERSION:
            raise ValueError(f"it has version {settings['version']}, and this Unspool reads version {VERSION}")
        self.architecture = str(settings["architecture"])
        self.halo, self.analysis_halo = int(settings["halo"]), int(settings["analysis_halo"])
        self.canvas_rows = int(settings["canvas_rows"])  # the most that one TensorRT call may take
        self.quality_steps = [int(step) for step in settings["quality_steps"]]
        if not (0 < self.halo <= MAX_HALO and 0 < self.analysis_halo <= MAX_HALO):
            raise ValueError(f"a halo is outside 1 to {MAX_HALO}")
        if len(self.quality_steps) != len(QUALITIES) or max(map(abs, self.quality_steps)) > 8 * STEP_OCTAVE:
            raise ValueError("it needs a step for each of the six qualities")

        with np.load(folder / "entropy.npz", allow_pickle=False) as archive:
            arrays = dict(archive)
        self.entropy = EntropyModel(arrays)
        self.latent_channels = self.entropy.latent_channels
        # For each table, the fractions past which a magnitude of 0, 1, 2, ... rounds up. Only the encoder uses them.
        self.rounding = np.load(folder / "rounding.npy", allow_pickle=False).astype(np.float32)
        if self.rounding.ndim != 2 or len(self.rounding) != len(self.entropy.tables.shortcuts):
            raise ValueError("rounding.npy does not fit the tables")

        *_, synthesis = map(_graph, (self.analysis_path, self.hyper_analysis_path, self.synthesis_path))
        if synthesis.graph.input[0].type.tensor_type.shape.dim[3].dim_value != self.latent_channels:
            raise ValueError("synthesis.onnx does not fit the tables")
        self.identity = _identity(arrays | graph_weights(synthesis))

    def step(self, quality: float) -> int:
        if not (isinstance(quality, int | float | np.integer | np.floating) and 1 <= quality <= 6):
            raise InputError(f"quality is {quality!r}; give a number from 1 to 6.")
        return round(float(np.interp(quality, QUALITIES, self.quality_steps)))


def _graph(path: Path) -> onnx.ModelProto:
    model = onnx.load(path, load_external_data=False)
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise ValueError(f"{path.name} is incomplete")
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in model.graph.initializer):
        raise ValueError(f"{path.name} refers to an external file")
    return model


def graph_weights(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """A graph's learned tensors, without the constants that an exporter may write in different ways."""
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {name: values for name, values in tensors.items() if values.dtype.kind == "f" and values.size > 4}


def _identity(arrays: dict[str, np.ndarray]) -> str:
    digests = sorted(hashlib.sha256(values.tobytes()).digest() for values in arrays.values())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def load_checkpoint(folder: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Load a checkpoint folder, or the shipped codec for None."""
    path = SHIPPED if folder is None else Path(folder).resolve()
    missing = [name for name in FILES if not (path / name).is_file()]
    if missing:
        raise InputError(f"{path} is not a checkpoint: it has no {missing[0]}. Give a folder made by unspool-export.")
    return _load(path, tuple((path / name).stat().st_mtime_ns for name in FILES))


def shipped_checkpoint(identity: str) -> Checkpoint | None:
    """The shipped weights that have this identity, if any do."""
    shipped = load_checkpoint()
    return shipped if shipped.identity == identity else None


@functools.lru_cache(maxsize=8)
def _load(path: Path, modified: tuple[int, ...]) -> Checkpoint:
    try:
        return Checkpoint(path)
    except Exception as error:  # The JSON, ZIP, NumPy and protobuf readers each have their own errors.
        raise InputError(f"The checkpoint {path} cannot be used: {error}. Export or copy it again.") from error
