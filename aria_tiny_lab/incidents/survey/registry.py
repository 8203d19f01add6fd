"""The architectures that both a release of vLLM and transformers implement. vLLM's registry is read, never imported."""

import ast
from dataclasses import dataclass
from pathlib import Path

from aria_tiny_lab.errors import LabError, one_line

TEXT, VISION = "text", "vision-language"
_FILE = "model_executor/models/registry.py"
_TABLES = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
_ALIASES = ("gpt-sw3", "shieldgemma2")  # transformers' further names for gpt2 and gemma3


@dataclass(frozen=True)
class Architecture:
    name: str  # transformers' model type
    class_name: str  # as vLLM's registry spells it
    kind: str


def registered_classes(vllm_folder: Path) -> list[str]:
    try:
        module = ast.parse((vllm_folder / _FILE).read_bytes())
    except (OSError, SyntaxError) as error:
        raise LabError(f"Cannot read vLLM's registry: {one_line(error)}") from error
    names = []
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(table)], ast.Dict(keys)) | ast.AnnAssign(ast.Name(table), _, ast.Dict(keys)):
                if table in _TABLES:
                    names += [str(key.value) for key in keys if isinstance(key, ast.Constant)]
    if not names:
        raise LabError(f"{vllm_folder / _FILE} has none of the tables {', '.join(_TABLES)}.")
    return names


def shared_architectures(vllm_folder: Path) -> list[Architecture]:
    """One for each of transformers' model types, the text ones first."""
    from transformers.models.auto import modeling_auto as auto

    registered = registered_classes(vllm_folder)
    whatever_the_case = {name.lower(): name for name in registered}  # the two spell "MoE" differently
    tables = {TEXT: auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, VISION: auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    found = {}
    for kind, table in tables.items():
        for model_type, name in table.items():
            is_listed_twice = kind == TEXT and (model_type in tables[VISION] or f"{model_type}_text" in table)
            if name.lower() in whatever_the_case and not is_listed_twice and model_type not in _ALIASES:
                spelt = name if name in registered else whatever_the_case[name.lower()]
                found[model_type] = Architecture(model_type, spelt, kind)
    return list(found.values())
