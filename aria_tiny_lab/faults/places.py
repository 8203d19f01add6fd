"""Find the parts of a transformers model that faults go into. A fault that needs a part it lacks does not apply."""

from typing import Any

from torch import nn

from aria_tiny_lab.tracing.sites import is_norm, layer_list


class DoesNotApply(Exception):
    """The model has no such part, or in its dtype the change changes nothing."""


class Target:
    """One layer of a model."""

    def __init__(self, model: Any, index: int) -> None:
        self.model = model
        self.layers: Any = layer_list(model)[1]
        self.layer = self.layers[index]

    def part(self, path: str) -> Any:
        try:
            return self.layer.get_submodule(path)
        except AttributeError as error:
            raise DoesNotApply(path) from error

    def name(self, part: nn.Module) -> str:
        return next(name for name, module in self.model.named_modules() if module is part)

    @property
    def norm(self) -> Any:
        """The layer's first norm."""
        return next(module for module in self.layer.modules() if is_norm(module))

    def every(self, kind: type) -> list[Any]:
        return [module for module in self.model.modules() if isinstance(module, kind)]
