"""Read a matrix's grid off its values alone, from a few of its blocks."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from aria_tiny_lab.tool.quantisation.grid import (
    FLOATS,
    PER_COLUMN,
    PER_ROW,
    PER_TENSOR,
    Block,
    Blocks,
    Grid,
    OffsetGrid,
)

_GROUPS = (256, 128, 64, 32, 16)
_SQUARES = [(size, size) for size in (128, 64, 32, 16)]
# The largest come first, since every part of a block is on that block's grid too.
_BLOCKS = [PER_TENSOR, *_SQUARES, PER_ROW, PER_COLUMN, *((1, n) for n in _GROUPS), *((n, 1) for n in _GROUPS)]
_SAMPLED_BLOCKS, _SAMPLED_VALUES = 5, 125
_LEAST_VALUES = 16  # in a block
_VALUES_FOR_8_BITS = 32  # fewer bfloat16 values can lie on so fine a grid by chance
_LEAST_TOLERANCE = 2.0**-20  # relative: a few float32 roundings
_ROUNDED_TWICE = 1.15  # eps: half of one each time, and a little for a cast from float16 to bfloat16
_FEW_LEVELS = 16  # up to here, levels can be counted, whether or not they are evenly spaced
_MOST_DOUBT = 0.3  # steps. If a stored value is known less well than this, any value would seem to be on a level
_CODE_SLACK = 0.02  # in bfloat16, a code near 127 is known no better


def _tolerance(samples: Tensor) -> Tensor:
    """For each sample, [samples, 1, 1]. Both a value and its block's largest may have been rounded to 16 bits."""
    tolerance = torch.full((len(samples), 1, 1), _LEAST_TOLERANCE)
    for dtype in (torch.float16, torch.bfloat16):
        tolerance[(samples.to(dtype) == samples).all(-1)] = _ROUNDED_TWICE * torch.finfo(dtype).eps
    return tolerance


def _shares(samples: Tensor) -> Tensor:
    return samples.abs() / samples.abs().amax(-1, keepdim=True)


def _top_codes(samples: Tensor) -> Tensor:
    """For each sample, the least whole code of its largest magnitude that makes all its codes whole, or else 0."""
    most = 255 if samples.shape[-1] >= _VALUES_FOR_8_BITS else 32
    codes = _shares(samples)[:, None] * torch.arange(1, most + 1)[:, None]
    fits = ((codes - codes.round()).abs() <= _tolerance(samples) * codes).all(-1)
    return (fits.int().argmax(-1) + 1) * fits.any(-1)


def _steps_spanned(samples: Tensor) -> Tensor:
    """For each sample, the fewest equal steps from its least value to its greatest that hit every value, or else 0."""
    least, greatest = samples.aminmax(dim=-1, keepdim=True)
    steps = torch.arange(2, 256 if samples.shape[-1] >= _VALUES_FOR_8_BITS else _FEW_LEVELS)[:, None]
    codes = ((samples - least) / (greatest - least))[:, None] * steps
    doubt = _tolerance(samples) * steps * (samples.abs().amax(-1, keepdim=True) / (greatest - least))[:, None]
    fits = (((codes - codes.round()).abs() <= doubt) & (doubt < _MOST_DOUBT)).all(-1)
    return steps[fits.int().argmax(-1), 0] * fits.any(-1)


def _are_scaled_floats(samples: Tensor, kind: str) -> Tensor:
    eps = torch.finfo(FLOATS[kind]).eps
    scaled = _shares(samples)[:, None] * torch.arange(1, 2, eps)[:, None]
    codes = scaled.frexp().mantissa * 2 / eps
    return ((codes - codes.round()).abs() <= _tolerance(samples) * codes).all(-1).any(-1)


def _have_few_levels(samples: Tensor) -> Tensor:
    levels = (samples.sort().values.diff() != 0).sum(-1) + 1
    return (levels > 1) & (levels <= _FEW_LEVELS) & (3 * levels <= 2 * samples.count_nonzero(-1))


def _most(flags: Tensor) -> bool:
    return bool(flags.sum() > len(flags) / 2)


def _int_grid(samples: Tensor, tops: Tensor, block: Block) -> Grid:
    samples, tops = samples[tops > 0], tops[tops > 0]
    spans = (samples.amax(-1) - samples.amin(-1)) / samples.abs().amax(-1) * tops
    bits = min(max(math.ceil(math.log2((1 - _CODE_SLACK) * spans.max().item() + 1)), 2), 8)
    return Grid("int", bits, block, symmetric=bool(tops.max() <= (1 + _CODE_SLACK) * 2 ** (bits - 1)))


