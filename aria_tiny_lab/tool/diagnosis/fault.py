"""The first fault of a trace, with the means to test a hypothesis about its error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.evidence import Evidence, rms
from aria_tiny_lab.tool.diagnosis.inside import Attention, attention_at
from aria_tiny_lab.tool.diagnosis.replay import Pass, Replay, Taped
from aria_tiny_lab.tool.diagnosis.schedule import decoded_tokens
from aria_tiny_lab.tool.diagnosis.weights import WeightSample
from aria_tiny_lab.tool.findings import Finding


@dataclass
class Fault:
    """`exact` and `error` are [tokens, width], with every token scaled so that its exact value has length 1."""

    evidence: Evidence
    replay: Replay
    weights: list[WeightSample]
    prefill_is_right: bool  # in every module
    more_causes: Sequence["Cause"] = ()  # to try besides the usual ones, as for a quantised matrix
    _tapes: dict[Pass, Taped] = field(default_factory=dict, init=False)

    @property
    def reference(self) -> Model:
        return self.replay.reference

    @property
    def trace(self) -> Trace:
        return self.replay.trace

    @cached_property
    def decoded(self) -> Tensor:
        return decoded_tokens(self.trace, self.evidence)

    @cached_property
    def module(self) -> torch.nn.Module | None:
        """The reference's module whose output this is."""
        point = self.evidence.point
        return None if point.between else dict(self.reference.named_modules()).get(point.place)

    @cached_property
    def module_input(self) -> Tensor | None:
        """[tokens, width], in the exact dtype."""
        given = self.evidence.point.module_input
        return None if given is None else self.evidence.pick(given).to(self.exact.dtype)

    @cached_property
    def attention(self) -> Attention | None:
        return attention_at(self.replay, self.evidence.point)

    def tape(self, kind: Pass) -> Taped:
        if kind not in self._tapes:
            self._tapes[kind] = self.replay.tape(kind, self.evidence.point)
        return self._tapes[kind]

    def parameter(self, name: str, module: torch.nn.Module | None = None) -> Tensor | None:
        """Of the faulty module unless another is given, as the candidate stores it, in the exact dtype."""
        tensor = getattr(self.module if module is None else module, name, None)
        return tensor.detach().to(self.trace.dtype).to(self.exact.dtype) if isinstance(tensor, Tensor) else None

    def scaled(self, values: Tensor) -> Tensor:
        return values / self.evidence.size[:, None]

    @cached_property
    def exact(self) -> Tensor:
        return self.scaled(self.evidence.exact)

    @cached_property
    def error(self) -> Tensor:
        return self.scaled(self.evidence.candidate - self.evidence.exact)

    def along(self, direction: Tensor, dim: int | None = None) -> Tensor:
        """The multiple of `direction` nearest to the error: one in all, or one for each slice along `dim`."""
        length = direction.square().sum(dim, keepdim=True).clamp_min(1e-30)
        return (self.error * direction).sum(dim, keepdim=True) / length

    def is_explained_by(self, predicted: Tensor) -> bool:
        error, floor = self.evidence.error, self.evidence.floor
        allowed = min(max(t.FIT_FLOORS * floor, t.FIT_SHARE * error), t.FIT_MAX_SHARE * error)
        return rms(vector_norm(self.error - predicted, dim=-1)) <= allowed

    def fit(self, direction: Tensor, dim: int | None = None) -> Tensor | None:
        """That multiple, if it explains the error."""
        multiple = self.along(direction, dim)
        return multiple if self.is_explained_by(multiple * direction) else None

    def attention_misfit(self, output: Tensor) -> float:
        """How far the candidate's attention is from that output."""
        assert self.attention
        expected, candidate = self.evidence.pick(output), self.evidence.pick(self.attention.candidate)
        return rms(vector_norm(candidate - expected, dim=-1) / vector_norm(expected, dim=-1).clamp_min(1e-15))

    def explains_attention(self, output: Tensor) -> bool:
        assert self.attention
        error = self.attention_misfit(self.attention.with_scale(1))
        allowed = min(max(t.FIT_FLOORS * self.evidence.floor, t.SCALE_FIT_SHARE * error), error / 2)
        return self.attention_misfit(output) < allowed

    @property
    def is_a_pure_gain(self) -> bool:
        """Of the whole value or of one branch. Only the rounding of a constant or a norm's statistic gives that."""
        directions = [] if self.evidence.point.is_norm else [self.exact, *self.branches.values()]
        left = [rms(vector_norm(self.error - self.along(each) * each, dim=-1)) for each in directions]
        return any(each < t.EXACTLY_REPRODUCED * self.evidence.error for each in left)

    @cached_property
    def branches(self) -> dict[str, Tensor]:
        """What each branch adds to each token. It may be gated or scaled on its way into the sum."""
        named = self.evidence.point.branches
        if not named:
            return {}
        terms = torch.stack([self.scaled(self.evidence.pick(branch)) for branch in named.values()], 1)
        terms = terms.double().nan_to_num()  # [tokens, branches, width]
        weights = torch.linalg.pinv(terms @ terms.mT, hermitian=True) @ (terms @ self.exact.double()[..., None])
        return dict(zip(named, (weights * terms).to(self.exact.dtype).unbind(1), strict=True))


Cause = Callable[[Fault], Finding | None]  # fits one kind of mistake to a fault
