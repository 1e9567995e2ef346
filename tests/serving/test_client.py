import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from benchmarks.inputs import picture, tiff
from benchmarks.measure import levels_apart
from tests.serving.files import counter, statistics
from tests.video.clips import encode, numbers
from unspool.images import read_image
from unspool.serving.background import free_ports
from unspool_client import AsyncClient, Client, InputError, ServerError, cli, connection
from unspool_client.errors import BusyError, TooLargeError
from unspool_client.transport import translate


def regions(triton):
    return set(triton.get_system_shared_memory_status().regions)


def as_tensor(*images):
    return np.stack(images).transpose(0, 3, 1, 2) / 65535


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_large_tensors_use_shared_memory_and_reuse_it(server, triton, protocol):
    first, second = (picture(600, 700, seed=seed) for seed in (1, 2))
    with Client(getattr(server, protocol)) as client:
        client.read_tiffs([tiff(picture())])
        assert not regions(triton)
        kept = client.read_tiffs([tiff(first)])
        made = regions(triton)
        assert len(made) == 2
        assert not any(Path("/dev/shm", name).exists() for name in made), "a killed client would leave these behind"

        out, requests = np.empty_like(kept), statistics(triton, "tiff_to_tensor").execution_count
        assert client.read_tiffs([tiff(second)], out=out) is out
        assert statistics(triton, "tiff_to_tensor").execution_count == requests + 1
        assert regions(triton) == made
        np.testing.assert_allclose(kept, as_tensor(first), atol=1e-6)
        np.testing.assert_allclose(out, as_tensor(second), atol=1e-6)

        np.testing.assert_allclose(client.read_tiffs([tiff(second), tiff(first)]), as_tensor(second, first), atol=1e-6)
        assert len(regions(triton) - made) == len(regions(triton)) == 2
        assert client.reconstruct(tiff(first)).image.shape == first.shape
    assert not regions(triton)


def test_a_server_that_cannot_see_the_regions_gets_messages(server, triton, tmp_path, monkeypatch):
    monkeypatch.setattr("unspool_client.regions.FOLDER", tmp_path)
    original = picture(600, 700)
    with Client(server.grpc) as client:
        np.testing.assert_allclose(client.read_tiffs([tiff(original)]), as_tensor(original), atol=1e-6)
        assert not regions(triton)
    assert not list(tmp_path.iterdir())


def test_what_one_message_cannot_hold_is_split(server, codec, monkeypatch):
    originals = [picture(seed=seed) for seed in range(5)]
    tiffs = [tiff(original) for original in originals]
    bitstreams = [codec.encode(picture(150, 200, seed=seed)) for seed in range(2)]
    indices = [9, 2, 30, 4, 5]
    with Client(server.grpc, shared_memory=False) as client:
        whole = client.decompress(bitstreams)
        for limit in (200_000, 50_000):  # Room for two results, then for less than one.
            monkeypatch.setattr(connection, "MAX_MESSAGE_BYTES", limit)
            np.testing.assert_allclose(client.read_tiffs(tiffs), as_tensor(*originals), atol=1e-6)
            crops = client.read_tiffs(tiffs, region=(5, 1, 60, 99))
            np.testing.assert_allclose(crops, as_tensor(*originals)[..., 5:65, 1:], atol=1e-6)
            assert max(map(levels_apart, client.decompress(bitstreams), whole)) <= 1
        with pytest.raises(InputError, match="input 1 has"):
            client.read_tiffs([tiffs[0], tiff(picture(69, 100))])
        monkeypatch.setattr(connection, "MAX_MESSAGE_BYTES", 300_000)
        assert [numbers(frames) for frames in client.read_frames([encode()] * 2, [indices, [1]])] == [indices, [1]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"out": np.empty((1, 3, 70, 99), np.float32)}, "out has shape"),
        ({"out": np.empty((1, 3, 70, 100))}, "out must be"),
        ({"dtype": "stored"}, "dtype is 'stored'"),
        ({"region": (0, 0, 10.5, 10)}, "4 whole numbers"),
        ({"mean": "high"}, "mean is 'high'"),
        ({"std": 0}, "std is 0"),
    ],
)
def test_bad_options_are_named(server, options, cause):
    with Client(server.grpc) as client, pytest.raises(InputError, match=cause):
        client.read_tiffs([tiff(picture())], **options)


def test_threads_sharing_a_client_get_their_own_answers(client):
    originals = [picture(500, 400, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda original: client.read_tiffs([tiff(original)]), originals))
    np.testing.assert_allclose(np.concatenate(results), as_tensor(*originals), atol=1e-6)


