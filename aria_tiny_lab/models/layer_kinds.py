"""The kinds of block that a config's layers are built from, read off the model that transformers builds of it.

No setting is interpreted here. However a config spells its pattern of layers, the pattern ends up in the modules.
"""

import re
from typing import NamedTuple

import torch
from torch import nn

from aria_tiny_lab.models.checkpoint import Config, model_class
from aria_tiny_lab.models.parts import is_norm, layer_list

_NUMBER = re.compile(r"\d+")  # of an expert
_NOT_A_TRAIT = re.compile(r"^_|^training$|^store_full_length_kv$")  # the last only marks a layer's position


class Kind(NamedTuple):
    """Blocks are of one kind if they differ in nothing but their sizes and weights."""

    name: str  # for people, as in "Qwen2Attention (sliding_attention)"
    traits: frozenset[str]


def _switches(module: nn.Module) -> set[str]:
    """A module's settings that are not sizes. A window that is None in some layers is one of them."""
    settings = {name: value for name, value in vars(module).items() if not _NOT_A_TRAIT.search(name)}
    return {f"{name}={value}" for name, value in settings.items() if isinstance(value, bool | str | None)}


def _kind(block: nn.Module, layer_type: str | None) -> Kind:
    traits = set()
    for path, module in block.named_modules():
        place = _NUMBER.sub("N", path)
        traits |= {f"{place}:{trait}" for trait in (type(module).__name__, *_switches(module))}
    name = type(block).__name__
    is_attention = "attention" in name.lower()  # it may be told its type only through its mask
    return Kind(f"{name} ({layer_type})" if layer_type and is_attention else name, frozenset(traits))


def kinds_by_layer(config: Config) -> list[set[Kind]]:
    with torch.device("meta"):
        layers = layer_list(model_class(config)._from_config(config))[1]
    types = dict(enumerate(getattr(config.get_text_config(), "layer_types", None) or ()))
    return [
        {_kind(block, types.get(number)) for block in layer.children() if not is_norm(block)}
        for number, layer in enumerate(layers)
    ]


def kinds_of(config: Config) -> set[Kind]:
    return set().union(*kinds_by_layer(config))


def first_of_each_kind(config: Config) -> list[int]:
    """The numbers of the layers that have a kind of block which no earlier layer has."""
    seen: set[Kind] = set()
    numbers = []
    for number, kinds in enumerate(kinds_by_layer(config)):
        if kinds - seen:
            numbers.append(number)
        seen |= kinds
    return numbers