def _offset_grid(steps: Tensor, block: Block) -> Grid:
    return OffsetGrid("int", int(steps[steps > 0].median()).bit_length(), block, symmetric=False)


def _grid_of(samples: Tensor, block: Block) -> Grid | None:
    """`samples` is [blocks, values]. Small whole numbers are floats of few bits too, so they are tried first."""
    tops, steps = _top_codes(samples), _steps_spanned(samples)
    if _most((tops > 0) & (tops <= _FEW_LEVELS)):
        return _int_grid(samples, tops, block)
    if _most((steps > 0) & (steps < _FEW_LEVELS)):
        return _offset_grid(steps, block)
    for kind in reversed(FLOATS):
        if _most(_are_scaled_floats(samples, kind) & ~_have_few_levels(samples)):
            return Grid(kind, 8, block)
    if _most(tops > 0):
        return _int_grid(samples, tops, block)
    if _most(steps > 0):
        return _offset_grid(steps, block)
    return Grid("int", 4, block) if _most(_have_few_levels(samples)) else None


def _spread_over(count: int, wanted: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, wanted), dtype=torch.float64).long()


def _samples(matrix: Tensor, block: Block) -> Tensor:
    """[blocks, values], each with its block's extremes."""
    cut = Blocks(matrix.shape, block)
    across = cut.columns // cut.width
    samples = []
    for index in _spread_over(cut.rows // cut.height * across, _SAMPLED_BLOCKS).tolist():
        row, column = index // across * cut.height, index % across * cut.width
        values = matrix[row : row + cut.height, column : column + cut.width].flatten()
        if len(values) > _SAMPLED_VALUES:
            values = torch.cat([values[_spread_over(len(values), _SAMPLED_VALUES)], torch.stack(values.aminmax())])
        samples.append(values)
    return torch.stack(samples).float().cpu()


def _first_matrix(weight: Tensor) -> Tensor:
    """The first of a stack of experts stands for them all."""
    return weight.detach()[(0,) * (weight.dim() - 2)]


def grids_of(weight: Tensor) -> Iterator[Grid]:
    """Those of 8 bits or fewer that its values lie on. In 16 bits, a few coarse groups can pass for one fine one."""
    if weight.dim() < 2 or not weight.numel():
        return
    matrix = _first_matrix(weight)
    for block in _BLOCKS:
        if any(size > max(side, 1) for size, side in zip(block, matrix.shape, strict=True)):
            continue
        samples = _samples(matrix, block)
        if samples.shape[-1] >= _LEAST_VALUES and (grid := _grid_of(samples, block)):
            yield grid


def grids_that_give(weight: Tensor, original: Tensor) -> Iterator[Grid]:
    """In bfloat16, 8-bit levels with an offset cannot be read off the values. Rounding the original finds them."""
    weight, original = (_first_matrix(each)[:_SAMPLED_BLOCKS].float() for each in (weight, original))
    was_changed = original.bfloat16() != weight
    for block in (PER_ROW, *((1, size) for size in _GROUPS)):
        grid = OffsetGrid("int", 8, block, symmetric=False)
        if _most((grid.quantise(original).values().bfloat16() == weight)[was_changed]):
            yield grid


def _corners(weights: list[Tensor], length: int) -> Tensor:
    """The start of the first row and of the first column of each, [2 * weights, length]."""
    matrices = [matrix for weight in weights for matrix in (_first_matrix(weight), _first_matrix(weight).T)]
    return torch.stack([matrix[0, :length].float().cpu() for matrix in matrices])


def any_on_a_grid(tensors: Iterable[Tensor]) -> bool:
    """Quick where none is, since every recording asks: a look at all their corners picks those worth a search."""
    weights = [tensor for tensor in tensors if tensor.dim() > 1 and min(tensor.shape[-2:]) >= _VALUES_FOR_8_BITS]
    if not weights:
        return False
    long, short = _corners(weights, _VALUES_FOR_8_BITS), _corners(weights, _LEAST_VALUES)
    likely = (_top_codes(long) > 0) | (_top_codes(short) > 0) | _are_scaled_floats(short, "e4m3")
    likely |= _have_few_levels(long) | (_steps_spanned(long) > 0)
    return any(any(grids_of(weights[index // 2])) for index in likely.nonzero().flatten().tolist())
