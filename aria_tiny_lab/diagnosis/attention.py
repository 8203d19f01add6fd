"""The reference's attention at a fault, kept so that it can be run again with one thing changed."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis.inside import attention_output
from aria_tiny_lab.diagnosis.point import Point
from aria_tiny_lab.diagnosis.replay import Pass, Replay

_FUNCTION = "eager_attention_forward"
_LOG_FACTORS = (-4.0, 4.0)  # a scale is searched for from 1/55 to 55 times the right one
_GRID_POINTS, _REFINEMENTS = 9, 11


@dataclass
class Attention:
    function: Callable[..., tuple[Tensor, ...]]
    module: torch.nn.Module
    tensors: tuple[Tensor, ...]  # queries, keys and values as [batch, heads, tokens, head_dim], then the mask
    options: dict[str, object]
    candidate: Tensor  # its output, [batch, tokens, width]

    @torch.no_grad()
    def with_scale(self, factor: float) -> Tensor:
        query, *others = self.tensors
        return self.function(self.module, query * factor, *others, **self.options)[0].flatten(2)

    @torch.no_grad()
    def with_tiled_kv_heads(self) -> Tensor | None:
        """KV heads repeated as 0, 1, 0, 1, where the weights expect 0, 0, 1, 1."""
        query, key, value, *others = self.tensors
        groups = query.shape[1] // key.shape[1]
        if groups == 1 or not hasattr(self.module, "num_key_value_groups"):
            return None
        key, value = key.repeat(1, groups, 1, 1), value.repeat(1, groups, 1, 1)
        with patch.object(self.module, "num_key_value_groups", 1):
            return self.function(self.module, query, key, value, *others, **self.options)[0].flatten(2)

    def best_scale(self, misfit: Callable[[Tensor], float]) -> float:
        """The factor whose output has the least misfit: from a grid, and then by halving the step."""
        low, high = _LOG_FACTORS
        misfits = {x: misfit(self.with_scale(math.exp(x))) for x in torch.linspace(low, high, _GRID_POINTS).tolist()}
        step = (high - low) / (_GRID_POINTS - 1)
        for _ in range(_REFINEMENTS):
            best, step = min(misfits, key=misfits.__getitem__), step / 2
            misfits |= {x: misfit(self.with_scale(math.exp(x))) for x in (best - step, best + step)}
        return math.exp(min(misfits, key=misfits.__getitem__))


def attention_at(replay: Replay, point: Point) -> Attention | None:
    """None unless the point is the output of an attention that goes through transformers' usual function."""
    module = dict(replay.reference.named_modules()).get(point.place)
    source = sys.modules[type(module).__module__]
    if module is None or not hasattr(source, _FUNCTION) or "attention" not in type(module).__name__.lower():
        return None
    function, calls = getattr(source, _FUNCTION), []

    def keep_call(caller: torch.nn.Module, *tensors: Tensor, **options: object) -> tuple[Tensor, ...]:
        if caller is module:
            calls.append((tensors, options))
        return function(caller, *tensors, **options)

    with patch.object(source, _FUNCTION, keep_call):
        replay.until(Pass.EXACT, point)
    if len(calls) != 1:
        return None
    attention = Attention(function, module, *calls[0], point.candidate)
    shape = attention.with_scale(1).shape
    candidate = point.candidate if point.forced else attention_output(replay.trace, point, shape[-1])
    if candidate is None or candidate.shape != shape:
        return None
    attention.candidate = candidate.to(point.candidate.device)
    return attention
