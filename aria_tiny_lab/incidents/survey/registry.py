"""The architectures that both a release of vLLM and transformers implement. vLLM's registry is read, never imported."""

import ast
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from aria_tiny_lab.errors import LabError, one_line

TEXT, VISION = "text", "vision-language"
_FILE = "model_executor/models/registry.py"
_MULTIMODAL, _CAUSAL = "_MULTIMODAL_MODELS", "ForCausalLM"
_TABLES = ("_TEXT_GENERATION_MODELS", _MULTIMODAL, "_TRANSFORMERS_SUPPORTED_MODELS")
_ALIASES = ("gpt-sw3", "shieldgemma2")  # transformers' further names for gpt2 and gemma3


@dataclass(frozen=True)
class Architecture:
    name: str  # transformers' model type
    class_name: str  # as vLLM's registry spells it
    kind: str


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
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as seeing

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
