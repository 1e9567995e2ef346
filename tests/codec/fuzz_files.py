"""Fuzz the .nic and checkpoint parsers. Any input must be read, or refused with InputError.

python -m tests.codec.fuzz_files CORPUS_FOLDER -max_total_time=600
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": tempfile.mkdtemp(), "UNSPOOL_MAX_PIXELS": "100000"}

import atheris
import numpy as np
import onnx

ROOT = Path(__file__).parents[2]
# Numba cannot compile instrumented code.
COMPILED = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in (ROOT / "unspool" / "codec").rglob("*.py")
    if "@jit" in path.read_text()
]
with atheris.instrument_imports(include=["unspool"], exclude=COMPILED):
    from tests.codec.files import resealed, rewritten
    from unspool import Codec, InputError
    from unspool.codec.learned import checkpoint
    from unspool_export.tables import frequencies

FOLDER = Path(os.environ["NUMBA_CACHE_DIR"])
RANDOM = np.random.default_rng(0)
ARRAYS = {
    "frequencies": np.concatenate([frequencies([9, 3, 3, 1]), frequencies([99, 1])]),
    "table_sizes": np.int32([4, 2]),
    "latent_tables": np.int16([0, 1]),
    "hyper_tables": np.int16([1, 0]),
    "hyper_affine": np.zeros((3, 64), np.int64),
    "channel_steps": np.zeros((3, 64), np.float32),
    "vision_marks": np.zeros(64, np.float32),
    "activity": np.arange(256, dtype=np.uint8),
}
for name, shapes in (("", [(256, 64), (256, 64), (192, 64)]), ("context_", [(64, 384), (128, 448)])):
    for number, (outputs, inputs) in enumerate(shapes):
        ARRAYS[f"{name}weight{number}"] = RANDOM.integers(-9, 9, (outputs, 1, 1, inputs), np.int8)
        ARRAYS[f"{name}affine{number}"] = RANDOM.integers(0, 2**24, (4, outputs))
SETTINGS = {"version": 2, "architecture": "small", "halo": 2, "analysis_halo": 2, "canvas_rows": 64}


def write_small_checkpoint():
    """Small enough to load hundreds of times a second. Its graphs are never run."""
    ends = [onnx.helper.make_tensor_value_info(name, 10, [1, 1, 1, 64]) for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "", ends[:1], ends[1:])
    for name in ("analysis", "hyper_analysis", "synthesis"):
        onnx.save(onnx.helper.make_model(graph), FOLDER / f"{name}.onnx")
    np.savez(FOLDER / "entropy.npz", **ARRAYS)
    np.save(FOLDER / "rounding.npy", np.full((2, 1), 0.5))
    steps = {"quality_steps": {"psnr": [0] * 6, "vision": [0] * 6}, "skipped_tables": 1}
    (FOLDER / "codec.json").write_text(json.dumps(SETTINGS | steps))


def blank(latents, inside):
    return np.zeros((1, 2 * latents.shape[1], 2 * latents.shape[2], 192), np.float16)


def decode_with(name, contents):
    original = (FOLDER / name).read_bytes()
    (FOLDER / name).write_bytes(contents)
    checkpoint._load.cache_clear()
    try:
        codec = Codec(FOLDER, "cpu", synthesize=blank)
        codec.decode(rewritten(FILE, identity=codec.checkpoint.identity))
    finally:
        (FOLDER / name).write_bytes(original)


def decode_with_array(name, contents):
    """The archive's own checksums would stop nearly every change, so its arrays are changed directly."""
    array, archive = ARRAYS[name], io.BytesIO()
    changed = np.frombuffer(contents, array.dtype, len(contents) // array.itemsize)
    if array.ndim > 1:
        changed = np.resize(changed, array.shape)
    np.savez(archive, **ARRAYS | {name: changed})
    decode_with("entropy.npz", archive.getvalue())


write_small_checkpoint()
CODEC = Codec(device="cpu", synthesize=blank)
FILE = CODEC.encode(RANDOM.integers(0, 999, (20, 9, 4), np.uint16), 1)
TARGETS = [
    (lambda data: CODEC.decode(resealed(data)), FILE),
    (lambda data: CODEC.decode(rewritten(FILE, lambda tiles: [data, tiles[1]])), FILE[-200:]),
    *(
        (lambda data, name=name: decode_with(name, data), (FOLDER / name).read_bytes())
        for name in ("codec.json", "rounding.npy", "synthesis.onnx")
    ),
    *((lambda data, name=name: decode_with_array(name, data), array.tobytes()[:256]) for name, array in ARRAYS.items()),
]


def check(data):
    with contextlib.suppress(InputError), np.errstate(all="ignore"):
        if data:
            TARGETS[data[0] % len(TARGETS)][0](data[1:])


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    assert CODEC.decode(FILE).shape == (20, 9, 4) and checkpoint.load_checkpoint(FOLDER).latent_channels == 64
    for number, (_, seed) in enumerate(TARGETS):
        (corpus / f"seed-{number}").write_bytes(bytes([number]) + seed)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
