"""Look for a fault in each stretch of tokens. A mean over the whole run would drown one that is only in a few."""

from collections.abc import Iterator
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from aria_tiny_lab.diagnosis import thresholds as t

Gain = TypeVar("Gain", float, Tensor)


def _means(values: Tensor, length: int) -> Tensor:
    """Of every stretch of that length."""
    totals = F.pad(values.double().cumsum(0), (1, 0))
    return (totals[length:] - totals[:-length]) / length


def _lengths(tokens: int, shortest: int) -> Iterator[int]:
    length = shortest
    while length < tokens:
        yield length
        length *= 2


def _worst(excesses: dict[int, Tensor], tokens: int) -> Tensor | None:
    """A mask of the stretch that is furthest beyond its limit, if any is. `excesses` are by length."""
    length = max(excesses, key=lambda each: excesses[each].max().item(), default=None)
    if length is None or not excesses[length].max() > 1:
        return None
    start = int(excesses[length].argmax())
    mask = torch.zeros(tokens, dtype=torch.bool, device=excesses[length].device)
    mask[start : start + length] = True
    return mask


def too_large(errors: Tensor, floors: Tensor) -> Tensor | None:
    """Each argument has a value for each token, request by request."""
    squares = (errors / (t.STRETCH_TOO_LARGE * floors)).square()
    if not (squares > 1).any():
        return None
    return _worst({n: _means(squares, n) for n in _lengths(len(errors), t.FEW_TOKENS)}, len(errors))


def harmless_gain(baseline_gain: Gain, eps: float) -> Gain:
    """What any number of tokens may lean by."""
    return t.ROUNDED_CONSTANT * eps + t.BASELINE_GAIN * abs(baseline_gain)


def _gain_limits(baseline_gains: Tensor, chance: Tensor, eps: float, length: int) -> Tensor:
    """For each stretch of that length. `chance` is how far rounding can take each single token's gain."""
    return harmless_gain(_means(baseline_gains, length), eps) + (_means(chance.square(), length) / length).sqrt()


def leaning(gains: Tensor, baseline_gains: Tensor, chance: Tensor, eps: float) -> Tensor | None:
    excesses = {
        length: _means(gains, length).abs() / _gain_limits(baseline_gains, chance, eps, length)
        for length in _lengths(len(gains), 1)
    }
    return _worst(excesses, len(gains))
