import ipaddress
import subprocess

import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from benchmarks.inputs import picture, tiff
from benchmarks.serving.memory import processes
from unspool import InputError
from unspool.serving.background import running_server
from unspool.serving.launcher.access import read_secret, resolve_host
from unspool_client import Client, cli

SMALL = ("--device=cpu", "--models=tiff_to_tensor", "--drain-seconds=0")
SECRET = "a:b=c,$(d)"


def reads(url, **options):
    with Client(url, retries=0, **options) as client:
        return client.read_tiffs([tiff(picture(600, 700))]).shape == (1, 3, 600, 700)


def test_the_server_listens_on_loopback_only(server):
    sockets = [each for process in processes(server) for each in process.net_connections()]
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert {address.port for address in listening} == set(server.ports)
    for address in (ipaddress.ip_address(each.ip) for each in listening):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_models_cannot_be_loaded_nor_logs_redirected(server, triton):
    with tritonclient.http.InferenceServerClient(server.http.removeprefix("http://")) as http:
        for plain in (triton, http):
            for call, argument in (
                (plain.load_model, "inspect"),
                (plain.unload_model, "inspect"),
                (plain.update_log_settings, {"log_info": True}),
                (plain.get_trace_settings, "inspect"),
            ):
                with pytest.raises(InferenceServerException, match="restricted"):
                    call(argument)
            assert plain.is_model_ready("inspect")


def test_a_secret_is_demanded_on_both_ports(tmp_path, capsys):
    file = tmp_path / "secret"
    file.write_text(f"\ufeff{SECRET}\r\n")
    with running_server(*SMALL, f"--secret-file={file}", "--no-shared-memory") as server:
        for url in (server.grpc, server.http):
            assert reads(url, secret=SECRET)
            for wrong in (None, SECRET[:-1]):
                with pytest.raises(PermissionError, match="secret"):
                    reads(url, secret=wrong)
            assert cli.main(["status", "--url", url, "--secret-file", str(file)]) == 0
        with tritonclient.grpc.InferenceServerClient(server.grpc) as triton:
            assert triton.is_server_ready(), "probes need no secret"
            with pytest.raises(InferenceServerException, match="restricted"):
                triton.get_system_shared_memory_status(headers={"triton-grpc-protocol-unspool-secret": SECRET})
        assert SECRET not in server.log.read_text()


def test_tls_leaves_no_plain_way_in(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", certificate, "-keyout", key]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    with running_server(*SMALL, f"--tls-cert={certificate}", f"--tls-key={key}") as server:
        assert reads(server.grpc, ca_file=certificate)
        for options in ({}, {"tls": True}):  # No TLS, then TLS that does not trust this certificate.
            with pytest.raises(ConnectionError, match="TLS"):
                reads(server.grpc, **options)
        with pytest.raises(PermissionError, match="gRPC"):
            reads(server.http)


@pytest.mark.parametrize("text", ["", "\n", "two words", "sécret"])
def test_an_unusable_secret_does_not_leave_the_server_open(tmp_path, text):
    (tmp_path / "secret").write_text(text)
    with pytest.raises(InputError, match="one word"):
        read_secret(tmp_path / "secret")


def test_an_empty_host_does_not_mean_every_interface():
    with pytest.raises(InputError, match="--host"):
        resolve_host("")
