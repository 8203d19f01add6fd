"""What the keys in a LoRA adapter's file mean, and which module of a model each is meant for."""

import re
from typing import NamedTuple

from torch import nn

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import layer_list

PREFIX = "base_model.model."
OWN_COPY = "base_layer.weight"  # peft saves the whole embedding or head beside an adapter on it
LINEAR, EMBEDDING = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")

_KEY = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.({'|'.join(map(re.escape, (OWN_COPY, *LINEAR, *EMBEDDING)))})")
_IN_A_LAYER = re.compile(r"\.\d+\..+")
_TOWER = re.compile(r"vision|visual|audio|projector|connector")


class AdapterKey(NamedTuple):
    module: str  # as the trainer named it
    part: str

    @property
    def is_in_a_tower(self) -> bool:
        return bool(_TOWER.search(self.module))


def parse_key(key: str) -> AdapterKey | None:
    match = _KEY.fullmatch(key)
    return AdapterKey(*match.groups()) if match else None


def adaptable(model: Model) -> dict[str, Model]:
    """The embedding, the linear layers of the text decoder, and the head."""
    path = layer_list(model)[0]
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {
        name: module
        for name, module in model.named_modules()
        if module in ends or (name.startswith(f"{path}.") and isinstance(module, nn.Linear))
    }


def _own_part(name: str) -> str:
    match = _IN_A_LAYER.search(name)
    return match[0] if match else name.rpartition(".")[2]


def meant_modules(model: Model, keys: list[str]) -> dict[str, str]:
    """The model's name for the module of each key. Those of a tower, and those that fit no module, are left out.

    A trainer may have held the decoder under another name, as when it loaded only the text half of the model.
    """
    names = {_own_part(name): name for name in adaptable(model)}
    parsed = {key: each for key in keys if (each := parse_key(key)) and not each.is_in_a_tower}
    return {key: names[part] for key, each in parsed.items() if (part := _own_part(each.module)) in names}
