"""Forcing for the trace of an engine."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis.forcing import STREAM, Adjustment, Forcing, Recorded, as_it_is
from aria_tiny_lab.diagnosis.point import Point
from aria_tiny_lab.diagnosis.routing import Steering
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.rows import Key
from aria_tiny_lab.tracing.sites import Role, Site, sites_by_role
from aria_tiny_lab.tracing.trace import Trace

_UNPAIRED = "the engine's modules differ, so they are judged through what follows them"
_LAYER = re.compile(r".*?\.\d+(?=\.|$)")  # "model.layers.3", at the start of a module's name


class StreamForcing(Forcing):
    """An engine may reduce or scale a branch just outside its module, so only the norms are forced.

    A norm's input is overwritten in place, which forces the residual stream with it.
    """

    def __init__(self, model: Model, trace: Trace, observe: Callable[[Point], None], steering: Steering) -> None:
        super().__init__(model, trace, observe, steering)
        self._residuals: dict[str, Tensor] = {}  # for blocks that are handed the stream, to add it themselves
        sites = sites_by_role(model)
        in_reference = Counter(site.label for site in sites)
        in_engine = Counter(site.label for site in trace.sites)
        self.dropped |= {label: _UNPAIRED for label, count in in_reference.items() if in_engine[label] != count}
        self.sites = [site for site in sites if site.label not in self.dropped]
        for mlp in [site for site in self.sites if site.role == Role.MLP]:  # its parts are watched as its branches
            for name, _ in model.get_submodule(mlp.module).named_children():
                self.sites.append(Site("branch", f"{mlp.module}.{name}", Role.MODULE))

    def enter(self, site: Site, call: int, inputs: list[Tensor]) -> Tensor | None:
        stream = inputs[0] if inputs else None
        recorded = None if stream is None else self._recorded(Key(site.label, call, "in"), stream)
        if stream is None or recorded is None:
            if len(inputs) > 1 and inputs[1].shape == inputs[0].shape:
                self._residuals[site.module] = inputs[1].clone()
            self._open(site, stream, stream)
            return None
        layer = _LAYER.match(self._previous)
        self._compare_input(recorded, site, layer[0] if layer else self._previous.rpartition(".")[0], stream)
        stream.copy_(self._force(recorded, stream))
        self._frames[-1].branches = {STREAM: stream.clone()}
        self._open(site, stream, stream)
        return stream

    def leave(self, site: Site, call: int, outputs: list[Tensor]) -> list[Tensor] | None:
        recorded = self._recorded(Key(site.label, call, "out0"), outputs[0]) if outputs else None
        forced = None
        if recorded and site.role == Role.NORM:
            self._compare_output(recorded, site, outputs[0], as_it_is)
            forced = [self._force(recorded, outputs[0]), *outputs[1:]]
            self._choices.clear()
        elif recorded:
            self._compare_output(recorded, site, outputs[0], self._as_cut(site, outputs[0], recorded), forced=False)
        self._close(site, forced or outputs)
        return forced

    def _as_cut(self, site: Site, output: Tensor, recorded: Recorded) -> Adjustment:
        """The reference's block may add the residual itself, where the engine's leaves that to its layer."""
        if site.module not in self._residuals:
            return as_it_is
        candidate = recorded.values.to(output.device).reshape(output.shape)
        ways: list[Adjustment] = [as_it_is, partial(torch.sub, other=self._residuals.pop(site.module))]
        return min(ways, key=lambda adjust: torch.dist(adjust(output).float(), candidate.float()).item())
