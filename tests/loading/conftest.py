import functools
import http.server
import threading

import pytest

from unspool.loading.fields.shared_codec import shared_codec


@pytest.fixture(scope="session")
def codec(device):
    return shared_codec(None, device)


@pytest.fixture
def web_server(tmp_path):
    """Serves tmp_path on loopback. Gives its URL and the list of paths fetched."""
    fetched = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            if self.command == "GET":
                fetched.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()


@pytest.fixture(scope="session")
def cpu_codec():
    return shared_codec(None, "cpu")
