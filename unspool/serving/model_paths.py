"""The paths and names from which Triton can load a model."""

import re
from pathlib import Path

from unspool.common.errors import InputError, SetupError


def check_model_path(path: Path) -> None:
    """The DALI backend refuses other characters, and the Python backend hands the path to a shell."""
    if not re.fullmatch(r"[A-Za-z0-9_./-]+", str(path)) or ".." in str(path):
        raise SetupError(
            f"Triton cannot load from {path}: the path may hold only letters, digits and _ . - /. "
            "Choose another --output, or set TMPDIR."
        )


def check_model_name(name: str, option: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", name) or ".." in name:
        raise InputError(f"{option} is {name!r}. A model's name may hold only letters, digits and _ . -")
