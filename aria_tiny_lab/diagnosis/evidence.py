"""One point's error beside its noise floor, and the tests that say whether rounding can account for it.

The candidate and an honest run in the same dtype are both measured against the exact run. Errors are relative and
taken token by token, so that one token with huge activations cannot hide the rest.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from aria_tiny_lab.diagnosis.replay import Point

# In units of the noise floor. Harmless changes reach 3: sixteen partial sums, each rounded, come near that.
DOUBTFUL, TOO_LARGE, OUTLIER = 4, 6, 20
_ONE_CAST = 0.21  # the rms relative error of rounding once to nearest, in units of the dtype's eps
_LEAST_EPS = 40 * torch.finfo(torch.float32).eps  # two float32 runs can agree exactly, and a third differ by this
_TIED = 4  # a choice is tied when its margin is under this many times the scores' own error


def rms(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item()


def margins(point: Point, honest_scores: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
    """For each token: whether rounding could have changed a top-k choice, and the closest margin over its score."""
    tied = torch.zeros(point.ours.shape[:2], dtype=torch.bool, device=point.ours.device)
    closest = torch.full_like(tied, math.inf, dtype=torch.float32)
    for serial, scores, k in point.choices:
        honest = honest_scores.get(serial)
        if honest is not None and honest.shape == scores.shape and scores.shape[:2] == tied.shape:
            top = scores.topk(k + 1).values
            margin, size = top[..., -2] - top[..., -1], top.nan_to_num(0, 0, 0).abs().amax(-1)
            noise = (honest - scores).nan_to_num(0).abs().amax(-1)
            tied |= margin <= _TIED * noise.clamp_min(noise.median()).maximum(_LEAST_EPS * size)
            closest = closest.minimum((margin / size).float())
    return tied, closest


class Evidence:
    """Tensors here are [judged tokens, width]: padding and tied tokens are left out."""

    def __init__(
        self, point: Point, honest: Tensor, honest_scores: dict[int, Tensor], mask: Tensor, rank_gap: float
    ) -> None:
        self.point, self.rank_gap, self.dtype = point, rank_gap, honest.dtype
        tied, closest = margins(point, honest_scores)
        mask = mask.to(tied.device).bool()
        real = mask if len(mask) == len(tied) else mask.any(0, keepdim=True)
        self.judged, self.excused = real & ~tied, int((real & tied).sum())
        self.closest, self.position = closest[self.judged], self.judged.nonzero()[:, 1]
        self.depth = (real.cumsum(1) - 1)[self.judged]  # position, not counting padding
        width = min(point.ours.shape[-1], point.theirs.shape[-1])
        self.padding = self.pick(point.theirs[..., width:])  # logits beyond the reference's vocabulary
        self.exact, self.theirs, self.honest = (self.pick(t[..., :width]) for t in (point.ours, point.theirs, honest))

        self.is_choice = not self.dtype.is_floating_point
        self.eps = max(0 if self.is_choice else torch.finfo(self.dtype).eps, _LEAST_EPS)
        if self.is_choice:
            self.errors = (self.theirs != self.exact).any(-1).float()
            self.floors = torch.full_like(self.errors, self.eps)
        else:
            self._measure()
        self.error, self.floor = (rms(self.errors), rms(self.floors)) if len(self.errors) else (0.0, self.eps)

    def pick(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1) if self.judged.all() else tensor[self.judged]

    def _measure(self) -> None:
        self.size = vector_norm(self.exact, dim=-1)
        if not self.size.isfinite().all():  # both sides may mask a value with minus infinity
            alike = self.exact.isinf() & (self.exact == self.theirs)
            self.exact, self.theirs, self.honest = (
                t.masked_fill(alike, 0) for t in (self.exact, self.theirs, self.honest)
            )
            self.size = vector_norm(self.exact, dim=-1)
        if self.exact.shape[-1] < 32 and len(self.size):  # a few values can all be near zero by chance
            self.size = self.size.clamp_min(self.size.median())
        self.size = self.size.clamp_min(1e-15)
        self.errors, self.gains, self.offset = self._against_exact(self.theirs)
        same = self.theirs.dtype == self.dtype and torch.equal(self.theirs, self.honest)
        honest = (self.errors, self.gains, self.offset) if same else self._against_exact(self.honest)
        noise, self.honest_gains, self.honest_offset = (values.nan_to_num(0, 0, 0) for values in honest)
        self.floors = noise.clamp_min(_ONE_CAST * self.eps)

    def _against_exact(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's error and gain, and the size of the error that all tokens have in common."""
        error = values.to(self.exact.dtype, copy=True).sub_(self.exact)
        common = vector_norm((1 / self.size) @ error) / len(error)
        return vector_norm(error, dim=-1) / self.size, vecdot(error, self.exact) / self.size**2, common

    @cached_property
    def gain(self) -> float:
        return self.gains.mean().item()

    @cached_property
    def gain_noise(self) -> float:
        return (
            5
            * max(self.gains.std(correction=0).item(), self.floor / self.exact.shape[-1] ** 0.5)
            / len(self.gains) ** 0.5
        )

    @cached_property
    def gain_limit(self) -> float:
        """A constant rounded to the dtype is a harmless gain of up to half its eps."""
        limit = 0.55 * self.eps + 1.5 * abs(self.honest_gains.mean().item()) + self.gain_noise
        return min(limit, TOO_LARGE * self.floor) if len(self.gains) >= 4 else TOO_LARGE * self.floor

    @cached_property
    def wrong(self) -> Tensor:
        """The tokens whose own error is beyond the noise."""
        return ~(self.errors <= TOO_LARGE * self.floors.clamp_min(self.floors.median()))

    def truncates(self, eps: float) -> bool:
        """Truncation loses half an ULP on average: a gain of -0.36 eps, and more for values low in their binade."""
        gain, honest = self.gain, self.honest_gains.mean().item()
        if not (-0.95 * eps < gain < min(-0.2 * eps, honest - 0.15 * eps) and -gain > self.gain_noise):
            return False
        if eps <= _LEAST_EPS or self.error > 1.5 * eps or abs(honest) > 0.1 * eps:
            return False
        nonzero = self.exact.abs() > 0.1 * self.size[:, None] / self.exact.shape[-1] ** 0.5
        exact = self.exact[nonzero]
        loss, low = 1 - self.theirs[nonzero] / exact, exact.frexp().mantissa.abs() < 0.5**0.5
        if gain < -0.5 * eps and loss[low].mean() < 1.1 * loss[~low].mean():
            return False
        return self.point.norm_input is not None or bool((loss > 0).sum() > 0.9 * (loss != 0).sum())

    @cached_property
    def status(self) -> str:
        if not len(self.errors):
            return "noise"
        if not self.is_choice and not self.size.isfinite().all():
            return "doubtful"  # the reference itself is not finite
        too_large = not max(self.error, self.rank_gap) <= TOO_LARGE * self.floor
        if (
            too_large
            or (self.errors > OUTLIER * self.floors.clamp_min(self.floor)).any()
            or (self.padding > -1e4).any()
        ):
            return "fault"
        if self.is_choice:
            return "noise"
        common = self.offset > max(2 * self.floor, TOO_LARGE * self.honest_offset, 0.8 * self.error)
        if abs(self.gain) > self.gain_limit or self.truncates(self.eps) or (common and len(self.errors) >= 8):
            return "fault"
        return "doubtful" if self.error > DOUBTFUL * self.floor or TOO_LARGE * self.floor > 1 else "noise"
