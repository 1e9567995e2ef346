"""The user's own models on a server, as their configs describe them."""

from collections.abc import Collection
from typing import Any

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from unspool_client.arguments import repeated, row
from unspool_client.connection import MAX_MESSAGE_BYTES, Connection
from unspool_client.errors import InputError, ServerError
from unspool_client.files import MAX_FILES, File
from unspool_client.splitting import Rows, in_parts
from unspool_client.transport import Transport

FILE_INPUTS = {"encoded", "length"}


def takes_files(config: dict[str, Any]) -> bool:
    inputs = config.get("input", [])
    required = {tensor["name"] for tensor in inputs if not tensor.get("optional")}
    return "encoded" in required and required <= FILE_INPUTS


def users_models(transport: Transport, own: Collection[str], seconds: float) -> list[str]:
    """Those that take files and are not merely a step of another."""
    try:
        configs = {name: transport.config(name, seconds) for name in transport.model_names(seconds)}
    except (PermissionError, InputError, ServerError):  # Another Triton may keep these to itself.
        return []
    steps = [step for config in configs.values() for step in config.get("ensemble_scheduling", {}).get("step", [])]
    hidden = {*own, *(step["model_name"] for step in steps)}
    return sorted(name for name, config in configs.items() if name not in hidden and takes_files(config))


class UsersModel:
    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name, self.config = name, config
        self.types = {tensor["name"]: tensor["data_type"] for tensor in config.get("input", [])}
        if self.types.get("encoded") != "TYPE_UINT8":
            raise InputError(
                f"{name} takes {list(self.types)}, not files as `encoded`. Name a model that `unspool add-model` wrote."
            )

    def input_row(self, name: str, value: Any) -> np.ndarray:
        if name not in self.types.keys() - FILE_INPUTS:
            raise InputError(f"{self.name} has no input {name}. It has {sorted(self.types.keys() - FILE_INPUTS)}.")
        dtype = np.dtype(triton_to_np_dtype(self.types[name].removeprefix("TYPE_")))
        return row(name, value, dtype) if dtype.kind in "iuf" else np.array(value, dtype, ndmin=1)

    def predict(
        self, connection: Connection, files: list[File], inputs: dict[str, Any], deadline: float
    ) -> dict[str, np.ndarray]:
        options = {name: self.input_row(name, value) for name, value in inputs.items() if value is not None}
        results = {tensor["name"]: Rows(files, f"a `{tensor['name']}` of shape") for tensor in self.config["output"]}
        has_length = "length" in self.types
        # An ensemble would pass the room that we offer on to its steps, whose results are not the one that we get.
        room = (
            {"max_result_bytes": MAX_MESSAGE_BYTES} if "max_result_bytes" in self.config.get("parameters", {}) else {}
        )
        how: dict[str, Any] = {"large": False, "users": True, "with_length": has_length, "parameters": room}

        def fetch(group: list[File]) -> None:
            rows = repeated(options, len(group))
            with connection.infer(self.name, group, rows, list(results), deadline, **how) as outputs:
                for name, result in results.items():
                    if outputs[name].shape[:1] != (len(group),):
                        raise InputError(f"{self.name} gives no row of `{name}` for each file. Use tritonclient.")
                    result.store(group, outputs[name])

        batch = min(self.config.get("max_batch_size") or 1, MAX_FILES) if has_length else 1
        in_parts(files, fetch, max_files=batch)
        return {name: result.whole() for name, result in results.items()}
