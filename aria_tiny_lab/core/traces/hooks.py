"""Watch what goes into and comes out of a model's sites, and perhaps replace it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.traces.sites import Site

Arguments = tuple[object, ...]
Keywords = dict[str, object]


class Watcher(Protocol):
    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> Tensor | None:
        """Sees a call's floating-point arguments. May return a replacement for the first."""

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> list[Tensor] | None:
        """Sees the tensors that a call returned. May return replacements."""


def _leaves_bias_to_caller(outputs: list[Tensor]) -> bool:
    if len(outputs) != 2:
        return False
    return isinstance(outputs[1], nn.Parameter) and outputs[1].shape == outputs[0].shape[-1:]


class _Hooks:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.calls: Counter[str] = Counter()

    def before(self, site: Site, _: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
        others = [value for name, value in kwargs.items() if name != "hidden_states"]
        values = [kwargs.get("hidden_states"), *args, *others]
        inputs = [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
        replacement = self.watcher.enter(site, self.calls[site.label], inputs)
        if replacement is None:
            return None

        def replaced(value: object) -> object:
            return replacement if value is inputs[0] else value

        return tuple(map(replaced, args)), {name: replaced(value) for name, value in kwargs.items()}

    def after(self, site: Site, _: nn.Module, args: Arguments, output: Tensor | tuple | list) -> object:
        call = self.calls[site.label]
        self.calls[site.label] += 1
        parts = list(output) if type(output) in (tuple, list) else [output]
        outputs = [part for part in parts if isinstance(part, Tensor)]
        if _leaves_bias_to_caller(outputs):
            self.watcher.leave(site, call, [outputs[0] + outputs[1]])
            return None
        replacements = self.watcher.leave(site, call, outputs)
        if not replacements:
            return None
        if isinstance(output, Tensor):
            return replacements[0]
        remaining = iter(replacements)
        return type(output)(next(remaining) if isinstance(part, Tensor) else part for part in parts)


@contextmanager
def watching(model: nn.Module, sites: list[Site], watcher: Watcher) -> Iterator[Counter[str]]:
    """Hook the sites, outside any hooks that they have already. Yields the count of calls under each label."""
    hooks = _Hooks(watcher)
    with ExitStack() as handles:
        for site in sites:
            module = model.get_submodule(site.module)
            before, after = partial(hooks.before, site), partial(hooks.after, site)
            handles.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            handles.enter_context(module.register_forward_hook(after))
        yield hooks.calls


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients, with every module's own mode put back afterwards."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
