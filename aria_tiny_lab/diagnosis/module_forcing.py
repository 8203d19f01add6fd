"""Forcing for the trace of a transformers model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis.forcing import Adjustment, Forcing, Recorded, as_it_is
from aria_tiny_lab.diagnosis.point import Point
from aria_tiny_lab.diagnosis.routing import Steering
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.rows import Key
from aria_tiny_lab.tracing.sites import Role, Site, sites_by_name
from aria_tiny_lab.tracing.trace import Trace


class ModuleForcing(Forcing):
    """Both models have the same modules, so every input and output is forced."""

    def __init__(self, model: Model, trace: Trace, observe: Callable[[Point], None], steering: Steering) -> None:
        super().__init__(model, trace, observe, steering)
        self.sites = sites_by_name(model)

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> Tensor | None:
        if not inputs:
            self._open(site, None, None)
            return None
        recorded = self._recorded(Key(site.label, call, "in"), inputs[0])
        if recorded is None:
            self._open(site, inputs[0], inputs[0])
            return None
        self._compare_input(recorded, site, self._frames[-1].module, inputs[0])
        forced = self._force(recorded, inputs[0])
        self._open(site, inputs[0], forced)
        return forced

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> list[Tensor] | None:
        found = {}
        for index, output in enumerate(outputs):
            if recorded := self._recorded(Key(site.label, call, f"out{index}"), output):
                found[index] = recorded
        routing = _routing_outputs(outputs, found)
        forced = list(outputs)
        for index in [index for index in found if index not in routing] + routing:
            recorded = found[index]
            adjust: Adjustment = as_it_is
            if index in routing:  # a router may list its experts in any order
                adjust = partial(torch.gather, dim=-1, index=outputs[routing[0]].argsort())
                recorded = recorded._replace(values=recorded.values.gather(-1, found[routing[0]].values.argsort()))
            self._compare_output(recorded, site, outputs[index], adjust, f"output {index}" if index else "output")
            forced[index] = self._force(found[index], outputs[index])
        if routing or (found and site.role == Role.NORM):
            self._choices.clear()
        self._close(site, forced)
        return forced if found else None


def _routing_outputs(outputs: list[Tensor], found: dict[int, Recorded]) -> list[int]:
    """Which outputs are a router's choice of experts and, after it, their weights. The choice is judged first."""
    choices = [index for index in found if not outputs[index].is_floating_point()]
    if not choices:
        return []
    choice = choices[0]
    return [choice] + [index for index in found if index != choice and outputs[index].shape == outputs[choice].shape]
