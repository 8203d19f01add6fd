"""Force the candidate's values into the reference as it runs, so that each module is judged on the candidate's input.

The reference's own value is handed to an observer, and then replaced by the candidate's. Two values can therefore
differ only through the code that ran since the previous replacement. There are two ways to do it: `ModuleForcing`
for a transformers model's trace, and `StreamForcing` for an engine's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis.point import Choice, Point
from aria_tiny_lab.diagnosis.routing import OWN, Steering
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.layout import by_token
from aria_tiny_lab.tracing.rows import LOGITS, Key
from aria_tiny_lab.tracing.sites import Role, Site
from aria_tiny_lab.tracing.trace import Trace

STREAM = "the residual stream"
OTHER_SHAPE = "the shapes differ from the reference's"
Adjustment = Callable[[Tensor], Tensor]  # brings a value of the reference's into the form that the candidate's has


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
