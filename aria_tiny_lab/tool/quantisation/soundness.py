"""The second question about a quantised model: are its weights a sound rounding of the originals?

AWQ and SmoothQuant rescale channels before they round, so the originals are first rescaled alike. A channel is scaled
up in the matrices that read it, and down in the module that makes it, and the model computes what it did. Only such
pairs are followed: a rescaling that nothing undoes stays an error.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.weights import WeightSample
from aria_tiny_lab.tool.findings import Finding
from aria_tiny_lab.tool.quantisation.declared import Declared, Scheme
from aria_tiny_lab.tool.quantisation.grid import Blocks, Grid
from aria_tiny_lab.tool.quantisation.infer import grids_of, grids_that_give
from aria_tiny_lab.tool.quantisation.matrix import Matrix, Misfit, Ranges, matrix_cause, storage_eps

Weights = dict[str, Tensor]
# In a layer: what makes the channels, and what reads them. The norms come first, since their factors are exact.
_PAIRS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.qkv_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj", "mlp.gate_up_proj"),
    "self_attn.v_proj": ("self_attn.o_proj",),
    "mlp.up_proj": ("mlp.down_proj",),
}


class Rescaled:
    """The original's weights, with the factors that were found. No matrix is held twice."""

    def __init__(self, original: Weights, own: Weights) -> None:
        self._original, self._own = original, own
        self._rows: Weights = {}
        self._columns: Weights = {}
        for maker, readers in self._pairs():
            self._follow(maker, readers)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __getitem__(self, name: str) -> Tensor:
        weight = self._original[name].detach().float()
        if name in self._rows:
            weight = weight * self._rows[name].view(-1, *[1] * (weight.dim() - 1))
        return weight * self._columns[name] if name in self._columns else weight

    def own(self, name: str) -> Tensor:
        return self._own[name].detach().to(self._original[name].device, torch.float32)

    def _pairs(self) -> Iterator[tuple[str, list[str]]]:
        for maker, readers in _PAIRS.items():
            for name in [name for name in self._own if name.endswith(f".{maker}.weight")]:
                layer = name.removesuffix(f"{maker}.weight")
                present = [f"{layer}{reader}.weight" for reader in readers if f"{layer}{reader}.weight" in self._own]
                if present and all(self._own[reader].shape[-1] == len(self._own[name]) for reader in present):
                    yield name, present

    def _follow(self, maker: str, readers: list[str]) -> None:
        made, original = self.own(maker).view(len(self._own[maker]), -1), self[maker]
        original = original.view_as(made)
        factors = (made * original).sum(-1) / original.square().sum(-1)
        factors = factors.where(factors.isfinite() & (factors > 0), 1)
        before = sum(torch.dist(self.own(reader), self[reader]) for reader in readers)
        after = sum(torch.dist(self.own(reader), self[reader] / factors) for reader in readers)
        if after < t.SMOOTHING_HELPS * before:
            self._rows |= {maker: factors, maker.removesuffix("weight") + "bias": factors}
            self._columns |= dict.fromkeys(readers, 1 / factors)


class Rounded(NamedTuple):
    grid: Grid
    misfit: Misfit


@dataclass
class Soundness:
    """Everything is by the weight's name, in the model's order."""

    rounded: dict[str, Rounded] = field(default_factory=dict)  # the quantised matrices
    out_of_line: list[str] = field(default_factory=list)  # the worst first
    cause: Finding | None = None  # of the worst
    is_judged: bool = True  # false if weights differ, and no grid tells by how much they may
    to_nearest: bool = False
    is_rescaled: bool = False

    @property
    def grid(self) -> Grid:
        return Counter(each.grid for each in self.rounded.values()).most_common(1)[0][0]


def module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def _is_stored_copy(own: Tensor, original: Tensor) -> bool:
    allowed = storage_eps(own) * original.abs() + t.FLOAT16_UNDERFLOW
    return torch.equal(own, original) or bool(((own - original).abs() <= allowed).all())


def _usual_grid(found: list[Grid], declared: Declared, stated: Grid | None) -> Grid | None:
    """What the config declares, or else the commonest grid, of the number format that the user states if any has it."""
    if declared.usual.weights and not stated:
        return declared.usual.weights
    as_stated = [grid for grid in found if stated and grid.number_format == stated.number_format]
    if not found:
        return stated
    commonest = Counter(as_stated or found).most_common(1)[0][0]
    return replace(commonest, kind=stated.kind, bits=stated.bits) if stated else commonest


def _grid_for(shape: torch.Size, found: Grid | None, usual: Grid) -> Grid:
    """A matrix may be finer than the rest. It may be coarser only where their groups do not divide it."""
    if found is None or found.bits < usual.bits:
        return usual
    ours, theirs = Blocks(shape, found.block), Blocks(shape, usual.block)
    is_finer = found.bits > usual.bits or ours.height * ours.width < theirs.height * theirs.width
    do_not_divide = theirs.columns % theirs.width or theirs.rows % theirs.height
    return found if is_finer or do_not_divide else usual


