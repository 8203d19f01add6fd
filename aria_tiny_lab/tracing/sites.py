"""Which modules of a model are watched, and under what labels. Recording and replay must agree on both.

A transformers model is labelled by module name. An engine has other names and shards what is inside attention and
the MLP, so it is labelled by role: "3/norm" is a norm of layer 3. Calls under one label are numbered in order.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from aria_tiny_lab.errors import LabError

LOGITS = "logits"
_ROLES = (("attention", r"attn|attention"), ("mlp", r"mlp|moe|feed_?forward|ffn"))


class Site(NamedTuple):
    label: str
    name: str
    module: nn.Module


def layer_list(model: nn.Module) -> tuple[str, nn.ModuleList]:
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and not re.search(r"vision|visual|audio|\.\d+\.", name)
    ]
    if not lists:
        raise LabError(f"{type(model).__name__} has no list of layers.")
    return max(lists, key=lambda item: len(item[1]))


def _by_name(model: nn.Module) -> Iterator[Site]:
    for name, module in model.named_modules():
        # What is inside routed experts sees tokens in an order of its own, so experts are judged as a whole.
        inside_experts = re.search(r"(^|\.)experts\.|\.\d+\.(.+\.)?\d+(\.|$)", name)
        holds_state = next(itertools.chain(module.parameters(), module.buffers()), None) is not None
        if name and not inside_experts and (holds_state or is_norm(module)):
            yield Site(name, name, module)


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def _roles_in(parent: nn.Module, prefix: str, index: int) -> Iterator[Site]:
    for attribute, child in parent.named_children():
        name, kind = f"{prefix}.{attribute}", type(child).__name__.lower()
        if isinstance(child, nn.Dropout):  # it is often named after the branch that it follows
            continue
        if is_norm(child):
            yield Site(f"{index}/norm", name, child)
        elif "norm" in kind:  # a wrapper around norms and attention
            yield from _roles_in(child, name, index)
        elif role := next((role for role, pattern in _ROLES if re.search(pattern, f"{attribute} {kind}")), None):
            yield Site(f"{index}/{role}", name, child)


def _by_role(model: nn.Module) -> Iterator[Site]:
    path, layers = layer_list(model)
    trunk = path.rpartition(".")[0]
    outside = [(f"{trunk}.{name}".lstrip("."), child) for name, child in model.get_submodule(trunk).named_children()]
    for name, child in outside:
        if "embedding" in type(child).__name__.lower() and hasattr(child, "weight"):
            yield Site("embedding", name, child)
            break
    yield from (Site("norm", name, child) for name, child in outside if is_norm(child))
    for index, layer in enumerate(layers):
        yield from _roles_in(layer, f"{path}.{index}", index)


def find_sites(model: nn.Module, by_role: bool) -> list[Site]:
    return list(_by_role(model) if by_role else _by_name(model))


class Watcher(Protocol):
    def enter(self, site: Site, key: str, floats: list[Tensor]) -> Tensor | None:
        """Sees a call's floating-point arguments. May return a replacement for the first."""

    def leave(self, site: Site, key: str, outputs: list[Tensor]) -> list[Tensor] | None:
        """Sees the tensors that a call returned. May return replacements."""


@contextmanager
def watching(sites: list[Site], watcher: Watcher) -> Iterator[Counter[str]]:
    """Hook the sites, outside any hooks that they have already. Yields the count of calls under each label."""
    calls: Counter[str] = Counter()
    open_keys: list[str] = []

    def before(site: Site, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        open_keys.append(f"{site.label}#{calls[site.label]}")
        calls[site.label] += 1
        values = (kwargs.get("hidden_states"), *args, *(v for k, v in kwargs.items() if k != "hidden_states"))
        floats = [v for v in values if isinstance(v, Tensor) and v.is_floating_point()]
        if (new := watcher.enter(site, open_keys[-1], floats)) is None:
            return None
        args = tuple(new if v is floats[0] else v for v in args)
        return args, {k: new if v is floats[0] else v for k, v in kwargs.items()}

    def after(site: Site, _: nn.Module, args: Any, output: Any) -> Any:
        parts = list(output) if type(output) in (tuple, list) else [output]
        tensors = [part for part in parts if isinstance(part, Tensor)]
        if len(tensors) == 2 and isinstance(tensors[1], nn.Parameter) and tensors[1].shape == tensors[0].shape[-1:]:
            watcher.leave(site, open_keys.pop(), [tensors[0] + tensors[1]])  # a bias left for the caller to add
            return None
        new = watcher.leave(site, open_keys.pop(), tensors)
        if not new:
            return None
        replacements = iter(new)
        parts = [next(replacements) if isinstance(part, Tensor) else part for part in parts]
        return parts[0] if isinstance(output, Tensor) else type(output)(parts)

    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(
                site.module.register_forward_pre_hook(partial(before, site), prepend=True, with_kwargs=True)
            )
            hooks.enter_context(site.module.register_forward_hook(partial(after, site)))
        yield calls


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
