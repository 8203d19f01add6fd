"""A model's limits, which are its clamps, soft caps and windows: whether each one binds, and how to make it bind.

An engine that ignores a limit is right as long as nothing reaches that limit. So a limit counts as exercised only if
the reference gives another output when it is switched off.

Random weights give activations of about 1, and a published clamp is at 7 or 8, so a tiny model's weights are enlarged.
The limit itself is never lowered: an engine may have the published value written in, and would then be blamed for a
model that nobody serves.
"""

import copy
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from aria_tiny_lab.core.models.checkpoint import Config, Model, model_class
from aria_tiny_lab.core.models.lengths import WINDOWS
from aria_tiny_lab.core.models.parts import is_norm, layer_list
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.core.progress import quiet_transformers

LOGITS = "logits"
_CAP = re.compile(r"(^|_)(clip|clamp|soft_?cap(ping)?|logit_cap|limits?)(_|$)")
_LOOSER = 2**20  # for a cap. It is a power of two, so that a soft cap's division and product are exact
_TIGHTER = 2**-10
_TOKENS = 48  # the last ones are compared, since a window changes only those past it

# A limit binds if it changes a block's output by this many of the dtype's eps, and by _LEAST_CHANGE in any dtype. A
# shrunken block's noise floor is about one eps in 16 bits, and 1e-6 in float32.
_BINDING_EPS, _LEAST_CHANGE = 8, 1e-3

Gains = dict[str, float]  # by a parameter's name

_PROBE_TOKENS = 40  # as in the shortest workload
_MARGIN = 2  # since a check runs on other tokens than these
_STEP, _MOST_STEPS = 1.5, 12  # at most 130 times in all, which float16 still holds
_LAST_PRODUCT = re.compile(r"\.(o_proj|out_proj|down_proj|dense|c_proj|fc2|w2)(\.weight)?$")
_ROUTER = re.compile(r"(\.|_)(gate|router)\.")


def _is_finite_and_positive(value: object) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf  # type: ignore[operator]


@dataclass(frozen=True)
class Limit:
    path: tuple[str, ...]  # from the language model's config
    value: Any  # a number, or a list of them

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def is_window(self) -> bool:
        return self.name in WINDOWS

    def times(self, factor: float) -> Any:
        def scaled(number: Any) -> Any:
            if not _is_finite_and_positive(number):  # in a list, 0 stands for a layer with no limit
                return number
            return math.ceil(number * factor) if self.is_window else number * factor

        if self.name == "time_step_limit":  # a floor and a ceiling, so loosening moves them apart
            return type(self.value)([self.value[0] / factor, self.value[1] * factor])
        return list(map(scaled, self.value)) if isinstance(self.value, list | tuple) else scaled(self.value)


def _named_limits(fields: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[Limit]:
    for name, value in fields.items():
        numbers = value if isinstance(value, list | tuple) else [value]
        is_limit = type(value) is int if name in WINDOWS else _CAP.search(name)
        if isinstance(value, dict) and name in ("attn_config", "ffn_config"):
            yield from _named_limits(value, (*path, name))
        elif is_limit and any(map(_is_finite_and_positive, numbers)):
            yield Limit((*path, name), value)


def limits_of(config: Config) -> list[Limit]:
    return list(_named_limits(config.get_text_config().to_dict()))


def _holder(config: Config, limit: Limit) -> Config:
    holder = config.get_text_config()
    for name in limit.path[:-1]:
        holder = getattr(holder, name)
    return holder


def _numbers_in_modules(config: Config) -> dict[tuple[str, str], object]:
    """What the modules copy from the config as they are built, by the module's name and the attribute's."""
    with torch.device("meta"):
        model = model_class(config)._from_config(config)
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | list | tuple)
    }


@contextmanager
def _moved(model: Model, limit: Limit, factor: float) -> Iterator[None]:
    """While it is open, the model is as if it had been built with the limit at that multiple of its value."""
    other = copy.deepcopy(model.config)
    before = _numbers_in_modules(other)
    _holder(other, limit).__dict__[limit.name] = limit.times(factor)
    with ExitStack() as stack:
        stack.enter_context(patch.dict(vars(_holder(model.config, limit)), {limit.name: limit.times(factor)}))
        for (path, name), value in _numbers_in_modules(other).items():
            if value != before.get((path, name)):
                stack.enter_context(patch.dict(vars(model.get_submodule(path)), {name: value}))
        yield


def _blocks(model: Model) -> dict[str, nn.Module]:
    path, layers = layer_list(model)
    return {
        f"{path}.{number}.{name}": block
        for number, layer in enumerate(layers)
        for name, block in layer.named_children()
        if not is_norm(block)
    }


def _relative_change(before: Any, after: Any) -> float:
    """Of the first tensor in a block's output, over its last tokens."""
    firsts = [next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)) for output in (before, after)]
    old, new = (tensor.flatten(0, -2)[-_TOKENS:] for tensor in firsts)
    return (torch.dist(old.double(), new.double()) / old.double().norm()).nan_to_num(0).item()


