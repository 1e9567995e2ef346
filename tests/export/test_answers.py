import io
import json

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image

from tests.pictures import photograph
from unspool import Codec, InputError
from unspool_export.answers import compare, optimized_jpeg, saving
from unspool_export.classifiers import Classifier


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A timm classifier with random weights, and its folder."""
    folder = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=7, zero_init_last=False).eval()
    network.fc.weight.data *= 30
    timm.models.save_for_hf(network, folder, safe_serialization=True)
    return network, str(folder)


def own_answer(network, image):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        return network(transform(Image.fromarray(image))[None])[0].log_softmax(0).double()


def curves(**points):
    return {
        codec: [
            {"quality": number, "bytes": size, "answers": {"c": {"kl": kl}}} for number, (size, kl) in enumerate(rows)
        ]
        for codec, rows in points.items()
    }


def test_a_known_saving():
    jpeg = [(1000, 0.04), (2000, 0.02)]
    assert saving(curves(unspool=[(200, 0.08), (1600, 0.01)], jpeg=jpeg), "c")["percent"] == -60


def test_a_saving_is_never_extrapolated():
    jpeg = [(1000, 0.04), (2000, 0.02), (4000, 0.01)]
    result = saving(curves(unspool=[(500, 0.03), (600, 0.02)], jpeg=jpeg), "c")
    assert result["at_jpeg_quality"] == {"0": -50, "1": -70}
    assert saving(curves(unspool=[(500, 0.5)], jpeg=jpeg), "c")["percent"] is None


def test_the_jpeg_is_pillows_with_optimized_tables():
    Image.fromarray(photograph(64, 96)).save(file := io.BytesIO(), "jpeg", quality=70, optimize=True)
    assert len(optimized_jpeg(photograph(64, 96), 70)) == pytest.approx(len(file.getvalue()), rel=0.005)


def test_the_figures_are_those_of_the_librarys_own_pipeline(tiny, device):
    (network, folder), codec = tiny, Codec(device=device)
    images = [photograph(70, 100), photograph(90, 64, 1)]
    files = codec.encode_batch(images, 1)
    before = [own_answer(network, image) for image in images]
    after = [own_answer(network, image) for image in Codec(device="cpu").decode_batch(files)]
    labels = [int(before[0].argmax()), int(before[1].argmin())]
    results = compare(images, {"tiny": Classifier(folder, device)}, codec, {}, [1], labels)
    [row] = results["curves"]["unspool"]
    expected = np.mean([float((p.exp() * (p - q)).sum()) for p, q in zip(before, after, strict=True)])
    assert row["answers"]["tiny"]["kl"] == pytest.approx(expected, rel=0.1 if device == "cpu" else 0.5)
    assert row["bytes"] == np.mean([len(file) for file in files])
    assert results["top1_of_originals"] == {"tiny": 50}


def test_the_command_charts_agreement(export, photographs, tiny, tmp_path, capsys):
    export("evaluate", photographs, "--classifier", tiny[1], "--output", tmp_path / "chart", "--device=cpu")
    results = json.loads((tmp_path / "chart.json").read_text())
    assert results["images"] == 3
    for rows in results["curves"].values():
        assert rows[0]["bytes"] < rows[-1]["bytes"]
        assert rows[0]["answers"][tiny[1]]["kl"] > rows[-1]["answers"][tiny[1]]["kl"] > 0
    assert "Bytes against JPEG at equal KL" in capsys.readouterr().out
    assert Image.open(tmp_path / "chart.png").width > 500


def test_transformers_models_keep_their_own_preprocessing(tmp_path):
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=5)
    network, image = transformers.ResNetForImageClassification(config).eval(), photograph(100, 150)
    network.save_pretrained(tmp_path)
    for processor in (
        transformers.ViTImageProcessor(),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 64}),
    ):
        processor.save_pretrained(tmp_path)
        classifier = Classifier(str(tmp_path), "cpu")
        with torch.no_grad():
            expected = network(**processor(Image.fromarray(image), return_tensors="pt")).logits.log_softmax(1)
        np.testing.assert_allclose(classifier.answers([classifier.framing(image)]), expected, atol=1e-3)

    transformers.ViTImageProcessor(do_normalize=False).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="preprocessing is more than"):
        Classifier(str(tmp_path), "cpu")
    network.resnet.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="would answer at random"):
        Classifier(str(tmp_path), "cpu")


def test_what_is_no_classifier_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot be loaded as an image classifier.*config.json"):
        Classifier(str(tmp_path), "cpu")
    with pytest.raises(InputError, match="is not a folder"):
        Classifier(str(tmp_path / "missing"), "cpu")


def test_a_band_that_is_not_alpha_does_not_change_what_the_classifier_sees(export, tiny, tmp_path):
    def measure(name, image, **tags):
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "a.tif", image, photometric="rgb", **tags)
        export("evaluate", tmp_path / name, "--classifier", tiny[1], "--output", tmp_path / name, "--device=cpu")
        return json.loads((tmp_path / f"{name}.json").read_text())["curves"]

    image = photograph(32, 32)
    with pytest.warns(UserWarning, match="A classifier takes 8-bit RGB"):
        infrared = measure("infrared", np.dstack([image, image[..., 0] // 8]), extrasamples=["unspecified"])
    assert infrared == measure("rgb", image)
