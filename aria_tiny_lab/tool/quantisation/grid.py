"""The values that a quantised tensor can take, and plain rounding to them.

Tensors are [..., rows, columns], where a row is an output channel of a weight or a token of an activation.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aria_tiny_lab.core.errors import LabError

Block = tuple[int, int]  # the rows and columns that share a scale; 0 means all of them
PER_TENSOR, PER_ROW, PER_COLUMN = (0, 0), (1, 0), (0, 1)
FLOATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_LEAST_SCALE = 1e-30


class Blocks:
    """Cuts tensors of one shape into blocks. Those at the edges may be smaller."""

    def __init__(self, shape: torch.Size, block: Block) -> None:
        self.rows, self.columns = shape[-2:]
        self.height = min(block[0] or self.rows, self.rows)
        self.width = min(block[1] or self.columns, self.columns)

    def _cut(self, values: Tensor) -> Tensor:
        padding = (0, -self.columns % self.width, 0, -self.rows % self.height)
        padded = F.pad(values, padding) if any(padding) else values
        return padded.unflatten(-1, (-1, self.width)).unflatten(-3, (-1, self.height))

    def sum(self, values: Tensor) -> Tensor:
        return self._cut(values).sum((-3, -1))

    def max(self, values: Tensor) -> Tensor:
        """Of each block, and at least 0, which every grid holds."""
        return self._cut(values).amax((-3, -1)).clamp_min(0)

    def spread(self, per_block: Tensor) -> Tensor:
        """Each block's number, at each of its values."""
        *stack, rows, columns = per_block.shape
        whole = per_block[..., None, :, None].expand(*stack, rows, self.height, columns, self.width)
        return whole.reshape(*stack, rows * self.height, -1)[..., : self.rows, : self.columns]


class Quantised(NamedTuple):
    """A value is (code - zero) * scale. There is a scale and a zero for each block."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    blocks: Blocks

    def values(self) -> Tensor:
        return (self.codes - self.blocks.spread(self.zeros)) * self.blocks.spread(self.scales)


@dataclass(frozen=True)
class Grid:
    kind: str  # "int", or one of FLOATS
    bits: int
    block: Block = PER_ROW
    symmetric: bool = True
    top: float | None = None  # the code of a symmetric block's largest magnitude, if it is not the largest code

    @property
    def number_format(self) -> str:
        return {"int": f"int{self.bits}", "e4m3": "fp8", "e5m2": "fp8 (e5m2)"}[self.kind]

    def __str__(self) -> str:
        rows, columns = self.block
        sharing = f"in groups of {rows * columns}" if 1 in self.block else f"in blocks of {rows} x {columns}"
        named = {PER_TENSOR: "per tensor", PER_ROW: "per channel", PER_COLUMN: "per column"}
        return f"{self.number_format} {named.get(self.block, sharing)}"

    @property
    def largest_code(self) -> float:
        return 2 ** (self.bits - 1) - 1 if self.kind == "int" else torch.finfo(FLOATS[self.kind]).max

    def nearest_code(self, scaled: Tensor) -> Tensor:
        if self.kind == "int":
            return scaled.round().clamp(-self.largest_code - 1, self.largest_code)
        return scaled.clamp(-self.largest_code, self.largest_code).to(FLOATS[self.kind]).to(scaled.dtype)

    def quantise(self, values: Tensor) -> Quantised:
        """Round to nearest, with scales that just cover each block."""
        blocks = Blocks(values.shape, self.block)
        if self.symmetric:
            scales = (blocks.max(values.abs()) / (self.top or self.largest_code)).clamp_min(_LEAST_SCALE)
            zeros = torch.zeros_like(scales)
        else:
            below = blocks.max(-values)
            scales = ((blocks.max(values) + below) / (2**self.bits - 1)).clamp_min(_LEAST_SCALE)
            zeros = (below / scales).round() - 2 ** (self.bits - 1)
        codes = self.nearest_code(values / blocks.spread(scales) + blocks.spread(zeros))
        return Quantised(codes, scales, zeros, blocks)

    def steps(self, rounded: Quantised) -> Tensor:
        """The distance between neighbouring levels, at each value."""
        scales = rounded.blocks.spread(rounded.scales)
        if self.kind == "int":
            return scales
        limits = torch.finfo(FLOATS[self.kind])
        return scales * limits.eps * rounded.codes.abs().clamp_min(limits.smallest_normal)


@dataclass(frozen=True)
class OffsetGrid(Grid):
    """Its levels run from each block's least value to its greatest, so zero need not be one of them."""

    def quantise(self, values: Tensor) -> Quantised:
        blocks, shift = Blocks(values.shape, self.block), values.abs().max()
        least, greatest = shift - blocks.max(shift - values), blocks.max(values + shift) - shift
        scales = ((greatest - least) / (2**self.bits - 1)).clamp_min(_LEAST_SCALE)
        zeros = -least / scales - 2 ** (self.bits - 1)
        codes = self.nearest_code(values / blocks.spread(scales) + blocks.spread(zeros))
        return Quantised(codes, scales, zeros, blocks)


FP8_PER_TENSOR = Grid("e4m3", 8, PER_TENSOR)


def named_grid(name: object) -> Grid:
    """From a user's "int4" or "fp8"."""
    if name == "fp8":
        return Grid("e4m3", 8)
    if isinstance(name, str) and re.fullmatch("int[2-8]", name):
        return Grid("int", int(name[-1]))
    raise LabError(f"quantised must be True, False, 'fp8', or one of 'int2' to 'int8', and not {name!r}.")
