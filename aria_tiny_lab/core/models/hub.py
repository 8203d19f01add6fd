"""Fetching from the Hugging Face hub: configs, tokenizers and safetensors only, never code or pickles.

Files are asked for by name, as transformers does. A mirror may serve them and yet fail to list them.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import cache_dir
from aria_tiny_lab.core.progress import phase

DONOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DONOR_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # the book's claims were measured on these weights
_DONOR_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
MODELOPT_SETTINGS = "hf_quant_config.json"  # ModelOpt up to 0.29 describes its quantisation here
MISTRAL_CONFIG, _MISTRAL_WEIGHTS = "params.json", "consolidated.safetensors"
POOLING_MODULES = "modules.json"  # sentence-transformers' file, by which vLLM takes a decoder for an embedding model
_BESIDE_THE_CONFIG = (MODELOPT_SETTINGS, MISTRAL_CONFIG, POOLING_MODULES)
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
    return sorted(set(folder.glob("*.safetensors")) - set(mistral_files(folder)))


def text_files(folder: Path) -> list[Path]:
    """Those that say how text is read and written: the tokenizer, the chat template and the sampling defaults."""
    return [folder / name for name in _OPTIONAL_FILES if name != _INDEX and (folder / name).exists()]


def mistral_files(folder: Path) -> list[Path]:
    """A second copy of the weights, under Mistral's own names. vLLM prefers it, and transformers cannot read it."""
    return sorted(folder.glob("consolidated*.safetensors"))


def _download(repo: str, revision: str | None, name: str) -> Path:
    return Path(hf_hub_download(repo, name, revision=revision, etag_timeout=10))


def _download_if_there(repo: str, revision: str, name: str) -> None:
    """Only a 404 means that there is no such file. After any other failure, the model might run without a part."""
    known_absent = cache_dir("absent") / f"{revision}-{name}"  # a mirror's 404 leaves no mark in the hub's own cache
    if try_to_load_from_cache(repo, name, revision=revision) is not None:  # the file, or that mark
        return
    try:
        _download(repo, revision, name)
    except RemoteEntryNotFoundError:
        known_absent.touch()
    except LocalEntryNotFoundError as error:
        is_plain_404 = _status(error) == HTTPStatus.NOT_FOUND
        if is_plain_404:
            known_absent.touch()
        if not (known_absent.exists() or constants.is_offline_mode()):
            raise


def _status(error: BaseException) -> int | None:
    """Of the hub's answer, if there was one."""
    for each in (error, error.__cause__):
        if isinstance(each, HfHubHTTPError):
            return each.response.status_code
    return None


def _download_those_there(repo: str, revision: str, names: tuple[str, ...]) -> None:
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(partial(_download_if_there, repo, revision), names))


def _download_mistral_weights(repo: str, folder: Path) -> None:
    index = folder / f"{_MISTRAL_WEIGHTS}.index.json"
    _download_those_there(repo, folder.name, (_MISTRAL_WEIGHTS, index.name))
    for name in _shard_names(index) if index.exists() else []:
        _download(repo, folder.name, name)


def _download_checkpoint(repo: str, weights: bool, for_vllm: bool, tokenizer: bool) -> Path:
    folder = _download(repo, _DONOR_REVISION if repo == DONOR else None, "config.json").parent
    revision = folder.name  # the config's commit, so that all the files belong together
    if repo != DONOR:
        _download_those_there(repo, revision, _BESIDE_THE_CONFIG + (_OPTIONAL_FILES if weights or tokenizer else ()))
    elif tokenizer:
        _download_those_there(repo, revision, _DONOR_FILES[:-1])
    if not weights:
        return folder
    required = _shard_names(folder / _INDEX) if (folder / _INDEX).exists() else [_WEIGHTS]
    for name in _DONOR_FILES if repo == DONOR else required:
        _download(repo, revision, name)
    if for_vllm and (folder / MISTRAL_CONFIG).exists():
        _download_mistral_weights(repo, folder)
    return folder


def _is_outage(error: Exception) -> bool:
    status = _status(error)
    if status is None:
        return isinstance(error, LocalEntryNotFoundError) and not constants.is_offline_mode()
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS


def fetch(repo: str, weights: bool = True, for_vllm: bool = False, tokenizer: bool = False) -> Path:
    """The folder that holds `repo`, or only its config. With no network, huggingface_hub answers from its cache.

    `for_vllm` adds the weights that vLLM would load in place of transformers'. `tokenizer` adds that to a config.
    """
    try:
        with phase(f"Fetching {repo}"):
            return _download_checkpoint(repo, weights, for_vllm, tokenizer)
    except Exception as error:  # the hub client raises its own errors, httpx's and the system's
        reason = one_line(error.__cause__ or error, 200)
        if repo == DONOR:
            advice = "The stand-ins are made from it. Check the network, or set HF_ENDPOINT to a mirror."
        elif _is_outage(error):
            advice = "The hub failed or could not be reached. Try again, or set HF_HUB_OFFLINE=1 to use only the cache."
        else:
            advice = "Give a folder, or the id of a model with safetensors weights. A gated one needs `hf auth login`."
        raise LabError(f"Cannot get the model {repo!r} from the hub ({reason}). {advice}") from error
