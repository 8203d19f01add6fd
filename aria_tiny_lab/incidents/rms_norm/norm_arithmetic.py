"""RMSNorm with every rounding decision as a field. One setting of the fields is a hypothesis about a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from aria_tiny_lab.core.casts import Rounding, to_bfloat16

Plain = Callable[[Tensor, Tensor, float], Tensor]  # kernel(x, weight, eps)


class Accumulation(StrEnum):
    FLOAT32 = "float32"
    SEQUENCE = "bfloat16 in sequence"
    TREE = "bfloat16 in a tree"


class Eps(StrEnum):
    INSIDE = "inside the root"
    OUTSIDE = "outside the root"
    ABSENT = "absent"


def add_up(terms: Tensor, accumulation: Accumulation) -> Tensor:
    """Sum float32 terms over the last axis, keeping it."""
    if accumulation == Accumulation.FLOAT32:
        return terms.sum(-1, keepdim=True)
    terms = terms.bfloat16()
    if accumulation == Accumulation.SEQUENCE:
        total = torch.zeros_like(terms[..., :1])
        for term in terms.split(1, -1):
            total += term
        return total.float()
    while terms.shape[-1] > 1:
        terms = torch.nn.functional.pad(terms, (0, terms.shape[-1] % 2))
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms.float()


@dataclass(frozen=True)
class Arithmetic:
    rounding: Rounding = Rounding.NEAREST_EVEN
    roundings: int = 1  # 1: cast(x·r·w); 2: cast(cast(x·r)·w)
    accumulation: Accumulation = Accumulation.FLOAT32
    rounds_variance: bool = False
    rounds_reciprocal: bool = False
    eps: Eps = Eps.INSIDE
    normalises_rounded_sum: bool = True  # fused add only: is the sum cast before it is normalised?

    def reciprocal_rms(self, x: Tensor, eps: float) -> Tensor:
        variance = add_up(x * x, self.accumulation) / x.shape[-1]
        if self.rounds_variance:
            variance = to_bfloat16(variance).float()
        inside, outside = (eps * (self.eps == place) for place in (Eps.INSIDE, Eps.OUTSIDE))
        reciprocal = 1 / ((variance + inside).sqrt() + outside)
        return to_bfloat16(reciprocal).float() if self.rounds_reciprocal else reciprocal

    def weigh_and_cast(self, normed: Tensor, weight: Tensor) -> Tensor:
        if self.roundings == 2:
            normed = to_bfloat16(normed, self.rounding).float()
        return to_bfloat16(normed * weight.float(), self.rounding)

    def __call__(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.float()
        return self.weigh_and_cast(x * self.reciprocal_rms(x, eps), weight)

    def fused_add(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x.float() + residual.float()
        residual = to_bfloat16(total, self.rounding)
        return self(residual if self.normalises_rounded_sum else total, weight, eps), residual


NATIVE = Arithmetic()
TRANSFORMERS = Arithmetic(roundings=2)
