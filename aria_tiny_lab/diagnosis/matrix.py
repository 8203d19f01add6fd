"""One quantised matrix beside its original: how far it is, and how far its grid says that it should be."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.quantisation.grid import PER_ROW, PER_TENSOR, Blocks, Grid, Quantised

_TINY = 1e-30


class Misfit(NamedTuple):
    error: float  # relative to the original
    expected: float
    worst_steps: float  # of any one value
    worst_row: float  # its error over its expected error
    systematic: float  # over the expected error

    @property
    def ratio(self) -> float:
        return self.error / self.expected

    def is_out_of_line(self, to_nearest: bool) -> bool:
        """`to_nearest` says that the rest of the model was rounded so, which leaves no room for a stray value."""
        within = self.ratio <= t.CALIBRATED_ERROR and self.worst_row <= t.CALIBRATED_ROW_ERROR  # false for NaN
        has_stray = to_nearest and self.worst_steps > t.STRAY_STEPS
        return not within or has_stray or self.systematic > systematic_limit(to_nearest)


def systematic_limit(to_nearest: bool) -> float:
    return t.NEAREST_SYSTEMATIC_ERROR if to_nearest else t.SYSTEMATIC_ERROR


def storage_eps(values: Tensor) -> float:
    """Of the narrowest float that holds them, whichever holds them now."""
    sample = values.flatten()[:: values.numel() // 1024 + 1]
    holding = [dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(sample.to(dtype).to(sample), sample)]
    return torch.finfo(holding[0] if holding else torch.float32).eps


@dataclass
class Matrix:
    """Tensors are float32, [..., rows, columns]."""

    name: str
    original: Tensor
    own: Tensor
    grid: Grid

    @cached_property
    def rounded(self) -> Quantised:
        return self.grid.quantise(self.original)

    @cached_property
    def error(self) -> Tensor:
        return self.own - self.original

    @cached_property
    def _storage_steps(self) -> Tensor:
        return storage_eps(self.own) * self.original.abs()

    @cached_property
    def _nearest_error(self) -> Tensor:
        return self.rounded.values() - self.original

    @cached_property
    def expected_squares(self) -> Tensor:
        return self._nearest_error.square() + (t.ONE_CAST * self._storage_steps).square()

    @cached_property
    def blocks(self) -> Blocks:
        """Those that a fit gives a gain each. Under one scale they are rows, since a fused layer has several parts."""
        return Blocks(self.own.shape, PER_ROW if self.grid.block == PER_TENSOR else self.grid.block)

    @cached_property
    def counts(self) -> Tensor:
        return self.blocks.sum(torch.ones_like(self.own))

    def gains(self, error: Tensor) -> Tensor:
        """Each block's error along its original."""
        return self.blocks.sum(error * self.original) / self.blocks.sum(self.original.square()).clamp_min(_TINY)

    def _systematic(self, error: Tensor) -> float:
        """The size of what a gain or an offset in each block explains, less the share that chance would give them."""
        along = self.gains(error) * self.blocks.sum(error * self.original)
        offset = self.blocks.sum(error).square() / self.counts
        by_chance = 2 * self.blocks.sum(error.square()) / self.counts
        return (along + offset - by_chance).sum().clamp_min(0).sqrt().item()

    def misfit(self) -> Misfit:
        size = vector_norm(self.original).item() + _TINY
        expected_rows = self.expected_squares.sum(-1)
        expected = expected_rows.sum().sqrt().item() + _TINY
        rows = self.error.square().sum(-1)
        steps = self.grid.steps(self.rounded) + 2 * self._storage_steps
        return Misfit(
            error=rows.sum().sqrt().item() / size,
            expected=expected / size,
            worst_steps=(self.error.abs() / steps.clamp_min(_TINY)).max().item(),
            worst_row=(rows / expected_rows.clamp_min(expected_rows.median() + _TINY)).max().sqrt().item(),
            systematic=(self._systematic(self.error) - self._systematic(self._nearest_error)) / expected,
        )
