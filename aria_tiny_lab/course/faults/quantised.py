"""Quantise a model's matrices in place, soundly or with one of the usual mistakes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.parts import layer_list
from aria_tiny_lab.quantisation.formats import awq
from aria_tiny_lab.quantisation.grid import PER_TENSOR, Grid

INT8, FP8 = Grid("int", 8), Grid("e4m3", 8)
INT4 = Grid("int", 4, (1, 32), symmetric=False)
FP8_TENSOR, FP8_BLOCK = Grid("e4m3", 8, PER_TENSOR), Grid("e4m3", 8, (32, 32))


def matrices(model: Model) -> dict[str, Tensor]:
    """Those that are usually quantised: all in the layers, except the routers'."""
    path, layers = layer_list(model)
    weights = layers.named_parameters(path)
    return {name: weight.data for name, weight in weights if weight.dim() > 1 and not name.endswith("gate.weight")}


def quantise(model: Model, grid: Grid) -> Model:
    for weight in matrices(model).values():
        weight.copy_(grid.quantise(weight.float()).values())
    return model


def shifted_scales(weight: Tensor, grid: Grid) -> Tensor:
    rounded = grid.quantise(weight)
    return rounded._replace(scales=rounded.scales.roll(1, -2)).values()


def transposed_scales(weight: Tensor, grid: Grid) -> Tensor:
    rounded = grid.quantise(weight)
    return rounded._replace(scales=rounded.scales.mT.reshape(rounded.scales.shape)).values()


def first_ranks_scales(weight: Tensor, grid: Grid) -> Tensor:
    """The second half of the rows gets the scales of the first."""
    rounded = grid.quantise(weight)
    first, _ = rounded.scales.chunk(2, -2)
    return rounded._replace(scales=torch.cat([first, first], -2)).values()


def zero_point_off_by_one(weight: Tensor, grid: Grid) -> Tensor:
    rounded = grid.quantise(weight)
    return rounded._replace(zeros=rounded.zeros - 1).values()


def packing_order(weight: Tensor, grid: Grid) -> Tensor:
    rounded = grid.quantise(weight)
    return rounded._replace(codes=rounded.codes.unflatten(-1, (-1, 8))[..., awq.ORDER].flatten(-2)).values()


def one_scale(weight: Tensor, grid: Grid) -> Tensor:
    """As in a fused layer: each half is rounded with a scale of its own, and both are read with the larger."""
    parts = [grid.quantise(part) for part in weight.chunk(2, -2)]
    larger = torch.maximum(parts[0].scales, parts[1].scales)
    return torch.cat([part._replace(scales=larger).values() for part in parts], -2)


def saturation(weight: Tensor, grid: Grid) -> Tensor:
    limit = weight.abs().amax(-1, keepdim=True) / 2
    return grid.quantise(weight.clamp(-limit, limit)).values()


def two_bits_fewer(weight: Tensor, grid: Grid) -> Tensor:
    return Grid(grid.kind, grid.bits - 2, grid.block).quantise(weight).values()


class Mistake(NamedTuple):
    make: Callable[[Tensor, Grid], Tensor]
    grid: Grid
    cause_kind: str


MISTAKES = [
    Mistake(shifted_scales, INT8, "shifted scales"),
    Mistake(shifted_scales, INT4, "shifted scales"),
    Mistake(shifted_scales, FP8, "shifted scales"),
    Mistake(transposed_scales, FP8_BLOCK, "transposed scales"),
    Mistake(first_ranks_scales, INT8, "repeated scales"),
    Mistake(zero_point_off_by_one, INT4, "zero point"),
    Mistake(packing_order, INT4, "packing order"),
    Mistake(one_scale, FP8_TENSOR, "one scale"),
    Mistake(saturation, INT8, "saturation"),
    Mistake(two_bits_fewer, INT8, "too few bits"),
]


def quantise_wrongly(model: Model, mistake: Mistake, name: str) -> Model:
    """Every matrix but that one is sound."""
    weight = matrices(model)[name]
    wrong = mistake.make(weight.float(), mistake.grid)
    quantise(model, mistake.grid)
    weight.copy_(wrong)
    return model
