"""The repositories of one running server: the built one, and links to the user's other models."""

import math
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import DataType
from tritonclient.utils import triton_to_np_dtype

from unspool.common.devices import Device
from unspool.common.errors import InputError, SetupError
from unspool.serving.launcher.configs import read_folder_config
from unspool.serving.launcher.extra_models import ExtraModels
from unspool.serving.launcher.processes import child

# Triton's GPU pool holds tensors on their way from one model to another.
SMALLEST_POOL = 64_000_000
CODEC_POOL = 604_000_000  # 50 megapixels in FP32 in `reconstruct`, or the sheets of several callers of `synthesis`
LARGE_IMAGES_POOL = 1_810_000_000  # three such images, for an ensemble that was written by hand
LARGEST_WAITING_BYTES = 512_000_000


class ServedModels:
    def __init__(self, scratch: Path, device: Device, build_arguments: list[str], extra: Sequence[Path]) -> None:
        self.built, self.linked = scratch / "models", scratch / "extra"
        self.device, self.build_arguments, self.extra_repositories = device, build_arguments, extra
        self.extra = ExtraModels(extra, device)
        self.version: object = None
        self.complaint = ""

    def update(self) -> None:
        self.extra = ExtraModels(self.extra_repositories, self.device)
        if (version := self.extra.version()) != self.version:
            self.version = version
            self.build()
        self.extra.link_into(self.linked)

    def follow(self) -> None:
        """Update under a Triton that polls. A model that is broken, or half copied, must not stop the others."""
        try:
            self.update()
        except (InputError, SetupError, OSError) as error:
            if str(error) != self.complaint:
                print(f"The extra models were not updated: {error}", file=sys.stderr, flush=True)
            self.complaint = str(error)
        else:
            self.complaint = ""

    def build(self) -> None:
        command = [sys.executable, "-m", "unspool", "build", f"--output={self.built}", *self.build_arguments]
        command += [f"--extra-models={folder}" for folder in self.extra_repositories]
        # Triton reloads models one at a time, so other weights could meet the old engine.
        command += [f"--checkpoint={copy}" for copy in sorted(self.built.glob("*/1/codec"))[:1]]
        # In a process of its own, so that this one holds no GPU memory while it waits.
        with child(command, {}, patience=1, stdout=subprocess.DEVNULL) as builder:
            if builder.wait():
                raise SetupError("The models could not be built, for the reason above.")

    def pool_size(self) -> int:
        built = {folder.name: read_folder_config(folder, self.device) for folder in self.built.glob("[!.]*")}
        own = {config.backend for name, config in built.items() if name not in self.extra.added}
        networks = [network_pool(built[name]) for name in self.extra.added if built[name].backend == "tensorrt"]
        by_hand = LARGE_IMAGES_POOL * bool(self.extra.others)
        return max(SMALLEST_POOL, CODEC_POOL * ("tensorrt" in own), by_hand, *networks)


def network_pool(config: Any) -> int:
    """For one batch that the network is running, and the samples that are made for it meanwhile."""

    def sample_bytes(tensor: Any) -> int:
        dtype = triton_to_np_dtype(DataType.Name(tensor.data_type).removeprefix("TYPE_"))
        return abs(math.prod(tensor.dims)) * np.dtype(dtype).itemsize

    sample, batch = sum(map(sample_bytes, [*config.input, *config.output])), max(config.max_batch_size, 1)
    return SMALLEST_POOL + sample * (batch + min(batch, LARGEST_WAITING_BYTES // sample))
