"""Triton's protocol over gRPC and over HTTP, behind one interface and one set of errors."""

import json
import re
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import tritonclient.grpc
import tritonclient.http
import urllib3
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from unspool_client.errors import BusyError, InputError, LostRegionError, ServerError, TooLargeError
from unspool_client.forks import leave_open_in_children, using_grpc
from unspool_client.regions import Region

SECRET_HEADER = "unspool-secret"
GRPC_OPTIONS = [
    ("grpc.max_send_message_length", 2**31 - 1),
    ("grpc.max_receive_message_length", 2**31 - 1),
    # By default gRPC waits up to two minutes before it tries a server that was down.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # With a headless Service's name, spread the calls over its replicas.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.use_local_subchannel_pool", 1),
]
HTTP_STATUSES = {400: "INVALID_ARGUMENT", 403: "PERMISSION_DENIED", 502: "UNAVAILABLE", 503: "UNAVAILABLE"}

Arrays: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True)
class Call:
    model: str
    inputs: Arrays
    outputs: list[str]  # None named means all.
    regions: Mapping[str, Region]  # the tensors that lie in shared memory
    parameters: dict[str, int]
    id: str = ""  # The server logs a failure under it.

    def tensors(self, protocol: ModuleType) -> dict[str, Any]:
        inputs, outputs = [], [protocol.InferRequestedOutput(name) for name in self.outputs]
        for name, array in self.inputs.items():
            inputs.append(protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
            if name in self.regions:
                inputs[-1].set_shared_memory(self.regions[name].name, array.nbytes)
            else:
                inputs[-1].set_data_from_numpy(array)
        for output in outputs:
            if region := self.regions.get(output.name()):
                output.set_shared_memory(region.name, region.size)
        return {
            "inputs": inputs,
            "outputs": outputs or None,
            "parameters": self.parameters or None,
            "request_id": self.id,
        }

    def arrays(self, result: Any, described: Mapping[str, tuple[Sequence[int], str]]) -> Arrays:
        def array(name: str) -> np.ndarray:
            if name not in self.regions:
                return result.as_numpy(name)
            shape, datatype = described[name]
            return self.regions[name].view(tuple(shape), triton_to_np_dtype(datatype))

        return {name: array(name) for name in described}


def translate(status: str, message: str) -> Exception:
    message = re.sub(r"^(\[request id: [^]]*\] |in ensemble '[^']*', )+", "", message)
    if coded := re.fullmatch(r"(.*) \[unspool:(\w+)(?: (\d+)>(\d+))?\]", message, re.DOTALL):
        message, code, needed, allowed = coded.groups()
        if needed:
            return TooLargeError(message, int(needed), int(allowed))
        kind = {"bad_input": InputError, "busy": BusyError}.get(code)
        return kind(message) if kind else ServerError(message, code)
    return translate_words(status, message)


def translate_words(status: str, message: str) -> Exception:
    """Triton's own errors have no code, and nor have those of Unspool 0.1.0."""
    if sizes := re.match(r"The result needs (\d+) bytes, over the \S+ limit of (\d+)", message):
        return TooLargeError(message, int(sizes[1]), int(sizes[2]))
    if sizes := re.search(r"\((\d+) bytes\) should be at least (\d+) bytes", message):
        return TooLargeError(message, int(sizes[2]), int(sizes[1]))
    if "Unable to find shared memory region" in message:
        return LostRegionError(message)
    if status == "PERMISSION_DENIED" or "is restricted" in message:
        return PermissionError(
            "The server refused access. Give its secret (secret= or UNSPOOL_SECRET), and use gRPC if it has TLS."
        )
    if "unknown model" in message and "is not found" in message:
        return ServerError(f"{message}. Check the server's --models, --extra-models and --prefix.", "no_such_model")
    if re.search("unexpected inference input|^expected number of inputs", message):
        return InputError(f"{message} The server may be older than this client, and lack an option that was given.")
    if status == "DEADLINE_EXCEEDED":
        return TimeoutError(message)
    if "Too many requests are waiting" in message:
        return BusyError(message)
    # Not retried, because this request may be what killed it.
    if "Stub process" in message:
        return ServerError(
            f"{message} A model's process died, and the server is restarting. See its log.", "process_died"
        )
    # The last two come from a server that is stopping.
    if status in ("UNAVAILABLE", "CANCELLED") or re.search("unknown model|Server is stopping", message):
        return ConnectionError(message)
    # The native DALI backend does not mark a damaged file as the caller's fault.
    if status == "INVALID_ARGUMENT" or "Failed to decode sample" in message:
        return InputError(message)
    return ServerError(message, "out_of_memory" if "ran out of memory" in message else "internal")


class GrpcTransport:
    def __init__(self, address: str, tls: bool, ca_file: Path | None, secret: str | None) -> None:
        self.headers = {f"triton-grpc-protocol-{SECRET_HEADER}": secret} if secret else None
        with using_grpc():
            self.client = tritonclient.grpc.InferenceServerClient(
                address, ssl=tls, root_certificates=ca_file, channel_args=GRPC_OPTIONS
            )
        leave_open_in_children(self)

    def send(self, method: Callable[..., Any], timeout: float, *arguments: Any, **options: Any) -> Any:
        try:
            with using_grpc():
                return method(*arguments, headers=self.headers, client_timeout=timeout, **options)
        except InferenceServerException as error:
            raise translate(str(error.status()).removeprefix("StatusCode."), error.message()) from None

    def infer(self, call: Call, timeout: float) -> Arrays:
        result = self.send(self.client.infer, timeout, call.model, **call.tensors(tritonclient.grpc))
        return call.arrays(result, {each.name: (each.shape, each.datatype) for each in result.get_response().outputs})

    def version(self, timeout: float) -> str:
        return self.send(self.client.get_server_metadata, timeout).version

    def is_ready(self, model: str | None, timeout: float) -> bool:
        if model is None:
            return self.send(self.client.is_server_ready, timeout)
        return self.send(self.client.is_model_ready, timeout, model)

    def model_names(self, timeout: float) -> list[str]:
        # From the statistics, because `unspool serve` closes the API that lists the repository.
        return [model.name for model in self.send(self.client.get_inference_statistics, timeout).model_stats]

    def config(self, model: str, timeout: float) -> dict[str, Any]:
        return self.send(self.client.get_model_config, timeout, model, as_json=True)["config"]

    def register(self, region: Region, timeout: float) -> None:
        self.send(self.client.register_system_shared_memory, timeout, region.name, region.key, region.size)

    def unregister(self, name: str, timeout: float) -> None:
        self.send(self.client.unregister_system_shared_memory, timeout, name)

    def close(self) -> None:
        with using_grpc():
            self.client.close()


class HttpTransport:
    """tritonclient's messages over urllib3: its own HTTP client is tied to one thread, and has no per-call timeout."""

    def __init__(self, url: str, ca_file: Path | None, secret: str | None) -> None:
        self.url = url.rstrip("/")
        self.headers = {SECRET_HEADER: secret} if secret else {}
        self.pool = urllib3.PoolManager(maxsize=64, retries=False, ca_certs=ca_file and str(ca_file))
        leave_open_in_children(self)

    def request(self, path: str, timeout: float, body: bytes | None = None, **headers: str) -> Any:
        method, url = "GET" if body is None else "POST", f"{self.url}/v2{path}"
        try:
            return self.pool.request(
                method, url, body=body, headers=self.headers | headers, timeout=urllib3.Timeout(total=timeout)
            )
        except urllib3.exceptions.ReadTimeoutError as error:
            raise TimeoutError(str(error)) from None
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(str(error)) from None

    def send(self, path: str, timeout: float, body: bytes | None = None, **headers: str) -> Any:
        response = self.request(path, timeout, body, **headers)
        if response.status == 200:
            return response
        try:
            message = json.loads(response.data)["error"]
        except (ValueError, KeyError, TypeError):
            message = f"{self.url} answered with HTTP status {response.status}. Check that it is Triton's HTTP port."
        raise translate(HTTP_STATUSES.get(response.status, "INTERNAL"), message)

    def infer(self, call: Call, timeout: float) -> Arrays:
        messages, length_header = tritonclient.http.InferenceServerClient, "Inference-Header-Content-Length"
        body, json_size = messages.generate_request_body(**call.tensors(tritonclient.http))
        headers = {} if json_size is None else {length_header: str(json_size)}
        response = self.send(f"{model_path(call.model)}/infer", timeout, body, **headers)
        result = messages.parse_response_body(response.data, header_length=response.headers.get(length_header))
        found = result.get_response()["outputs"]
        return call.arrays(result, {each["name"]: (each["shape"], each["datatype"]) for each in found})

    def version(self, timeout: float) -> str:
        return json.loads(self.send("", timeout).data)["version"]

    def is_ready(self, model: str | None, timeout: float) -> bool:
        return self.request("/health/ready" if model is None else f"{model_path(model)}/ready", timeout).status == 200

    def model_names(self, timeout: float) -> list[str]:
        return [model["name"] for model in json.loads(self.send("/models/stats", timeout).data)["model_stats"]]

    def config(self, model: str, timeout: float) -> dict[str, Any]:
        return json.loads(self.send(f"{model_path(model)}/config", timeout).data)

    def register(self, region: Region, timeout: float) -> None:
        body = json.dumps({"key": region.key, "offset": 0, "byte_size": region.size}).encode()
        self.send(f"/systemsharedmemory/region/{region.name}/register", timeout, body)

    def unregister(self, name: str, timeout: float) -> None:
        self.send(f"/systemsharedmemory/region/{name}/unregister", timeout, b"")

    def close(self) -> None:
        self.pool.clear()


def model_path(model: str) -> str:
    return f"/models/{urllib.parse.quote(model, safe='')}"


Transport: TypeAlias = GrpcTransport | HttpTransport


def connect(url: str, tls: bool, ca_file: Path | None, secret: str | None) -> Transport:
    scheme, _, address = url.strip().rpartition("://")
    scheme, tls = scheme.lower(), tls or ca_file is not None
    if scheme not in ("", "grpc", "http", "https") or not re.fullmatch(r"[^\s/]+(/\S*)?", address):
        raise InputError(f'The address is {url!r}; give "host:8001" for gRPC or "http://host:8000" for HTTP.')
    if scheme == "http" and tls:
        raise InputError(f"TLS was asked for, but {url} is plain HTTP. Use the gRPC port, or https:// with a proxy.")
    if ca_file is not None and not ca_file.is_file():
        raise InputError(f"{ca_file} does not exist. Give the PEM certificate that signed the server's.")
    if scheme.startswith("http"):
        return HttpTransport(f"{scheme}://{address}", ca_file, secret)
    return GrpcTransport(address.rstrip("/"), tls, ca_file, secret)
