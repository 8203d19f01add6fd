"""One quantised matrix beside its original: how far off it is, how far its grid allows, and what went wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.findings import Finding, logic_bug, precision_defect
from aria_tiny_lab.tool.quantisation.grid import PER_ROW, PER_TENSOR, Blocks, Grid, Quantised

_TINY = 1e-30

_PACK = 8  # codes in a word, at 4 bits; the orders of 8-bit codes repeat within it
_SHIFTS = (1, -1, 2, -2)
Ranges = dict[str, float]  # the largest magnitude of each other matrix of the same block, which an engine may fuse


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


def _packing_order(matrix: Matrix) -> Finding | None:
    for axis, along in ((-1, "columns"), (-2, "rows")):
        if matrix.own.shape[axis] % _PACK:
            continue
        own, original = (each.movedim(axis, -1).reshape(-1, _PACK).sign() for each in (matrix.own, matrix.original))
        correlations, order = (own.T @ original / own.abs().sum(0)[:, None]).max(-1)
        is_moved = sorted(order.tolist()) == list(range(_PACK)) != order.tolist()
        if is_moved and correlations.min() > t.MOVED_COLUMN:
            sentence = f"a wrong packing order: each {_PACK} {along} come in the order {order.tolist()}."
            return logic_bug("packing order", sentence)
    return None


def misplaced(scales: Tensor) -> Iterator[tuple[Finding, Tensor]]:
    """The ways in which the right scales can land on the wrong blocks."""
    for shift in _SHIFTS:
        for axis, unit in ((-2, "row"), (-1, "group"), (None, "place")):
            sentence = f"shifted scales: each is {abs(shift)} {unit}{'s' * (abs(shift) > 1)} from where it belongs."
            moved = scales.roll(shift) if axis is None else scales.roll(shift, axis)
            yield logic_bug("shifted scales", sentence, shift=shift), moved
    transposed = logic_bug("transposed scales", "transposed scales: they are read with rows and groups swapped.")
    yield transposed, scales.mT.reshape(scales.shape)
    yield transposed, scales.reshape(scales.mT.shape).mT
    for shards in range(2, t.MAX_SHARDS + 1):
        for axis in (-2, -1):
            if scales.shape[axis] % shards == 0:
                sentence = f"repeated scales: each of {shards} shards has those of the first."
                repeated = torch.cat([scales.chunk(shards, axis)[0]] * shards, axis)
                yield logic_bug("repeated scales", sentence, shards=shards), repeated


def _wrong_scales(matrix: Matrix, gains: Tensor, at_fault: Tensor, siblings: Ranges) -> Finding:
    low, high = (gain.item() for gain in gains[at_fault].aminmax())
    typical, logs = gains[at_fault].median().item(), gains.abs().log()

    def explains(predicted: Tensor) -> bool:
        return bool((logs - predicted.log())[at_fault].abs().mean() < t.SAME_SCALES * logs[at_fault].abs().mean())

    scales = matrix.rounded.scales
    if scales.shape == gains.shape:
        for cause, moved in misplaced(scales):
            if explains(moved / scales):
                return cause
    if not explains(torch.tensor(abs(typical))):
        sentence = f"wrong scales: they are from {low:.3g} to {high:.3g} times what they should be."
        return logic_bug("wrong scales", sentence, smallest=low, largest=high)
    if matrix.grid.block == PER_TENSOR:
        wrong_rows = at_fault[..., 0]
        largest = matrix.own[wrong_rows].abs().max().item()
        if not wrong_rows.all():
            siblings = {"its other rows": matrix.original[~wrong_rows].abs().max().item()} | siblings
        for name, theirs in siblings.items():
            if abs(largest - theirs) <= t.SAME_RANGE * theirs:
                sentence = f"a fused layer given one scale: it has that of {name}, {typical:.3g} times its own."
                return logic_bug("one scale", sentence, factor=typical)
    return logic_bug("wrong scales", f"wrong scales: {typical:.3g} times what they should be.", factor=typical)


def _fits(matrix: Matrix, at_fault: Tensor, siblings: Ranges) -> Iterator[tuple[Finding, Tensor]]:
    """Each cause, with the error that is left once it has been undone."""
    blocks, original, own = matrix.blocks, matrix.original, matrix.own
    gains = 1 + matrix.gains(matrix.error)
    left = (own - blocks.spread(gains) * original) / blocks.spread(gains.abs().clamp_min(1))
    yield _wrong_scales(matrix, gains, at_fault, siblings), left

    offsets = blocks.sum(matrix.error) / matrix.counts
    steps = (offsets / matrix.rounded.scales)[at_fault].abs().median().item()
    sentence = f"a wrong zero point: whole blocks are moved, typically by {steps:.2g} times their scale."
    yield logic_bug("zero point", sentence, steps=steps), matrix.error - blocks.spread(offsets)

    clamped = original.clamp(-blocks.spread(blocks.max(-own)), blocks.spread(blocks.max(own)))
    reach = (blocks.max(own.abs()) / blocks.max(original.abs()))[at_fault].median().item()
    sentence = f"saturation: large weights are clipped, typically at {reach:.0%} of their block's largest."
    yield precision_defect("saturation", sentence, reach=reach), own - clamped


def _best_fit(matrix: Matrix, siblings: Ranges) -> Finding | None:
    squares, expected = matrix.blocks.sum(matrix.error.square()), matrix.blocks.sum(matrix.expected_squares)
    at_fault = squares > t.BLOCK_AT_FAULT**2 * expected
    if not at_fault.any():
        at_fault = squares > 0
    fits = _fits(matrix, at_fault, siblings)
    sizes = [(matrix.blocks.sum(left.square())[at_fault].sum().item(), cause) for cause, left in fits]
    least, cause = min(sizes, key=lambda fit: fit[0])
    total, allowed = squares[at_fault].sum().item(), expected[at_fault].sum().item()
    return cause if least - allowed <= t.EXCESS_LEFT * (total - allowed) else None


def _coarser(matrix: Matrix, found: Grid | None) -> Finding | None:
    """It is a sound rounding, but to another grid than it should be."""
    if found is None or found == matrix.grid or replace(matrix, grid=found).misfit().is_out_of_line(to_nearest=False):
        return None
    if found.block == PER_TENSOR and (matrix.grid.block == PER_TENSOR or found.bits == matrix.grid.bits):
        sentence = f"one scale for all of it, as when a fused layer is given one scale: it keeps {found}."
        return precision_defect("one scale", sentence, bits=found.bits)
    if (found.bits, found.block) == (matrix.grid.bits, matrix.grid.block):
        return None
    return precision_defect("too few bits", f"too few bits: it is {found}.", bits=found.bits)


def matrix_cause(matrix: Matrix, found: Grid | None, siblings: Ranges) -> Finding:
    """`found` is the grid that its own values lie on."""
    if not matrix.own.isfinite().all():
        return logic_bug("other weights", "other weights: some are NaN or infinite.")
    if not matrix.own.any():
        return logic_bug("other weights", "other weights: it is zero, as if it was never loaded.")
    cause = _packing_order(matrix) or _best_fit(matrix, siblings) or _coarser(matrix, found)
    return cause or logic_bug("other weights", "other weights: they differ, and not as rounding would.")
