"""A checkpoint: a folder of ONNX graphs and integer tables."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import onnx

from unspool.codec.format.bitstream import STEP_OCTAVE
from unspool.codec.format.header import TUNES
from unspool.codec.learned import identity
from unspool.codec.learned.entropy.model import EntropyModel
from unspool.common.errors import InputError

WEIGHTS = Path(__file__).parent / "weights"
SHIPPED = WEIGHTS / "current"
FIRST_RELEASE = "350edae94c12981f"
RETIRED = (FIRST_RELEASE,)  # Weights that were once shipped. Their decoders stay, each in a folder of that name.
VERSION = 2
DECODER_FILES = ("codec.json", "entropy.npz", "synthesis.onnx")
FILES = (*DECODER_FILES, "rounding.npy", "analysis.onnx", "hyper_analysis.onnx")
QUALITIES = (1, 2, 3, 4, 5, 6)
MAX_HALO = 12


class Checkpoint:
    def __init__(self, folder: Path, *, decoder_only: bool = False) -> None:
        self.folder, self.files = folder, DECODER_FILES if decoder_only else FILES
        self.analysis_path = folder / "analysis.onnx"
        self.hyper_analysis_path = folder / "hyper_analysis.onnx"
        self.synthesis_path = folder / "synthesis.onnx"

        settings = json.loads((folder / "codec.json").read_bytes())
        version = settings["version"]
        if version not in (1, VERSION):
            raise ValueError(f"it has version {version}, and this Unspool reads versions up to {VERSION}")
        self.architecture = str(settings["architecture"])
        self.halo, self.analysis_halo = int(settings["halo"]), int(settings["analysis_halo"])
        self.canvas_rows = int(settings["canvas_rows"])  # the most that one TensorRT call may take
        if not (0 < self.halo <= MAX_HALO and 0 < self.analysis_halo <= MAX_HALO):
            raise ValueError(f"a halo is outside 1 to {MAX_HALO}")
        by_tune = {"psnr": settings["quality_steps"]} if version == 1 else settings["quality_steps"]
        self.quality_steps = {tune: [int(step) for step in by_tune[tune]] for tune in TUNES[: max(1, len(by_tune))]}
        self.tunes = tuple(self.quality_steps)
        for steps in self.quality_steps.values():
            if len(steps) != len(QUALITIES) or max(map(abs, steps)) > 8 * STEP_OCTAVE:
                raise ValueError("it needs a step for each of the six qualities")

        with np.load(folder / "entropy.npz", allow_pickle=False) as archive:
            arrays = dict(archive)
        self.entropy = EntropyModel(arrays)
        self.latent_channels = self.entropy.latent_channels
        synthesis = _graph(self.synthesis_path)
        if synthesis.graph.input[0].type.tensor_type.shape.dim[3].dim_value != self.latent_channels:
            raise ValueError("synthesis.onnx does not fit the tables")
        if version == 1:
            self.identity = identity.version_one(arrays, synthesis)
            if not decoder_only:
                self._check_version_one(synthesis)
        else:
            self.identity = identity.version_two(arrays, self.synthesis_path.read_bytes(), self.halo)

        # The rest is the encoder's. For each table, the fractions past which a magnitude of 0, 1, 2, ... rounds up:
        self.rounding = np.full((len(self.entropy.tables.shortcuts), 1), 0.5, np.float32)
        self.skipped_tables = int(settings["skipped_tables"]) if self.entropy.context else 0
        if not 0 <= self.skipped_tables < 256:
            raise ValueError("skipped_tables is outside 0 to 255")
        # For each tuning, how much finer than the file's is the step that the analysis network is told:
        self.analysis_leads = [int(settings.get("analysis_leads", {}).get(tune, 0)) for tune in TUNES]
        if max(map(abs, self.analysis_leads)) > STEP_OCTAVE:
            raise ValueError("an analysis lead is over an octave")
        if not decoder_only:
            _graph(self.analysis_path), _graph(self.hyper_analysis_path)
            self.rounding = np.load(folder / "rounding.npy", allow_pickle=False).astype(np.float32)
        if self.rounding.ndim != 2 or len(self.rounding) != len(self.entropy.tables.shortcuts):
            raise ValueError("rounding.npy does not fit the tables")

    def _check_version_one(self, synthesis: onnx.ModelProto) -> None:
        """Its identity misses an edited graph, but all that version 1 trained have the first release's."""
        if self.entropy.context:
            raise ValueError("it has the tables of a later version")
        is_released = self.identity == FIRST_RELEASE
        if is_released or self.architecture == "unspool-1":
            released = _retired(FIRST_RELEASE)
            if not identity.computes_alike(synthesis, released.synthesis_path, own_weights=not is_released):
                raise ValueError("synthesis.onnx was edited, so it would decode its files wrongly")
            if self.halo < released.halo:
                raise ValueError(f"its halo is under {released.halo}, so it would decode regions wrongly")

    def step(self, quality: float, tune: str = TUNES[0]) -> int:
        if not (isinstance(quality, int | float | np.integer | np.floating) and 1 <= quality <= 6):
            raise InputError(f"quality is {quality!r}; give a number from 1 to 6.")
        if tune not in self.tunes:
            raise InputError(
                f'The checkpoint {self.folder} was not trained for tune="{tune}". Use "{self.tunes[0]}" or the shipped '
                "weights, or train it on with `unspool-export train --feature-loss`."
            )
        return round(float(np.interp(quality, QUALITIES, self.quality_steps[tune])))


def _graph(path: Path) -> onnx.ModelProto:
    model = onnx.load(path, load_external_data=False)
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise ValueError(f"{path.name} is incomplete")
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in model.graph.initializer):
        raise ValueError(f"{path.name} refers to an external file")
    return model


def load_checkpoint(folder: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Load a checkpoint folder, or the shipped codec for None."""
    path = SHIPPED if folder is None else Path(folder).resolve()
    missing = [name for name in FILES if not (path / name).is_file()]
    if missing:
        raise InputError(f"{path} is not a checkpoint: it has no {missing[0]}. Give a folder made by unspool-export.")
    return _load(path, tuple((path / name).stat().st_mtime_ns for name in FILES))


def shipped_checkpoint(wanted: str) -> Checkpoint | None:
    """The shipped weights that have this identity, if any do."""
    if wanted in RETIRED:
        return _retired(wanted)
    shipped = load_checkpoint()
    return shipped if shipped.identity == wanted else None


@functools.cache
def _retired(name: str) -> Checkpoint:
    return Checkpoint(WEIGHTS / name, decoder_only=True)


@functools.lru_cache(maxsize=8)
def _load(path: Path, modified: tuple[int, ...]) -> Checkpoint:
    try:
        return Checkpoint(path)
    except Exception as error:  # The JSON, ZIP, NumPy and protobuf readers each have their own errors.
        raise InputError(f"The checkpoint {path} cannot be used: {error}. Export or copy it again.") from error