class Probe:
    """Runs a model on some tokens, and then again with one limit moved. Attention must be eager, to apply a soft cap.

    In the second run each block hands on its output from the first, so a change shows only where it arises.
    """

    def __init__(self, model: Model, ids: Tensor) -> None:
        self.model, self.ids = model, ids.to(model.get_input_embeddings().weight.device)
        self._outputs: dict[tuple[str, int], Any] = {}  # by the block's name and the number of the call
        self._logits = self._run(self._keep)

    def _keep(self, call: tuple[str, int], output: Any) -> None:
        self._outputs[call] = tree_map_only(Tensor, torch.clone, output)

    def _run(self, observe: Callable[[tuple[str, int], Any], Any]) -> Tensor:
        calls: Counter[str] = Counter()

        def hook(name: str, _: nn.Module, args: tuple, output: Any) -> Any:
            calls[name] += 1
            return observe((name, calls[name]), output)

        with ExitStack() as hooks, torch.no_grad(), quiet_transformers():
            for name, block in _blocks(self.model).items():
                hooks.enter_context(block.register_forward_hook(partial(hook, name)))
            return self.model(input_ids=self.ids, use_cache=False, return_dict=True).logits[:, -_TOKENS:].clone()

    def _changes(self, limit: Limit, factor: float) -> dict[str, float]:
        changes: dict[str, float] = {}

        def compare(call: tuple[str, int], output: Any) -> Any:
            changes[call[0]] = max(changes.get(call[0], 0), _relative_change(self._outputs[call], output))
            return tree_map_only(Tensor, torch.clone, self._outputs[call])

        with quiet_transformers(), _moved(self.model, limit, factor):
            try:
                logits = self._run(compare)
            except (RuntimeError, IndexError):
                if not limit.is_window:
                    raise
                return {LOGITS: math.inf}  # the window is also the size of a weight, so no engine can ignore it
        return changes | {LOGITS: _relative_change(self._logits, logits)}

    def effect(self, limit: Limit) -> float:
        """The largest relative change in a block's output, or in the logits, when the limit is switched off."""
        factor = math.ceil(self.ids.shape[1] / limit.value) if limit.is_window else _LOOSER
        return max(self._changes(limit, factor).values())

    def blocks_with(self, limit: Limit) -> list[str]:
        """Those that apply it, or LOGITS. There are none for a setting that the model never reads."""
        return [name for name, change in self._changes(limit, _TIGHTER).items() if change > _LEAST_CHANGE]


def binding_change(dtype: torch.dtype) -> float:
    """The least effect of a limit whose absence a run in that dtype would show."""
    return max(_BINDING_EPS * torch.finfo(dtype).eps, _LEAST_CHANGE)


def idle_limits(model: Model, sequences: list[Tensor], dtype: torch.dtype) -> list[Limit]:
    """The limits that the model applies and that bind on none of the sequences, each of which is [1, tokens]."""
    idle, least = limits_of(model.config), max(binding_change(dtype), binding_change(model.dtype))
    for ids in sequences:
        if within_reach := [limit for limit in idle if not limit.is_window or limit.value < ids.shape[1]]:
            probe = Probe(model, ids)
            idle = [limit for limit in idle if limit not in within_reach or probe.effect(limit) < least]
    if idle and sequences:
        probe = Probe(model, sequences[0])
        return [limit for limit in idle if probe.blocks_with(limit)]
    return idle


@torch.no_grad()
def apply_gains(model: Model, gains: Gains) -> None:
    for name, gain in gains.items():
        model.get_parameter(name).mul_(gain)


def _one_step(model: Model, limit: Limit, blocks: list[str]) -> Gains:
    """A block's last product shrinks as its other weights grow, so that it does not drown the residual stream."""
    head, step = model.get_output_embeddings().weight, {}
    for name, parameter in model.named_parameters():
        is_inside = any(name.startswith(f"{block}.") for block in blocks)
        is_factor = parameter.dim() > 1 or "norm" in name
        is_other_router = _ROUTER.search(name) and "router" not in limit.name
        if is_inside and is_factor and not is_other_router:
            step[name] = 1 / _STEP if _LAST_PRODUCT.search(name) else _STEP
        elif parameter is head and LOGITS in blocks:
            step[name] = _STEP
    return step


def make_limits_bind(model: Model, dtype: torch.dtype) -> Gains:
    """In place, for a run in `dtype`. Returns what it changed, which is nothing if every limit binds already."""
    caps = [limit for limit in limits_of(model.config) if not limit.is_window]
    if not caps:
        return {}
    model.set_attn_implementation("eager")
    ids, gains = random_tokens(model.config.get_text_config().vocab_size, 1, _PROBE_TOKENS), Gains()
    plain = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for limit in caps:
        step = _one_step(model, limit, Probe(model, ids).blocks_with(limit))
        for _ in range(_MOST_STEPS if step else 0):
            if Probe(model, ids).effect(limit) >= _MARGIN * binding_change(dtype):
                break
            apply_gains(model, step)
            gains |= {name: gains.get(name, 1) * gain for name, gain in step.items()}
    for name in gains:  # in one product each, so that the gains alone give the same bits again
        model.get_parameter(name).data.copy_(plain[name])
    apply_gains(model, gains)
    return gains
