"""Limits on input, checked from headers before anything large is allocated."""

import os

from unspool.common.errors import InputError, SetupError

DEFAULTS = {
    "bytes": 2**31 - 1,  # of one file held in memory
    "pixels": 500_000_000,  # of one decoded image, region or frame
    "bands": 512,
    "frames": 10_000,  # asked of one clip
    "batch": 4096,  # files in one call
}


def limit(kind: str) -> int:
    """The limit in force: UNSPOOL_MAX_<KIND> if it is set, or the default."""
    variable = f"UNSPOOL_MAX_{kind.upper()}"
    text = os.environ.get(variable)
    if text is None:
        return DEFAULTS[kind]
    if not text.isdecimal():
        raise SetupError(f"{variable} is {text!r}; set it to a whole number.")
    return int(text)


def check_limit(kind: str, amount: int, name: str) -> None:
    allowed = limit(kind)
    if amount > allowed:
        unit = "files" if kind == "batch" else kind
        raise InputError(
            f"{name} has {amount:,} {unit}, over the limit of {allowed:,}. "
            f"Ask for less, or raise UNSPOOL_MAX_{kind.upper()}."
        )