def test_async_client(server):
    originals = [picture(seed=seed) for seed in range(6)]

    async def run():
        async with AsyncClient(server.grpc, timeout=60) as client:
            assert (await client.status()).ready
            with pytest.raises(InputError):
                await client.compress(b"no image")
            return await asyncio.gather(*(client.read_tiffs([tiff(original)]) for original in originals))

    np.testing.assert_allclose(np.concatenate(asyncio.run(run())), as_tensor(*originals), atol=1e-6)


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_retries_are_bounded_and_so_is_waiting(scheme):
    with (
        Client(f"{scheme}127.0.0.1:{free_ports()[0]}", retries=1) as client,
        pytest.raises(ConnectionError, match="serve"),
    ):
        client.status()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{scheme}127.0.0.1:{silent.getsockname()[1]}"
        with Client(url, timeout=0.3) as client, pytest.raises(TimeoutError, match="did not answer in time"):
            client.compress(b"bytes")


def test_the_client_imports_no_runtime_library():
    code = "import sys, unspool_client.cli; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tritonclient" in loaded
    assert not {"unspool", "cupy", "torch", "PIL", "tifffile", "numba"} & set(loaded)


def test_every_verb_of_the_command(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    original = picture()
    Path("a.tif").write_bytes(tiff(original))
    Path("clip.mp4").write_bytes(encode())

    def run(line, status=0):
        assert cli.main(["--url", server.grpc, *line.split()]) == status
        return "".join(capsys.readouterr())

    assert "reconstruct, compress" in run("status")
    assert "bits per pixel" in run("reconstruct a.tif -q 4 -o seen.png")
    run("compress a.tif --quality 4")
    assert run("inspect a.nic clip.mp4") == "a.nic: 70x100x3 uint16\nclip.mp4: 40x160x256x3 uint8\n"
    run(f"decompress a.nic -o decoded --url {server.http}")
    run("decompress a.nic -o decoded.npy")
    np.testing.assert_array_equal(read_image("decoded/a.png"), np.load("decoded.npy"))
    assert levels_apart(read_image("seen.png"), np.load("decoded.npy")) <= 1
    run("read-tiffs a.tif a.tif --mean 0.5 -o tensor.npy")
    np.testing.assert_allclose(np.load("tensor.npy"), as_tensor(original, original) - 0.5, atol=1e-6)
    run("read-frames clip.mp4 --indices 3 -1")
    assert numbers(np.load("clip.npy")) == [3, 39]

    assert "--force" in run("compress a.tif", 1)
    assert "also an input" in run("reconstruct seen.png -o seen.png --force", 1)
    assert "clip.mp4 is not" in run("compress clip.mp4", 1)
    assert not Path("clip.nic").exists()
    command = [sys.executable, "-m", "unspool_client", "status", "--url", server.grpc]
    assert "is ready" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True, scope="session")
def test_a_result_over_2_gib_arrives_whole(server):
    """On the GPU only, because the CPU server would need more memory than a small machine has."""
    originals = [np.tile(picture(100, 100, 3, np.uint8, seed), (60, 100, 1)) for seed in range(3)]
    with Client(server.grpc) as client:
        tensor = client.read_tiffs([tiff(original) for original in originals])
    assert tensor.nbytes > 2**31
    np.testing.assert_allclose(
        tensor[..., 2::199, :], as_tensor(*(each[2::199] for each in originals)) * 257, atol=1e-6
    )


@pytest.mark.parametrize(
    ("status", "message", "kind", "code"),
    [
        ("INVALID_ARGUMENT", "a has 'Too many requests are waiting' [unspool:bad_input]", InputError, "bad_input"),
        ("INTERNAL", "in ensemble 'a', unknown model\nis not found [unspool:setup]", ServerError, "setup"),
        ("UNAVAILABLE", "Later. [unspool:busy]", BusyError, None),
        ("INVALID_ARGUMENT", "Too big. [unspool:result_too_large 9>4]", TooLargeError, "result_too_large"),
        # Version 0.1.0 sends no code.
        ("INVALID_ARGUMENT", "input 0 is empty.", InputError, "bad_input"),
        ("INTERNAL", "The server ran out of memory (a).", ServerError, "out_of_memory"),
        ("UNAVAILABLE", "Too many requests are waiting.", BusyError, None),
        (
            "INVALID_ARGUMENT",
            "The result needs 9 bytes, over the server's limit of 4.",
            TooLargeError,
            "result_too_large",
        ),
    ],
)
def test_errors_are_told_apart_by_their_code_or_else_their_words(status, message, kind, code):
    error = translate(status, message)
    assert (type(error), getattr(error, "code", None)) == (kind, code)
    assert "unspool:" not in str(error)
    assert kind is not TooLargeError or (error.needed, error.allowed) == (9, 4)


def test_decoded_bytes_and_pixels_are_counted(server):
    def totals():
        names = ("unspool_decoded_bytes_total", "unspool_decoded_pixels_total")
        return np.array([counter(server, name, model="tiff_to_tensor") for name in names])

    before, file = totals(), tiff(picture())
    with Client(server.grpc) as client:
        client.read_tiffs([file, file])
    assert (totals() - before).tolist() == [2 * len(file), 2 * 70 * 100]
