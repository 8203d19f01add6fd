"""Quantise a model's matrices in place, soundly or with one of the usual mistakes."""

from functools import partial

import torch
from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import layer_list
from aria_tiny_lab.course.faults.fault import PRECISION, InWeights
from aria_tiny_lab.tool.quantisation.formats import AWQ_ORDER
from aria_tiny_lab.tool.quantisation.grid import PER_TENSOR, Grid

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
    return rounded._replace(codes=rounded.codes.unflatten(-1, (-1, 8))[..., AWQ_ORDER].flatten(-2)).values()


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


_NEIGHBOURS_SCALE = partial(
    InWeights, name="Each row has its neighbour's scale", make=shifted_scales, cause_kind="shifted scales"
)
FAULTS = [
    _NEIGHBOURS_SCALE(grid=INT8, tell="Each row is a multiple of the right one."),
    _NEIGHBOURS_SCALE(grid=INT4),
    _NEIGHBOURS_SCALE(grid=FP8),
    InWeights(name="The scales are transposed", make=transposed_scales, grid=FP8_BLOCK, cause_kind="transposed scales"),
    InWeights(
        name="Each rank has the first one's scales", make=first_ranks_scales, grid=INT8, cause_kind="repeated scales"
    ),
    InWeights(
        name="The zero point is off by one",
        tell="Every error has the same sign.",
        make=zero_point_off_by_one,
        grid=INT4,
        cause_kind="zero point",
    ),
    InWeights(
        name="The codes are unpacked in another order", make=packing_order, grid=INT4, cause_kind="packing order"
    ),
    InWeights(name="A fused layer has one scale", make=one_scale, grid=FP8_TENSOR, cause_kind="one scale"),
    InWeights(
        name="Large weights are clipped",
        tell="Only the largest weights are off, and toward zero.",
        verdict=PRECISION,
        make=saturation,
        grid=INT8,
        cause_kind="saturation",
    ),
    InWeights(name="Two bits are lost", verdict=PRECISION, make=two_bits_fewer, grid=INT8, cause_kind="too few bits"),
]


def quantise_wrongly(model: Model, mistake: InWeights, name: str) -> Model:
    """Every matrix but that one is sound."""
    weight = matrices(model)[name]
    wrong = mistake.make(weight.float(), mistake.grid)
    quantise(model, mistake.grid)
    weight.copy_(wrong)
    return model
