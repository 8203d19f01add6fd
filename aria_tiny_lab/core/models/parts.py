"""Find the parts of a model: its layers, its norms, and a part of one layer."""

import re

from torch import nn

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Model

# The layers that an engine fuses, each with its parts in the order of their rows.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
}


def first_fused_part(module: str) -> str:
    """The name of the first matrix of the fused layer that `module` is, or is a part of. Any other name is kept."""
    parent, dot, own = module.rpartition(".")
    first = next((parts[0] for fused, parts in FUSED.items() if own in (fused, *parts)), own)
    return parent + dot + first


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def layer_list(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The text decoder's layers, and the name of their list."""
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and not re.search(r"vision|visual|audio|\.\d+\.", name)
    ]
    if not lists:
        raise LabError(f"{type(model).__name__} has no list of layers.")
    return max(lists, key=lambda item: len(item[1]))


class DoesNotApply(Exception):
    """The model has no such part, or in its dtype the change changes nothing."""


class Target:
    """One layer of a model."""

    def __init__(self, model: Model, index: int) -> None:
        self.model = model
        self.layers: Model = layer_list(model)[1]
        self.layer = self.layers[index]

    def part(self, path: str) -> Model:
        try:
            return self.layer.get_submodule(path)
        except AttributeError as error:
            raise DoesNotApply(path) from error

    def name(self, part: nn.Module) -> str:
        return next(name for name, module in self.model.named_modules() if module is part)

    @property
    def norm(self) -> Model:
        """The layer's first norm."""
        return next(module for module in self.layer.modules() if is_norm(module))

    def every(self, kind: type) -> list[Model]:
        return [module for module in self.model.modules() if isinstance(module, kind)]
