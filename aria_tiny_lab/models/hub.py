"""Fetching from the Hugging Face hub: configs, tokenizers and safetensors only, never code or pickles.

Files are asked for by name, as transformers does. A mirror may serve them and yet fail to list them.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from aria_tiny_lab.errors import LabError, one_line

DONOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DONOR_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # the book's claims were measured on these weights
_DONOR_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OPTIONAL_FILES = (
    _INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)

constants.HF_HUB_DISABLE_TELEMETRY = True


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LabError(f"{index} is damaged ({one_line(error)}). Fetch the checkpoint again.") from error


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that a checkpoint should have, whether or not they are there."""
    if (folder / _INDEX).exists():
        return [folder / name for name in _shard_names(folder / _INDEX)]
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    return sorted(folder.glob("*.safetensors"))


def _download(repo: str, revision: str | None, name: str) -> Path:
    return Path(hf_hub_download(repo, name, revision=revision, etag_timeout=10))


def _download_if_there(repo: str, revision: str, name: str) -> None:
    with suppress(EntryNotFoundError):
        _download(repo, revision, name)


def _download_checkpoint(repo: str, weights: bool) -> Path:
    folder = _download(repo, _DONOR_REVISION if repo == DONOR else None, "config.json").parent
    if not weights:
        return folder
    revision = folder.name  # the config's commit, so that all the files belong together
    required = list(_DONOR_FILES)
    if repo != DONOR:
        with ThreadPoolExecutor(len(_OPTIONAL_FILES)) as pool:
            list(pool.map(partial(_download_if_there, repo, revision), _OPTIONAL_FILES))
        required = _shard_names(folder / _INDEX) if (folder / _INDEX).exists() else [_WEIGHTS]
    for name in required:
        _download(repo, revision, name)
    return folder


def fetch(repo: str, weights: bool = True) -> Path:
    """The folder that holds `repo`, or only its config. With no network, huggingface_hub answers from its cache."""
    try:
        return _download_checkpoint(repo, weights)
    except Exception as error:  # the hub client raises its own errors, httpx's and the system's
        reason = one_line(error.__cause__ or error, 200)
        if repo == DONOR:
            advice = "The stand-ins are made from it. Check the network, or set HF_ENDPOINT to a mirror."
        else:
            advice = "Give a folder, or the id of a model with safetensors weights. A gated one needs `hf auth login`."
        raise LabError(f"Cannot get the model {repo!r} from the hub ({reason}). {advice}") from error
