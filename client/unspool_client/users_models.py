"""The user's own models on a server, as their configs describe them."""

from collections.abc import Collection
from typing import Any

from unspool_client.errors import InputError, ServerError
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
