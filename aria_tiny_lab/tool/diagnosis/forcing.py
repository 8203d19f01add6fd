"""Force the candidate's values into the reference as it runs, so that each module is judged on the candidate's input.

The reference's own value is handed to an observer, and then replaced by the candidate's. Two values can therefore
differ only through the code that ran since the previous replacement. There are two ways to do it: `ModuleForcing`
for a transformers model's trace, and `StreamForcing` for an engine's.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.rows import LOGITS, Key, by_token
from aria_tiny_lab.core.traces.sites import Role, Site, sites_by_name, sites_by_role
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis.point import Choice, Point
from aria_tiny_lab.tool.diagnosis.routing import OWN, Steering

STREAM = "the residual stream"
OTHER_SHAPE = "the shapes differ from the reference's"
Adjustment = Callable[[Tensor], Tensor]  # brings a value of the reference's into the form that the candidate's has

_UNPAIRED = "the engine's modules differ, so they are judged through what follows them"
_LAYER = re.compile(r".*?\.\d+(?=\.|$)")  # "model.layers.3", at the start of a module's name


def as_it_is(value: Tensor) -> Tensor:
    return value


def _arranged(adjust: Adjustment, batch: int, tokens: int, made: Tensor) -> Tensor:
    rows = by_token(adjust(made), batch, tokens)
    assert rows is not None
    return rows


def _head_name(model: Model) -> str:
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), "logits")


class Recorded(NamedTuple):
    key: Key
    values: Tensor
    present: Tensor | None
    address: int  # one tensor may be stored under several keys


@dataclass
class _Frame:
    """A module that is running, and the values that it may add up."""

    module: str
    branches: dict[str, Tensor] = field(default_factory=dict)


class Forcing:
    """What the two ways share. A subclass sets `sites`, and is a `Watcher`."""

    sites: list[Site]

    def __init__(self, model: Model, trace: Trace, observe: Callable[[Point], None], steering: Steering) -> None:
        self.trace, self.observe, self.steering = trace, observe, steering
        self.dropped: dict[str, str] = {}
        self._head = _head_name(model)
        self._batch, self._tokens = trace.input_ids.shape
        self._is_padded = not trace.attention_mask.all()
        self._frames = [_Frame("")]
        self._choices: list[Choice] = []
        self._factors: list[float] = []
        self._top_k_calls = 0
        self._previous = ""  # the module that finished last
        self._last_forced: tuple[Tensor, int, int] | None = None  # the tensor, its version, and its source's address

    def on_top_k(self, scores: Tensor, chosen: Tensor) -> Tensor | None:
        self._top_k_calls += 1
        options, k = scores.shape[-1], chosen.shape[-1]
        if scores.numel() != self._batch * self._tokens * options or k >= options:
            return None
        steered = self.steering.get(self._top_k_calls)
        if steered is not None:
            chosen = torch.where(steered.view_as(chosen) == OWN, chosen, steered.view_as(chosen))
        by_request = (each.reshape(self._batch, self._tokens, -1).clone() for each in (scores, chosen))
        self._choices.append(Choice(self._top_k_calls, *by_request))
        return None if steered is None else chosen

    def on_factor(self, factor: float) -> None:
        self._factors.append(factor)

    def compare_logits(self, logits: Tensor) -> None:
        """The two may differ in width."""
        self._frames = [_Frame("")]
        point = self._point(self._read(LOGITS), self._head, "logits", logits)
        if point:
            point.is_logits = True
            point.module_input = self._by_token(self._last_forced[0]) if self._last_forced else None
            self.observe(point)

    def _by_token(self, tensor: Tensor) -> Tensor | None:
        return by_token(tensor, self._batch, self._tokens)

    def _read(self, key: Key) -> Recorded:
        return Recorded(key, *self.trace.as_batch(key), self.trace.rows[key][0].values.data_ptr())

    def _recorded(self, key: Key, reference: Tensor) -> Recorded | None:
        if key not in self.trace.rows or self._by_token(reference) is None:
            return None
        recorded = self._read(key)
        candidate = recorded.values
        if candidate.numel() == reference.numel() and candidate.is_floating_point() == reference.is_floating_point():
            return recorded
        self.dropped[key.label] = OTHER_SHAPE
        return None

    def _was_handed_on(self, recorded: Recorded, reference: Tensor) -> bool:
        """Whether this is the value that was last forced, untouched on both sides."""
        if self._last_forced is None:
            return False
        tensor, version, address = self._last_forced
        return tensor is reference and version == reference._version and address == recorded.address

    def _branches_like(self, reference: Tensor) -> dict[str, Tensor]:
        branches = {}
        for name, branch in self._frames[-1].branches.items():
            rows = self._by_token(branch) if branch.numel() == reference.numel() else None
            if rows is not None and rows.shape == reference.shape:
                branches[name] = rows
        return branches

    def _point(
        self, recorded: Recorded, place: str, what: str, made: Tensor, adjust: Adjustment = as_it_is
    ) -> Point | None:
        if self._was_handed_on(recorded, made):
            return None
        reference = adjust(made)
        expected = self._by_token(reference)
        candidate = self._by_token(recorded.values.to(reference.device).reshape(*reference.shape[:-1], -1))
        assert expected is not None and candidate is not None
        point = Point(recorded.key, place, what, expected, candidate, recorded.present)
        point.branches, point.choices = self._branches_like(expected), list(self._choices)
        point.factors, point.made = list(self._factors), made
        point.arrange = partial(_arranged, adjust, self._batch, self._tokens)
        return point

    def _compare_input(self, recorded: Recorded, site: Site, parent: str, reference: Tensor) -> None:
        """A wrong input is the fault of the code that ran before the module, which is its parent's."""
        between = self._previous or "the input", site.module
        place = parent or "the code between {} and {}".format(*between)
        if point := self._point(recorded, place, f"input of {site.module}", reference):
            point.between = between
            self.observe(point)

    def _compare_output(
        self,
        recorded: Recorded,
        site: Site,
        made: Tensor,
        adjust: Adjustment,
        what: str = "output",
        forced: bool = True,
    ) -> None:
        if point := self._point(recorded, site.module, what, made, adjust):
            given = self._frames[-1].branches.get(STREAM)
            point.module_input = None if given is None else self._by_token(given)
            point.is_norm, point.forced = site.role == Role.NORM, forced
            point.is_logits = site.module == self._head
            self.observe(point)

    def _fill_absent(self, values: Tensor, present: Tensor, reference: Tensor) -> None:
        """A cached token takes the value of the request that should have computed it, or else the reference's own.

        The reference's own would differ by all the rounding and router flips of the layers before.
        """
        values[~present] = reference[~present]
        requests, positions = (~present).nonzero().T
        sources = self._first_with_prefix.to(values.device)[requests, positions]
        known = present[sources, positions]
        values[requests[known], positions[known]] = values[sources[known], positions[known]]

    @cached_property
    def _first_with_prefix(self) -> Tensor:
        """[batch, tokens]: the first request with the same tokens up to there, and the same other inputs."""
        ids, others = self.trace.input_ids, [(each.adapter, each.has_image) for each in self.trace.requests]
        same_others = torch.tensor([[ours == theirs for theirs in others] for ours in others])
        same_prefix = (ids[:, None] == ids).cumprod(-1)
        return (same_prefix * same_others[..., None]).argmax(1)

    def _force(self, recorded: Recorded, reference: Tensor) -> Tensor:
        forced = recorded.values.to(reference.device, reference.dtype, copy=True)
        if recorded.present is not None:
            self._fill_absent(forced, recorded.present.to(forced.device), reference.reshape(forced.shape))
        forced = forced.reshape(reference.shape).contiguous()
        if self._is_padded and forced.is_floating_point():
            forced = forced.nan_to_num(0, 0, 0)  # padding may hold anything
        self._factors.clear()
        self._last_forced = forced, forced._version, recorded.address
        return forced

    def _open(self, site: Site, original: Tensor | None, given: Tensor | None) -> None:
        """`original` is the module's input as its parent made it, and `given` what the module gets."""
        siblings = self._frames[-1].branches
        for name in [name for name, branch in siblings.items() if branch is original and name != STREAM]:
            del siblings[name]  # it feeds this module, so it is no term of a sum
        self._frames.append(_Frame(site.module, {} if given is None else {STREAM: given}))

    def _close(self, site: Site, outputs: list[Tensor]) -> None:
        self._frames.pop()
        self._previous = site.module
        if outputs and outputs[0].is_floating_point():
            self._frames[-1].branches[site.module.rpartition(".")[2]] = outputs[0]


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
