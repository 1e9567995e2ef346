"""Put an ONNX model behind `tiff_to_tensor`, so that only its small answer crosses the network.

    python examples/user_model.py a.tif b.tif

The model here gives each band's mean, and its two configs in user_model_repository/ are written by hand. For most
networks, `unspool add-model` writes them for you.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import tritonclient.grpc as triton

from unspool import SetupError
from unspool.serving.background import running_server

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
band_means (float[N, C, H, W] image) => (float[N, C] means) {
    rows = ReduceMean<axes = [3], keepdims = 0>(image)
    means = ReduceMean<axes = [2], keepdims = 0>(rows)
}
"""


def write_repository(folder: Path) -> None:
    shutil.copytree(Path(__file__).with_name("user_model_repository"), folder)
    for model in list(folder.iterdir()):
        (model / "1").mkdir()  # Even an ensemble needs a version folder.
    onnx.save(onnx.parser.parse_model(GRAPH), folder / "band_means" / "1" / "model.onnx")


def band_means(address: str, files: Sequence[bytes]) -> np.ndarray:
    length = np.array([[len(file)] for file in files], np.int64)
    encoded = np.zeros((len(files), length.max()), np.uint8)
    for row, file in zip(encoded, files, strict=True):
        row[: len(file)] = np.frombuffer(file, np.uint8)
    inputs = [
        triton.InferInput("encoded", encoded.shape, "UINT8").set_data_from_numpy(encoded),
        triton.InferInput("length", length.shape, "INT64").set_data_from_numpy(length),
    ]
    with triton.InferenceServerClient(address) as client:
        return client.infer("tiff_band_means", inputs).as_numpy("means")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", metavar="TIFF", help="files of one size")
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    args = parser.parse_args()
    files = [path.read_bytes() for path in args.files]
    with tempfile.TemporaryDirectory() as scratch:
        models = Path(scratch, "models")
        write_repository(models)
        with running_server(f"--device={args.device}", "--models=tiff_to_tensor", f"--extra-models={models}") as server:
            for path, means in zip(args.files, band_means(server.grpc, files), strict=True):
                print(f"{path}:", *(f"{mean:.5f}" for mean in means))


if __name__ == "__main__":
    try:
        main()
    except (SetupError, OSError, triton.InferenceServerException) as error:
        sys.exit(str(error))
