"""Reading and writing the configs of Triton's models."""

import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from unspool.common.devices import Device

PUBLIC_MODELS = (
    "reconstruct",
    "compress",
    "decompress",
    "image_to_tensor",
    "tiff_to_tensor",
    "video_frames",
    "inspect",
)


def source_repository() -> Path:
    """A wheel carries the repository inside the package; a checkout has it beside the package."""
    package = Path(__file__).parents[2]
    inside = package / "model_repository"
    return inside if inside.is_dir() else package.parent / "model_repository"


def read_config(name: str, device: Device) -> Any:
    """The config of one of our own models."""
    return read_folder_config(source_repository() / name, device)


def read_folder_config(folder: Path, device: Device) -> Any:
    """The config that Triton would take from a model's folder. It is empty if there is none that can be read."""
    paths = [path for path in (folder / "configs" / f"{device}.pbtxt", folder / "config.pbtxt") if path.is_file()]
    if not paths:
        return ModelConfig()
    try:
        # A newer Triton knows fields that tritonclient does not.
        return text_format.Parse(paths[0].read_text("utf-8-sig", "replace"), ModelConfig(), allow_unknown_field=True)
    except text_format.ParseError:
        return ModelConfig()  # Triton will say what is wrong with it.


def config_text(config: Any) -> str:
    """With each tensor, mapping and parameter on one line."""
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    blocks = r"^( *)(input|output|input_map|output_map|parameters|instance_group) \{\n.*?^\1\}"
    return re.sub(blocks, lambda block: re.sub(r"\n *", " ", block[0]), text, flags=re.MULTILINE | re.DOTALL)


def write_config(folder: Path, config: Any) -> None:
    (folder / "config.pbtxt").write_text(config_text(config), "utf-8")
