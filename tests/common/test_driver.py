import os
import subprocess
import sys

import pytest

from unspool.common.driver import count_visible, free_gpu_bytes, whole_gpus_in

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]
BY_INDEX = {None: 3, "": 0, "-1": 0, "2,0": 2, " 1, 2": 2, "0,3,1": 1, "0,-1,1": 1, "1,1": 0, "none": 0}
BY_UUID = {"GPU-bb": 1, "GPU-aa": 0, "GPU-aa2,GPU-aa11": 2, "GPU-cc": 0}


@pytest.mark.parametrize(("setting", "count"), [*BY_INDEX.items(), *BY_UUID.items()])
def test_cuda_visible_devices(setting, count):
    assert count_visible(UUIDS, setting) == count


H200 = "GPU 0: NVIDIA H200 (UUID: GPU-aa11)\n"


@pytest.mark.parametrize(
    ("listing", "uuids"),
    [
        (H200 + "GPU 1: Quadro (Mobile) (UUID: GPU-bb33)\n", ["GPU-aa11", "GPU-bb33"]),
        (H200 + "  MIG 1g.18gb     Device  0: (UUID: MIG-cc44)\n", None),
        (H200 + "Unable to determine the device handle for gpu 0000:01:00.0: Unknown Error\n", None),
        ("", None),
    ],
)
def test_cuda_is_asked_unless_only_whole_gpus_are_listed(listing, uuids):
    assert whole_gpus_in(listing) == uuids


def run(code, **variables):
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True).split()


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["0", "-1", "0,99"])
def test_the_count_is_cudas_own(setting):
    code = "from unspool.common import driver; print(driver.gpu_count(), driver._count_with_cuda())"
    ours, cudas = run(code, CUDA_VISIBLE_DEVICES=setting)
    assert ours == cudas


@pytest.mark.gpu
def test_a_child_can_use_the_gpu_until_its_parent_has():
    code = """
from tests.forking import in_child
from unspool import SetupError
from unspool.common.devices import array_module, resolve_device
def use():
    try:
        return array_module(resolve_device("auto")).asarray([7]).get()[0]
    except SetupError as error:
        return "spawn" in str(error)
print(resolve_device("auto"), in_child(use), use(), in_child(use))
"""
    assert run(code) == ["gpu", "7", "7", "True"]


@pytest.mark.gpu
def test_free_memory():
    assert 2**28 < free_gpu_bytes(0) < 2**40
