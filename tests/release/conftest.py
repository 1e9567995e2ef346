import io
import subprocess
import tarfile

import pytest

from tests.release.stored import RECORDED, RELEASE


@pytest.fixture(scope="package")
def stored(tmp_path_factory):
    """A folder of what the release wrote. `record.py` lists it."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(RECORDED / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="package")
def released_code(tmp_path_factory):
    """The release's own packages, from the history."""
    command = ["git", "archive", RELEASE, "unspool", "export"]
    try:
        tar = subprocess.run(command, cwd=RECORDED.parents[2], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs a clone whose history has {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="package")
def released_checkpoint(released_code):
    """The weights that the release shipped, as a whole version 1 checkpoint."""
    return released_code / "unspool" / "codec" / "weights"