class _Judge:
    def __init__(self, original: Weights, own: Weights, declared: Declared, stated: Grid | None) -> None:
        self.declared, self.weights = declared, Rescaled(original, own)
        self.changed = [name for name in own if not _is_stored_copy(self.weights.own(name), self.weights[name])]
        self._misfits: dict[tuple[str, Grid], Misfit] = {}
        self.found = {name: self.declared_grid(name) or self._find_grid(name) for name in self.changed}
        self.usual = _usual_grid([grid for grid in self.found.values() if grid], declared, stated)

    def misfit(self, name: str, grid: Grid) -> Misfit:
        if (name, grid) not in self._misfits:
            self._misfits[name, grid] = Matrix(name, self.weights[name], self.weights.own(name), grid).misfit()
        return self._misfits[name, grid]

    def _find_grid(self, name: str) -> Grid | None:
        """The first that its values lie on and that accounts for its error, or else the one of fewest bits."""
        tried: list[Grid] = []
        own = self.weights.own(name)
        for grid in itertools.chain(grids_that_give(own, self.weights[name]) if own.dim() > 1 else (), grids_of(own)):
            if self.misfit(name, grid).ratio <= t.CALIBRATED_ERROR:
                return grid
            tried.append(grid)
        return min(tried, key=lambda grid: grid.bits, default=None)

    def declared_grid(self, name: str) -> Grid | None:
        is_matrix = self.weights.own(name).dim() > 1
        return self.declared.modules.get(module_of(name), Scheme()).weights if is_matrix else None

    def _fits_only(self, name: str, usual: Grid, found: Grid) -> bool:
        """A group size that is read off a few values can be wrong. The model's other matrices then know better."""
        return self.misfit(name, found).is_out_of_line(True) and not self.misfit(name, usual).is_out_of_line(True)

    def matrix(self, name: str) -> Matrix | None:
        own, grid = self.weights.own(name), self.declared_grid(name)
        if grid is None and self.usual and own.dim() > 1:
            grid = _grid_for(own.shape, self.found[name], self.usual)
            if grid.bits == self.usual.bits and self._fits_only(name, self.usual, grid):
                grid = self.usual
        return Matrix(name, self.weights[name], own, grid) if grid else None

    def sample(self, name: str) -> WeightSample:
        original, own = (torch.atleast_2d(each).flatten(0, -2) for each in (self.weights[name], self.weights.own(name)))
        return WeightSample(name, original, own, storage_eps(own), len(own) > 1)

    def _siblings(self, name: str) -> Ranges:
        others = [other for other in self.changed if module_of(module_of(other)) == module_of(module_of(name))]
        return {module_of(other): self.weights[other].abs().max().item() for other in others if other != name}

    def cause(self, name: str, rounded: Rounded | None) -> Finding:
        matrix = self.matrix(name)
        if matrix is None:
            return self.sample(name).cause()
        cause = matrix_cause(matrix, self._find_grid(name), self._siblings(name))
        size = f"{name} is {self.sample(name).gap:.2%} from the original"
        if rounded is None:
            return replace(cause, sentence=f"{cause.sentence} {size}, and on no grid.")
        grid, misfit = rounded
        sentence = f"{cause.sentence} {size}, where {grid} gives {misfit.expected:.2%}."
        return replace(cause, sentence=sentence, numbers={**cause.numbers, "error_ratio": misfit.ratio})


def _paired(original: Weights, own: Weights) -> Weights:
    """Those of the model's own that the original has too, in its order. A tied one comes once."""
    paired, seen = {}, set()
    for name, weight in original.items():
        if name in own and own[name].shape == weight.shape and (id(weight), own[name].data_ptr()) not in seen:
            seen.add((id(weight), own[name].data_ptr()))
            paired[name] = own[name]
    return paired


def _require_related(judge: _Judge, own: Weights) -> None:
    """A fault can scramble every quantised matrix, but it leaves the embedding alone."""
    matrices = [name for name in own if own[name].dim() > 1]
    if all(name in judge.changed and judge.sample(name).gap > t.UNRELATED_WEIGHTS for name in matrices):
        raise LabError("The quantised weights are from another model: the architecture fits, but no matrix does.")


@torch.no_grad()
def judge_rounding(original: Weights, own: Weights, declared: Declared, stated: Grid | None = None) -> Soundness:
    """`stated` is the number format that the user expects."""
    own = _paired(original, own)
    judge = _Judge(original, own, declared, stated)
    _require_related(judge, own)
    result = Soundness(is_rescaled=bool(judge.weights))
    if judge.usual is None and not declared.modules:
        result.is_judged = not judge.changed
        return result
    for name in judge.changed:
        if judge.found[name] and (matrix := judge.matrix(name)):
            result.rounded[name] = Rounded(matrix.grid, judge.misfit(name, matrix.grid))
    worst_steps = [each.misfit.worst_steps for each in result.rounded.values()]
    result.to_nearest = bool(worst_steps) and statistics.median_low(worst_steps) <= t.NEAREST_STEPS

    def excess(name: str) -> float:
        """The error that rounding does not account for. NaN counts as the most."""
        allowed = result.rounded[name].misfit.expected if name in result.rounded else 0
        return torch.tensor(judge.sample(name).gap - allowed).nan_to_num(torch.inf).item()

    sound = [name for name, each in result.rounded.items() if not each.misfit.is_out_of_line(result.to_nearest)]
    result.out_of_line = sorted((name for name in judge.changed if name not in sound), key=excess, reverse=True)
    if result.out_of_line:
        result.cause = judge.cause(result.out_of_line[0], result.rounded.get(result.out_of_line[0]))
    return result
