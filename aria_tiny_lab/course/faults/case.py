"""A mechanism from a public report, reduced to a small change, with the verdict that it deserves."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.parts import Target
from aria_tiny_lab.verdict import Verdict

LOGIC, PRECISION, NOISE = Verdict.LOGIC, Verdict.PRECISION, Verdict.NOISE
Inject = TypeVar("Inject", bound=Callable[[Target], str | None])


@dataclass(frozen=True)
class Case:
    name: str
    verdict: Verdict
    source: str
    inject: Callable[[Target], str | None]  # changes a model in place; a fault returns where it is
    parallel: bool = False
    prepare: Callable[[Target], None] | None = None  # applied to the reference too

    def reference(self, model: Model, layer: int) -> Model:
        if self.prepare:
            model = copy.deepcopy(model)
            self.prepare(Target(model, layer))
        return model


class Catalogue(list[Case]):
    def __init__(self, parallel: bool) -> None:
        self.parallel = parallel

    def add(
        self, name: str, verdict: Verdict, source: str = "", prepare: Callable[[Target], None] | None = None
    ) -> Callable[[Inject], Inject]:
        """Decorates the function that injects the case."""

        def register(inject: Inject) -> Inject:
            self.append(Case(name, verdict, source, inject, self.parallel, prepare))
            return inject

        return register
