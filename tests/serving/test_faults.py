"""Starting, stopping, dying and being overloaded. These tests start small servers of their own."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from benchmarks.inputs import picture, tiff
from benchmarks.measure import levels_apart
from benchmarks.serving.calls import infer, rows, send_together
from benchmarks.serving.memory import processes
from benchmarks.serving.soak import soak
from tests.serving.files import overflowed_gpu_pool, psnr
from tests.video.clips import encode, numbers
from unspool.serving.background import free_ports, running_server
from unspool.serving.models.pinned_pool import has_pinned_pool
from unspool_client import Client, InputError, ServerError

SMALL = ("--device=cpu", "--models=tiff_to_tensor", "--drain-seconds=0")


def fails(*arguments, **environment):
    ports = [f"--{name}-port={port}" for name, port in zip(("grpc", "http", "metrics"), free_ports(), strict=True)]
    command = [sys.executable, "-m", "unspool", arguments[0], *ports * (arguments[0] == "serve"), *arguments[1:]]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=100)
    assert run.returncode
    assert "Traceback" not in run.stderr
    return run.stderr


def reads_right(client, seed):
    original = picture(400, 500, seed=seed)
    return np.allclose(client.read_tiffs([tiff(original)])[0].transpose(1, 2, 0), original / 65535, atol=1e-6)


def segments(server):
    return list(Path("/dev/shm").glob(f"triton_python_backend_shm_region_{server.process.pid}_*"))


def assert_nothing_left(server, started, seconds):
    _, alive = psutil.wait_procs(started, seconds)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert not segments(server)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(number, tmp_path):
    with running_server(*SMALL[:2], environment={"TMPDIR": str(tmp_path)}) as server, Client(server.grpc) as client:
        assert reads_right(client, 0)
        started = processes(server)
        assert len(started) == 4
        assert segments(server)
        server.process.send_signal(number)
        assert server.process.wait(20) == 0, "Triton alone would wait 30 s for the open channel"
        assert_nothing_left(server, started, 3)
        assert not list(tmp_path.iterdir())


def test_killing_the_launcher_leaves_no_process_or_segment(tmp_path):
    with running_server(*SMALL, environment={"TMPDIR": str(tmp_path)}) as server:
        started = processes(server)
        started[-1].suspend()  # A stub that hangs, as one in mid-request can.
        server.process.kill()
        server.process.wait()
        assert_nothing_left(server, started, 10)


@pytest.mark.parametrize("victim", ["unspool", "tritonserver"])
def test_no_request_is_lost_when_the_server_is_killed_and_restarted(victim, tmp_path):
    ports, answered, restarted = free_ports(), threading.Semaphore(0), threading.Event()

    def keep_asking(url):
        results = []
        with Client(url) as client:
            while not restarted.is_set():
                results.append(reads_right(client, len(results)))
                if len(results) == 2:
                    answered.release()
            return [*results, reads_right(client, 0)]

    with ThreadPoolExecutor(2) as threads:
        try:
            with running_server(*SMALL, ports=ports, environment={"TMPDIR": str(tmp_path)}) as first:
                runs = [threads.submit(keep_asking, url) for url in (first.grpc, first.http)]
                assert all(answered.acquire(timeout=60) for _ in runs)
                processes(first)[victim == "tritonserver"].kill()
                assert first.process.wait(20)
                assert victim == "unspool" or "Triton stopped with status -9" in first.log.read_text()
            with running_server(*SMALL, ports=ports):
                restarted.set()
                assert all(all(run.result()) for run in runs)
        finally:
            restarted.set()


def test_triton_is_restarted_when_a_model_s_process_dies():
    with running_server(*SMALL) as server, Client(server.grpc) as client:
        assert reads_right(client, 0)
        next(process for process in processes(server) if "tiff_to_tensor_0_0" in process.cmdline()).kill()
        with pytest.raises(ServerError, match="process died"):
            while reads_right(client, 1):
                assert "Restarting" not in server.log.read_text()
        while "Restarting Triton" not in server.log.read_text():
            assert server.process.poll() is None
        assert eventually_reads(client)


def eventually_reads(client):
    for _ in range(5):
        try:
            return reads_right(client, 2)
        except ServerError:  # The old Triton had not stopped yet.
            continue
    return False


def test_overload_is_refused_and_limits_can_be_set():
    arguments = ("--device=cpu", "--models=reconstruct,tiff_to_tensor", "--max-queue=2", "--max-result=5MB")
    with running_server(*arguments, "--drain-seconds=0", environment={"UNSPOOL_MAX_BANDS": "4"}) as server:
        for model, side in (("reconstruct", 200), ("tiff_to_tensor", 500)):
            inputs = rows(tiff(picture(side, side), compression="zlib"))
            with tritonclient.grpc.InferenceServerClient(server.grpc) as triton:
                answers = send_together(triton, model, [inputs] * 100).values()
            refusals = [answer for answer in answers if isinstance(answer, Exception)]
            assert 10 < len(refusals) < 100
            assert all(error.status() == "StatusCode.UNAVAILABLE" and "--max-queue" in str(error) for error in refusals)

        with Client(server.http) as client, ThreadPoolExecutor(12) as threads:
            assert all(threads.map(lambda seed: reads_right(client, seed), range(24))), "Client waits its turn"
            assert client.read_tiffs([tiff(picture(700, 700))]).shape == (1, 3, 700, 700), "and asks in parts"
            with pytest.raises(InputError, match="--max-result"):
                client.reconstruct(tiff(picture(700, 700)))
            with pytest.raises(InputError, match="UNSPOOL_MAX_BANDS"):
                client.read_tiffs([tiff(picture(bands=5))])
            with pytest.raises(ServerError, match="--models"):
                client.compress(tiff(picture()))


@pytest.mark.gpu
def test_running_out_of_gpu_memory_fails_one_request():
    arguments = ("--device=gpu", "--models=video_frames", "--max-result=9000GB", "--drain-seconds=0")
    with running_server(*arguments) as server, tritonclient.grpc.InferenceServerClient(server.grpc) as triton:
        huge = {"indices": np.zeros((1, 2000), np.int64), "size": np.int64([[10_000, 10_000]])}
        with pytest.raises(InferenceServerException, match=r"(?s)memory.*fewer"):
            infer(triton, "video_frames", rows(encode()) | huge)
        assert numbers(infer(triton, "video_frames", rows(encode()) | {"indices": np.int64([[5]])})["frames"][0]) == [5]


def test_a_short_soak_gives_every_client_its_own_answers(server, device):
    assert soak(server, device, requests=320, clients=16, report=print) == {"right": 288, "refused": 32}


def test_a_model_can_have_several_instances():
    with running_server(*SMALL, "--instances=tiff_to_tensor=2") as server, Client(server.grpc) as client:
        assert sum("tiff_to_tensor_0_" in " ".join(process.cmdline()) for process in processes(server)) == 2
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(lambda seed: reads_right(client, seed), range(12)))


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in fails("serve", *SMALL, f"--grpc-port={port}")


def test_a_missing_gpu_is_an_error():
    assert "No NVIDIA GPU" in fails("serve", "--device=gpu", CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_a_tensorrt_that_does_not_load_is_an_error(tmp_path):
    (tmp_path / "tensorrt.py").write_text("import ctypes; ctypes.CDLL('libnvinfer.so.0')")
    message = fails("serve", "--device=gpu", PYTHONPATH=str(tmp_path))
    assert "tensorrt is installed but does not load: libnvinfer.so.0" in message and "Reinstall" in message


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([], True), (["=0"], False), ([" 0"], False), (["=0", "=4096"], True), (["=9", "=0"], False)],
)
def test_a_pinned_pool_is_assumed_unless_triton_s_command_turns_it_off(sizes, expected):
    flags = " ".join(f"--pinned-memory-pool-byte-size{size}" for size in sizes).split()
    assert has_pinned_pool(["tritonserver", "-h", "--model-repository=/models", *flags]) is expected


@pytest.mark.gpu
def test_a_pool_that_does_not_fit_is_an_error():
    assert "lower --gpu-pool" in fails("serve", "--device=gpu", "--models=tiff_to_tensor", "--gpu-pool=1000GB")


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", ["0", "256MiB"])
def test_tensors_too_large_for_the_pools_stay_right(pinned):
    original = picture(2000, 3000)
    options = "--device=gpu", "--models=reconstruct,compress,decompress", "--gpu-pool=16MB"
    with running_server(*options, f"--pinned-pool={pinned}") as server, Client(server.grpc) as client:
        image = client.reconstruct(tiff(original)).image
        [decoded] = client.decompress([client.compress(tiff(original))])
        assert overflowed_gpu_pool(server) or pinned != "0"
    assert levels_apart(image, decoded) <= 1
    assert psnr(image, original) > 25


def test_bad_options_are_named(tmp_path):
    assert "choose from reconstruct" in fails("serve", "--device=cpu", "--models=reconstrct")
    assert "is not a checkpoint" in fails("serve", "--device=cpu", "--models=compress", f"--checkpoint={tmp_path}")
    assert "as in compress=2" in fails("build", "--device=cpu", "--instances=compress=0")
    assert "names ['reconstruct']" in fails("build", "--device=cpu", "--instances=reconstruct=2")
    assert "not a size" in fails("serve", "--gpu-pool=lots")
    assert "Give 16MB or more" in fails("serve", "--gpu-pool=0")


def test_a_cache_that_cannot_be_written_says_what_to_do(tmp_path):
    (tmp_path / "file").touch()
    output = tmp_path / "models"
    assert "UNSPOOL_CACHE" in fails("build", "--device=cpu", f"--output={output}", UNSPOOL_CACHE=f"{tmp_path}/file/x")
    assert not output.exists()


def test_build_mends_its_cache_and_replaces_only_its_own_output(tmp_path):
    output, cache = tmp_path / "models", tmp_path / "cache"
    command = [sys.executable, "-m", "unspool", "build", "--device=cpu", f"--output={output}"]
    for _ in range(2):
        subprocess.run(command, env=os.environ | {"UNSPOOL_CACHE": str(cache)}, check=True)
        (cached,) = cache.glob("*.dali")
        assert (output / "normalize/1/model.dali").stat().st_size == cached.stat().st_size > 100
        cached.write_bytes(cached.read_bytes()[:100])
    assert "was not made by" in fails("build", "--device=cpu", f"--output={cache}")
    assert cached.exists()
