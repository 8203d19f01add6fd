"""LoRA adapters in peft's format: read from a user's folder, or made up with seeded random weights."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import read_text
from aria_tiny_lab.core.models.checkpoint import Config, Model, model_class
from aria_tiny_lab.core.models.parts import layer_list

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CONFIG_BYTES = 2**20
_PREFIX = "base_model.model."
_MATRIX = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_([AB])\.weight")
_TARGETS = re.compile(r"\.\d+\.\w+\.([qkvo]|qkv|gate|up|down|gate_up)_proj$")  # in attention and dense MLPs
_SHARE_OF_OUTPUT = 0.2  # what a random adapter adds, roughly


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    weights: dict[str, Tensor]

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _CONFIG).write_text(json.dumps(self.config))
        save_file(self.weights, folder / _WEIGHTS)
        return folder


def _linear_layers(config: Config) -> dict[str, Model]:
    """Those of the text decoder, without their weights."""
    with torch.device("meta"):
        model = model_class(config)._from_config(config)
    path, layers = layer_list(model)
    return {name: module for name, module in layers.named_modules(prefix=path) if isinstance(module, nn.Linear)}


def random_adapter(config: Config, rank: int, seed: int) -> Adapter | None:
    """None for a model that has none of the usual projections."""
    generator = torch.Generator().manual_seed(seed)
    weights: dict[str, Tensor] = {}
    layers = {name: layer for name, layer in _linear_layers(config).items() if _TARGETS.search(name)}
    for name, layer in layers.items():
        down = torch.randn(rank, layer.in_features, generator=generator) / layer.in_features**0.5
        up = torch.randn(layer.out_features, rank, generator=generator) * _SHARE_OF_OUTPUT / rank**0.5
        weights |= {f"{_PREFIX}{name}.lora_A.weight": down, f"{_PREFIX}{name}.lora_B.weight": up}
    targets = sorted({name.rpartition(".")[2] for name in layers})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets, "bias": "none"}
    return Adapter(settings, weights) if weights else None


def _require_fit(folder: Path, weights: dict[str, Tensor], config: Config) -> None:
    layers = _linear_layers(config)
    for key, tensor in weights.items():
        match = _MATRIX.fullmatch(key)
        if not match or match[1] not in layers:
            raise LabError(f"{folder} holds {key}. Only LoRA on the linear layers of this model's decoder is checked.")
        layer = layers[match[1]]
        width, wanted = (tensor.shape[-1], layer.in_features) if match[2] == "A" else (len(tensor), layer.out_features)
        if width != wanted:
            raise LabError(f"{folder} is for another model: {key} is {width} wide, and its layer {wanted}.")


def read_adapter(path: str | Path, config: Config) -> Adapter:
    folder = Path(path).expanduser()
    if not (folder / _WEIGHTS).is_file():
        raise LabError(f"{folder} has no {_WEIGHTS}. Give the folder that peft saved. Pickles are never loaded.")
    text = read_text(folder / _CONFIG, _CONFIG_BYTES)
    try:
        settings, weights = json.loads(text), load_file(folder / _WEIGHTS)
        if settings["peft_type"] != "LORA" or type(settings["r"]) is not int or not weights:
            raise ValueError(f"it is {settings['peft_type']} of rank {settings['r']}, with {len(weights)} weights")
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise LabError(f"{folder} is not a LoRA adapter ({one_line(error)}).") from error
    _require_fit(folder, weights, config)
    settings.pop("base_model_name_or_path", None)  # it may be a local path, and traces are passed on
    return Adapter(settings, weights)
