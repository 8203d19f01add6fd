"""The first fault of a trace, with the means to test a hypothesis about its error."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.evidence import Evidence, rms


@dataclass
class Fault:
    """`exact` and `error` are [tokens, width], with every token scaled so that its exact value has length 1."""

    evidence: Evidence
    decoded: Tensor  # [tokens]: which came after their prompt
    weight_gaps: dict[str, float]  # how far each weight's sample is from the reference's
    run_in: Callable[[torch.dtype], Tensor]  # the value of a sound run in that dtype, [batch, tokens, width]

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
