"""The architectures that both a release of vLLM and transformers implement, and the config that stands for each.

vLLM's registry is read, and never imported. The config is a stored one, or else transformers' defaults for the class.
"""

import ast
import json
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import DATA

CONFIGS = DATA / "survey"  # the one store of configs, with a folder for each model type
TEXT, VISION = "text", "vision-language"
_FILE = "model_executor/models/registry.py"
_MULTIMODAL, _CAUSAL = "_MULTIMODAL_MODELS", "ForCausalLM"
_TABLES = ("_TEXT_GENERATION_MODELS", _MULTIMODAL, "_TRANSFORMERS_SUPPORTED_MODELS")
_ALIASES = ("gpt-sw3", "shieldgemma2")  # transformers' further names for gpt2 and gemma3

Fields = dict[str, Any]

_FOR_VLLM = "engine_args"
_ADDITIONS: dict[str, Fields] = tomllib.loads((CONFIGS / "additions.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Architecture:
    name: str  # transformers' model type
    class_name: str = ""  # as vLLM's registry spells it
    kind: str = TEXT


def stored_config(name: str) -> Fields:
    """`name` is a model type, which has its optional features on, or a variant of one, such as "llama/plain"."""
    file = CONFIGS / name / "config.json"
    if not file.is_file():
        variant = name.partition("/")[2]
        known = sorted(
            path.relative_to(CONFIGS).parts[0] for path in CONFIGS.glob(str(Path("*", variant, "config.json")))
        )
        raise LabError(f"There is no stand-in {name.partition('/')[0]!r}. Use one of {', '.join(known)}.")
    return dict(json.loads(file.read_bytes()))


def stored_types() -> list[str]:
    return sorted(path.parent.name for path in CONFIGS.glob("*/config.json"))


def registered_classes(vllm_folder: Path) -> dict[str, str]:
    """Each with the name of its table."""
    try:
        module = ast.parse((vllm_folder / _FILE).read_bytes())
    except (OSError, SyntaxError) as error:
        raise LabError(f"Cannot read vLLM's registry: {one_line(error)}") from error
    classes: dict[str, str] = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(table)], ast.Dict(keys)) | ast.AnnAssign(ast.Name(table), _, ast.Dict(keys)):
                if table in _TABLES:
                    classes |= {str(key.value): table for key in keys if isinstance(key, ast.Constant)}
    if not classes:
        raise LabError(f"{vllm_folder / _FILE} has none of the tables {', '.join(_TABLES)}.")
    return classes


def _registered_as(model_type: str, class_name: str, registered: Collection[str]) -> str | None:
    """transformers runs some types with another's class, and their checkpoints still name their own."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    own_name = CONFIG_MAPPING_NAMES[model_type].removesuffix("Config") + _CAUSAL
    names = [own_name, class_name] if class_name.endswith(_CAUSAL) else [class_name]
    whatever_the_case = {name.lower(): name for name in registered}  # the two spell "MoE" differently
    for name in names:
        if name in registered:
            return name
        if name.lower() in whatever_the_case:
            return whatever_the_case[name.lower()]
    return None


def shared_architectures(vllm_folder: Path) -> list[Architecture]:
    """One for each of transformers' model types, the text ones first."""
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as seeing,
    )

    registered = registered_classes(vllm_folder)
    text_only = [name for name, table in registered.items() if table != _MULTIMODAL]
    wrappers = {*seeing, *(name.removesuffix("_text") for name in causal if name.endswith("_text"))}
    text = {model_type: name for model_type, name in causal.items() if model_type not in wrappers}
    found = []
    for kind, classes, among in ((TEXT, text, text_only), (VISION, seeing, list(registered))):
        for model_type, class_name in classes.items():
            if model_type not in _ALIASES and (name := _registered_as(model_type, class_name, among)):
                found.append(Architecture(model_type, name, kind))
    return found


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
    if architecture.name.partition("/")[0] in stored_types():
        return stored_config(architecture.name)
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
