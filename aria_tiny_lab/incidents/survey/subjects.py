"""The config that stands for each architecture: a committed one, or else transformers' defaults for its class."""

import json
import tomllib
from pathlib import Path
from typing import Any

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.incidents.survey.findings import CONFIGS
from aria_tiny_lab.incidents.survey.registry import Architecture

Fields = dict[str, Any]

_FOR_VLLM = "engine_args"
_ADDITIONS: dict[str, Fields] = tomllib.loads((CONFIGS / "additions.toml").read_text("utf-8"))


def _merged(fields: Fields, additions: Fields) -> Fields:
    merged = dict(fields)
    for name, value in additions.items():
        is_table = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = _merged(fields[name], value) if is_table else value
    return merged


def _defaults(architecture: Architecture) -> Fields:
    from transformers import AutoConfig

    additions = {name: value for name, value in _ADDITIONS.get(architecture.name, {}).items() if name != _FOR_VLLM}
    try:
        config = AutoConfig.for_model(architecture.name, **json.loads(json.dumps(additions)))
    except Exception as error:
        raise LabError(f"transformers has no default config for it: {one_line(error)}") from error
    return _merged(json.loads(config.to_json_string(use_diff=False)), additions)


def _fields(architecture: Architecture) -> Fields:
    committed = CONFIGS / architecture.name / "config.json"
    if committed.is_file():
        return dict(json.loads(committed.read_bytes()))
    return _defaults(architecture) | {"architectures": [architecture.class_name]}


def config_folder(architecture: Architecture, scratch: Path, changes: Fields | None = None) -> Path:
    """`changes` are to the language model's config."""
    fields = _fields(architecture)
    if changes:
        fields = _merged(fields, {"text_config": changes} if "text_config" in fields else changes)
    folder = scratch / architecture.name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields, indent=1))
    return folder


def engine_args_for(architecture: Architecture) -> Fields:
    """Those without which vLLM does not start it."""
    return dict(_ADDITIONS.get(architecture.name, {}).get(_FOR_VLLM, {}))
