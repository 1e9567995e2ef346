"""Users' own models and weights behind the server."""

import shutil

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from benchmarks.inputs import picture, tiff
from benchmarks.measure import levels_apart
from examples import user_model
from tests.release.conftest import stored  # noqa: F401
from unspool import Codec
from unspool.serving.background import running_server
from unspool.serving.launcher.repository import BuildOptions, build_repository
from unspool_client import Client


def test_the_example_ensemble_returns_only_its_answer(device, tmp_path):
    models = tmp_path / "my models; $(really)"
    user_model.write_repository(models)
    originals = [picture(seed=seed) for seed in range(3)]
    files = [tiff(original, compression=kind) for original, kind in zip(originals, (None, "lzw", "zlib"), strict=True)]
    arguments = (f"--device={device}", "--models=tiff_to_tensor", f"--extra-models={models}", "--drain-seconds=0")
    with running_server(*arguments) as server:
        means = user_model.band_means(server.grpc, files)
        with pytest.raises(InferenceServerException, match=r"input 1 .*truncated"):
            user_model.band_means(server.grpc, [files[0], files[0][:-500]])
    np.testing.assert_allclose(means, np.mean(originals, (1, 2)) / 65535, atol=1e-5)


def test_a_checkpoint_is_used_by_every_model_and_only_for_its_own_files(stored, tmp_path):  # noqa: F811
    folder = shutil.copytree(stored / "narrow", tmp_path / 'my "tuned" codec')
    original, tuned, shipped = picture(), Codec(folder, "cpu"), Codec(device="cpu")
    expected = tuned.decode(tuned.encode(original))
    assert levels_apart(expected, shipped.decode(shipped.encode(original))) > 2
    others = [shipped.encode(original), stored / "files" / "rgb.nic", stored / "narrow-files" / "rgb.nic"]
    pixels = [shipped.decode(others[0]), *(np.load(file.with_suffix(".npy")) for file in others[1:])]

    arguments = ("--device=cpu", "--models=reconstruct,compress,decompress,image_to_tensor", f"--checkpoint={folder}")
    with running_server(*arguments, "--drain-seconds=0") as server, Client(server.grpc) as client:
        shutil.rmtree(folder)  # The server has its own copy.
        assert levels_apart(client.reconstruct(tiff(original)).image, expected) <= 1
        file = client.compress(tiff(original))
        assert levels_apart(client.read_images([file])[0].transpose(1, 2, 0), expected) <= 1
        assert max(map(levels_apart, client.decompress([file, *others]), [expected, *pixels])) <= 2


def test_the_stand_in_backends_refuse_what_the_native_ones_do(tmp_path):
    options = {"checkpoint": None, "native": False, "max_queue": None, "max_result": None}
    build_repository(
        tmp_path / "built", BuildOptions(device="cpu", models=("normalize", "synthesis"), instances={}, **options)
    )
    faults = {
        "but the pipeline's are": ("normalize", '"file"', '"other"'),
        "TYPE_FP16 in the config": ("normalize", "TYPE_FP32", "TYPE_FP16"),
        "has no optional inputs": ("normalize", "TYPE_UINT8", "TYPE_UINT8 optional: true"),
        "in the config, batch included": ("synthesis", "192]", "191]"),
        "loads only KIND_GPU": ("synthesis", '"onnxruntime"', '"tensorrt"'),
    }
    for number, (model, right, wrong) in enumerate(faults.values()):
        config = shutil.copytree(tmp_path / "built" / model, tmp_path / "extra" / f"m{number}") / "config.pbtxt"
        config.write_text(config.read_text().replace(right, wrong).replace(f'"{model}"', f'"m{number}"'))
    arguments = ("--device=cpu", "--models=inspect", f"--extra-models={tmp_path}/extra", "--drain-seconds=0")
    with running_server(*arguments, "--", "--exit-on-error=false", "--strict-readiness=false") as server:
        log = server.log.read_text()
    assert [message for message in faults if message not in log] == []
