"""What the client's calls return besides arrays."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np


def detail(default: Any = None) -> Any:
    return field(default=default, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Reconstruction:
    image: np.ndarray  # H,W,C float32 in 0..1
    bits_per_pixel: float


@dataclass(frozen=True)
class FileInfo:
    shape: tuple[
        int, ...
    ]  # H,W,C; H,W for a .nic file made from such an array; T,H,W,3 for a clip; P,H,W,C for a stack
    dtype: np.dtype
    # What the leading bands are: "gray", "rgb", "cmyk", "lab" or "data". A server of version 0.1.0 does not say.
    colour: str | None = detail()
    alpha: int | None = detail()  # its band
    premultiplied: bool = detail(False)
    nodata: int | None = detail()  # of a .nic file
    has_metadata: bool = detail(False)  # of a .nic file: its source's georeferencing, ICC profile and so on


@dataclass(frozen=True)
class Status:
    ready: bool
    triton_version: str
    models: tuple[str, ...]  # Unspool's public models that can be called, then those that `predict` can call


def file_infos(outputs: dict[str, np.ndarray]) -> list[FileInfo]:
    """From the outputs of the `inspect` model."""
    infos = []
    for values in zip(*(rows.tolist() for rows in outputs.values()), strict=True):
        row = dict(zip(outputs, values, strict=True))
        details: dict[str, Any] = {}
        (rank,) = row["rank"]
        if "colour" in row:
            (alpha,), (nodata,) = row["alpha"], row["nodata"]
            details = {flag: bool(*row[flag]) for flag in ("premultiplied", "has_metadata")} | {
                "colour": text(row["colour"]),
                "alpha": None if alpha < 0 else alpha,
                "nodata": None if math.isnan(nodata) else int(nodata),
            }
        shape = row["frames"] + row["shape"] if rank == 4 else row["shape"][:rank]
        infos.append(FileInfo(tuple(shape), np.dtype(text(row["dtype"])), **details))
    return infos


def text(row: Any) -> str:
    return bytes(row).rstrip(b"\0").decode()
