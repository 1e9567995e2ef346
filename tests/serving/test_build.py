"""`unspool build` replaces only what it wrote."""

import os
import shutil

import pytest

from unspool import InputError
from unspool.serving.launcher.configs import read_folder_config
from unspool.serving.launcher.repository import BuildOptions, build_repository


def build(output, *models, **options):
    defaults = {"device": "cpu", "checkpoint": None, "instances": {}, "native": False}
    defaults |= {"max_queue": None, "max_result": None}
    build_repository(output, BuildOptions(models=models or ("inspect",), **defaults | options))


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_the_user_added_stays_and_models_no_longer_asked_for_go(tmp_path):
    build(tmp_path, "inspect", "tiff_to_tensor", "video_frames")
    added = ["mine/1/model.onnx", "notes.txt", "inspect/2/model.py", "inspect/1/helper.py", "video_frames/notes.txt"]
    for path in (*added, "tiff_to_tensor/1/__pycache__/model.pyc"):
        write(tmp_path / path)
    untouched = (tmp_path / "inspect/1/model.py").stat()
    build(tmp_path, max_queue=7)
    assert contents(tmp_path).keys() == {*added, ".unspool-build", "inspect/config.pbtxt", "inspect/1/model.py"}
    assert not (tmp_path / "tiff_to_tensor").exists()
    assert read_folder_config(tmp_path / "inspect", "cpu").parameters["max_queue"].string_value == "7"
    assert (tmp_path / "inspect/1/model.py").stat().st_mtime_ns == untouched.st_mtime_ns


@pytest.mark.parametrize("model", ["inspect", "tiff_to_tensor"])
def test_an_edited_file_is_replaced_or_removed_only_by_force(tmp_path, model):
    build(tmp_path, "inspect", "tiff_to_tensor")
    write(tmp_path / model / "config.pbtxt", "max_batch_size: 3")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=rf"{model}/config\.pbtxt is not as .*--force"):
        build(tmp_path)
    assert contents(tmp_path) == before
    build(tmp_path, force=True)
    assert b"max_batch_size: 3" not in contents(tmp_path).values()


def test_a_prefix_fits_the_models_beside_others_of_their_names(tmp_path):
    for name in ("inspect", "normalize"):
        write(tmp_path / name / "config.pbtxt")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"a model called inspect.*--prefix"):
        build(tmp_path, force=True)
    assert contents(tmp_path) == before

    build(tmp_path, "reconstruct", "decompress", "inspect", prefix="a_")
    build(tmp_path, prefix="b_")
    assert contents(tmp_path).items() >= before.items()
    configs = {folder.name: read_folder_config(folder, "cpu") for folder in tmp_path.glob("[ab]_*")}
    assert {"a_inspect", "b_inspect"} <= {config.name for config in configs.values()} == configs.keys()
    mentioned = [step.model_name for step in configs["a_reconstruct"].ensemble_scheduling.step]
    mentioned += configs["a_validate"].parameters["later_steps"].string_value.split()
    assert {*mentioned, configs["a_decompress"].parameters["calls"].string_value} <= configs.keys()


def test_a_repository_with_the_release_s_empty_record_is_taken_over(tmp_path):
    build(tmp_path, "inspect", "tiff_to_tensor")
    write(tmp_path / ".unspool-build", "")
    write(tmp_path / "encode/config.pbtxt", 'output { name: "embedding" }')
    with (edited := tmp_path / "inspect/config.pbtxt").open("a") as config:
        config.write("# mine")
    os.utime(edited, (2**32, 2**32))
    build(tmp_path)
    kept = {"encode/config.pbtxt", "inspect.previous.pbtxt"}
    assert contents(tmp_path).keys() == {*kept, ".unspool-build", "inspect/config.pbtxt", "inspect/1/model.py"}
    assert (tmp_path / "inspect.previous.pbtxt").read_text().endswith("# mine")


def test_a_model_that_the_user_deleted_is_written_again(tmp_path):
    build(tmp_path)
    before = contents(tmp_path)
    shutil.rmtree(tmp_path / "inspect")
    build(tmp_path)
    assert contents(tmp_path) == before


def test_two_extra_models_of_one_name_are_both_named(tmp_path):
    for repository in "ab":
        write(tmp_path / repository / "net/config.pbtxt", "")
    with pytest.raises(InputError, match=r"a/net and .*b/net"):
        build(tmp_path / "built", extra_repositories=(tmp_path / "a", tmp_path / "b"))
