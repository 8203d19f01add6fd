"""Fetching from the Hugging Face hub: configs, tokenizers and safetensors only, never code or pickles."""

import json
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from aria_tiny_lab.errors import LabError, one_line

CONFIG = ["config.json"]
TOKENIZER = ["tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt"]
EVERYTHING = ["*.json", "model*.safetensors", "*.model", "*.jinja", *TOKENIZER]

constants.HF_HUB_DISABLE_TELEMETRY = True


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that a checkpoint should have, whether or not they are there."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        single = folder / "model.safetensors"
        return [single] if single.exists() else sorted(folder.glob("*.safetensors"))
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LabError(f"{index} is damaged ({one_line(error)}). Fetch the checkpoint again.") from error


def fetch(repo: str, patterns: list[str]) -> Path:
    """The folder that holds these files of `repo`. With no network, huggingface_hub answers from its cache."""
    try:
        return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"], etag_timeout=10))
    except Exception as error:  # the hub client raises its own errors, httpx's and the system's
        raise LabError(
            f"Cannot get the model {repo!r}: it is no folder, and the hub did not serve it ({one_line(error, 160)}). "
            "Use tiny-aria, tiny-mixtral, a folder or a hub id; a gated model needs `hf auth login`."
        ) from error
