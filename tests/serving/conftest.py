import pytest
import tritonclient.grpc

from unspool.serving.background import running_server
from unspool_client import Client


@pytest.fixture(scope="package")
def server(device):
    with running_server(f"--device={device}") as running:
        yield running


@pytest.fixture
def triton(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as plain:
        yield plain


@pytest.fixture(params=["grpc", "http"])
def client(request, server):
    with Client(getattr(server, request.param)) as connected:
        yield connected


@pytest.fixture(scope="package")
def codec(device):
    from unspool import Codec

    return Codec(device=device)
