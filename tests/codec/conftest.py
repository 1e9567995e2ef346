import numpy as np
import pytest
from PIL import Image

from tests.pictures import photograph
from unspool.codec.staged import StagedCodec


@pytest.fixture(scope="session")
def codec(device):
    return StagedCodec(device=device)


@pytest.fixture(scope="session")
def data(codec):
    """A file of two tiles."""
    return codec.encode(photograph(70, 530))


@pytest.fixture(scope="session")
def kodak(shared_data):
    return [np.array(Image.open(path)) for path in sorted(shared_data("kodak").glob("*.png"))]
