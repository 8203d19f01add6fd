"""A fault to plant, or a harmless change, with the verdict that it deserves. Each place has its own kind."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import Target
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.quantisation.grid import Grid

LOGIC, PRECISION, NOISE = Verdict.LOGIC, Verdict.PRECISION, Verdict.NOISE
Inject = TypeVar("Inject", bound=Callable[[Target], str | None])


@dataclass(frozen=True, kw_only=True)
class Fault:
    name: str
    verdict: Verdict = LOGIC
    source: str = ""  # the public report whose mechanism it has
    tell: str = ""  # what gives it away. Only a fault that has one is hidden in a mystery


@dataclass(frozen=True, kw_only=True)
class InModel(Fault):
    """A change to a transformers model."""

    inject: Callable[[Target], str | None]  # changes a model in place; a fault returns where it is
    parallel: bool = False  # whether it needs ranks
    prepare: Callable[[Target], None] | None = None  # applied to the reference too
    needs_float32: bool = False  # since bfloat16's noise would hide it

    def reference(self, model: Model, layer: int) -> Model:
        if self.prepare:
            model = copy.deepcopy(model)
            self.prepare(Target(model, layer))
        return model


@dataclass(frozen=True, kw_only=True)
class InVllm(Fault):
    """An edit to one expression in vLLM 0.24.0's source."""

    switch: str  # its short name, which is that of the workload or option that shows it
    file: str
    around: str  # the text that stands there once, with {} for the expression
    right: str
    wrong: str


@dataclass(frozen=True, kw_only=True)
class InWeights(Fault):
    """A mistake in quantising one matrix."""

    make: Callable[[Tensor, Grid], Tensor]
    grid: Grid
    cause_kind: str  # by which the diagnosis should name it


def adding_to(
    faults: list[InModel], name: str, verdict: Verdict, source: str = "", **more: Any
) -> Callable[[Inject], Inject]:
    """Decorates the function that injects a fault."""

    def add(inject: Inject) -> Inject:
        faults.append(InModel(name=name, verdict=verdict, source=source, inject=inject, **more))
        return inject

    return add
