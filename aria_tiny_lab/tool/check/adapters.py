"""LoRA adapters in peft's format: read from a user's folder, or made up with seeded random weights."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import read_text
from aria_tiny_lab.core.models.adapter_keys import (
    EMBEDDING,
    LINEAR,
    OWN_COPY,
    PREFIX,
    adaptable,
    meant_modules,
    parse_key,
)
from aria_tiny_lab.core.models.checkpoint import Config, Model, model_class
from aria_tiny_lab.core.models.parts import FUSED

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CONFIG_BYTES = 2**20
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


def _without_weights(config: Config) -> Model:
    with torch.device("meta"):
        return model_class(config)._from_config(config)


def _shapes(layer: Model, rank: int) -> dict[str, tuple[int, ...]]:
    """Of each tensor that an adapter on this layer may have."""
    rows, columns = layer.weight.shape
    if isinstance(layer, nn.Embedding):
        return {EMBEDDING[0]: (rank, rows), EMBEDDING[1]: (columns, rank), OWN_COPY: (rows, columns)}
    return {LINEAR[0]: (rank, columns), LINEAR[1]: (rows, rank), OWN_COPY: (rows, columns)}


def _random_on(layers: Mapping[str, Model], rank: int, seed: int) -> Adapter | None:
    generator = torch.Generator().manual_seed(seed)
    weights: dict[str, Tensor] = {}
    for name, layer in layers.items():
        shapes = _shapes(layer, rank)
        first, second = EMBEDDING if isinstance(layer, nn.Embedding) else LINEAR
        down = torch.randn(shapes[first], generator=generator) / layer.weight.shape[1] ** 0.5
        up = torch.randn(shapes[second], generator=generator) * _SHARE_OF_OUTPUT / rank**0.5
        weights |= {f"{PREFIX}{name}.{first}": down, f"{PREFIX}{name}.{second}": up}
    targets = sorted({name.rpartition(".")[2] for name in layers})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets, "bias": "none"}
    return Adapter(settings, weights) if weights else None


def random_adapter(config: Config, rank: int, seed: int, targets: Collection[str] = ()) -> Adapter | None:
    """On the usual projections, or on `targets` as either library names them. None for a model that has none."""
    named = {part for target in targets for part in (target, *FUSED.get(target, ()))}
    layers = adaptable(_without_weights(config))
    chosen = [name for name in layers if (name.rpartition(".")[2] in named if named else _TARGETS.search(name))]
    return _random_on({name: layers[name] for name in chosen}, rank, seed)


def random_like(adapter: Adapter, config: Config, rank: int, seed: int) -> Adapter | None:
    """On the same modules under the same names, so that it shows no fault where the given adapter has no weights."""
    model = _without_weights(config)
    modules = meant_modules(model, list(adapter.weights))
    layers = {parsed.module: model.get_submodule(modules[key]) for key in modules if (parsed := parse_key(key))}
    return _random_on(layers, rank, seed)


def _rank(part: str, tensor: Tensor) -> int:
    """An adapter may give each module a rank of its own."""
    return tensor.shape[0 if part in (LINEAR[0], EMBEDDING[0]) else 1] if tensor.dim() == 2 else 0


def _require_fit(folder: Path, weights: dict[str, Tensor], config: Config) -> None:
    model = _without_weights(config)
    modules = meant_modules(model, list(weights))
    for key, tensor in weights.items():
        parsed = parse_key(key)
        if parsed and parsed.is_in_a_tower and modules:
            continue
        if not parsed or key not in modules:
            where = "this model's embedding, its head and the linear layers of its decoder"
            raise LabError(f"{folder} holds {key}. Only LoRA on {where} is checked.")
        wanted = _shapes(model.get_submodule(modules[key]), _rank(parsed.part, tensor)).get(parsed.part)
        if tensor.shape != wanted:
            raise LabError(f"{folder} is for another model: {key} has the shape {tuple(tensor.shape)}, not {wanted}.")
        pair = next((pair for pair in (LINEAR, EMBEDDING) if parsed.part in pair), ())
        for missing in {key.removesuffix(parsed.part) + part for part in pair} - weights.keys():
            raise LabError(f"{folder} is damaged: it lacks {missing}.")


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
