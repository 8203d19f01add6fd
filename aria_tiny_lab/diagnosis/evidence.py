"""One point's error beside its noise floor, and the tests that say whether rounding can account for it.

The candidate and the baseline, a sound run in the same dtype, are both measured against the exact run. Errors are
relative and taken token by token, so that one token with huge activations cannot hide the rest.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from aria_tiny_lab.diagnosis import stretches
from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.point import Point

NOISE, DOUBTFUL, FAULT = "noise", "doubtful", "fault"


def rms(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item()


def _margins(point: Point, baseline_scores: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
    """For each token: whether rounding could have changed a top-k choice, and the closest margin over its score."""
    tied = torch.zeros(point.reference.shape[:2], dtype=torch.bool, device=point.reference.device)
    closest = torch.full_like(tied, math.inf, dtype=torch.float32)
    for serial, scores, k in point.choices:
        baseline = baseline_scores.get(serial)
        if baseline is None or baseline.shape != scores.shape or scores.shape[:2] != tied.shape:
            continue
        top = scores.topk(k + 1).values
        margin = top[..., -2] - top[..., -1]
        size = top.nan_to_num(0, 0, 0).abs().amax(-1)
        noise = (baseline - scores).nan_to_num(0).abs().amax(-1)
        noise = noise.clamp_min(noise.median()).maximum(t.LEAST_EPS * size)
        tied |= margin <= t.TIED * noise
        closest = closest.minimum((margin / size).float())
    return tied, closest


def _could_be_a_flip(point: Point) -> Tensor:
    """For each token: whether its error is finite, and small enough to come from other experts."""
    width = min(point.reference.shape[-1], point.candidate.shape[-1])
    reference, candidate = point.reference[..., :width].float(), point.candidate[..., :width].float()
    size = vector_norm(reference, dim=-1)
    return vector_norm(candidate - reference, dim=-1) <= t.BEYOND_A_FLIP * size.clamp_min(size.median() + 1e-15)


class _Errors(NamedTuple):
    sizes: Tensor  # each token's relative error
    gains: Tensor  # each token's error along its exact value
    offset: Tensor  # the size of the error that all tokens have in common


class Evidence:
    """Tensors here are [judged tokens, width]: padding, absent tokens and tied ones are left out."""

    def __init__(
        self, point: Point, baseline: Tensor, baseline_scores: dict[int, Tensor], mask: Tensor, rank_gap: float = 0.0
    ) -> None:
        self.point, self.rank_gap = point, rank_gap
        self._whole_baseline, self._baseline_scores, self._mask = baseline, baseline_scores, mask
        self._choose_tokens(baseline_scores, mask)
        width = min(point.reference.shape[-1], point.candidate.shape[-1])
        self.extra_columns = point.candidate.shape[-1] - width  # logits beyond the reference's vocabulary
        self.missing_columns = point.reference.shape[-1] - width
        self.exact = self.pick(point.reference[..., :width])
        self.candidate = self.pick(point.candidate[..., :width])
        self.baseline = self.pick(baseline[..., :width])

        self.is_choice = not baseline.is_floating_point()
        if self.is_choice:
            self.eps = t.LEAST_EPS
            self.errors = (self.candidate != self.exact).any(-1).float()
            self.floors = torch.full_like(self.errors, self.eps)
        else:
            self.eps = max(torch.finfo(baseline.dtype).eps, t.LEAST_EPS)
            self._measure_sizes()
            self._measure_errors()
        self.error, self.floor = 0.0, self.eps
        if len(self.errors):
            self.error, self.floor = rms(self.errors), rms(self.floors)

    def _choose_tokens(self, baseline_scores: dict[int, Tensor], mask: Tensor) -> None:
        self._real = mask.to(self.point.reference.device).bool()
        if len(self._real) != len(self.point.reference):  # one row serves the whole batch
            self._real = self._real.any(0, keepdim=True)
        self.judged, self.tied_tokens = self._real, 0
        if self.point.present is not None:
            self.judged = self.judged & self.point.present.to(self._real.device)
        if self.point.choices:
            tied = _margins(self.point, baseline_scores)[0] & _could_be_a_flip(self.point)
            self.tied_tokens = int((self.judged & tied).sum())
            self.judged = self.judged & ~tied
        self._judges_all = bool(self.judged.all())

    @cached_property
    def request(self) -> Tensor:
        return self.judged.nonzero()[:, 0]

    @cached_property
    def position(self) -> Tensor:
        return self.judged.nonzero()[:, 1]

    @cached_property
    def depth(self) -> Tensor:
        """The position, not counting padding."""
        return self.pick(self._real.cumsum(1) - 1)

    @cached_property
    def margins(self) -> Tensor:
        return self.pick(_margins(self.point, self._baseline_scores)[1])

    def among(self, tokens: Tensor) -> "Evidence":
        """The evidence of some of the judged tokens alone."""
        present = torch.zeros_like(self.judged)
        present[self.request[tokens], self.position[tokens]] = True
        point = replace(self.point, present=present)
        return Evidence(point, self._whole_baseline, self._baseline_scores, self._mask, self.rank_gap)

    def keep(self) -> None:
        """Copy the reference's tensors, which the rest of its pass may overwrite."""
        self.point = replace(self.point, reference=self.point.reference.clone())
        self.exact = self.exact.clone()

    def pick(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1) if self._judges_all else tensor[self.judged]

    def _measure_sizes(self) -> None:
        self.size = vector_norm(self.exact, dim=-1)
        if not self.size.isfinite().all():  # both sides may mask a value with minus infinity
            alike = self.exact.isinf() & (self.exact == self.candidate)
            self.exact = self.exact.masked_fill(alike, 0)
            self.candidate = self.candidate.masked_fill(alike, 0)
            self.baseline = self.baseline.masked_fill(alike, 0)
            self.size = vector_norm(self.exact, dim=-1)
        if self.exact.shape[-1] < t.NARROW and len(self.size):
            self.size = self.size.clamp_min(self.size.median())
        self.size = self.size.clamp_min(1e-15)

    def _against_exact(self, values: Tensor) -> _Errors:
        error = values.to(self.exact.dtype, copy=True).sub_(self.exact)
        offset = vector_norm((1 / self.size) @ error) / len(error)
        return _Errors(vector_norm(error, dim=-1) / self.size, vecdot(error, self.exact) / self.size**2, offset)

    def _measure_errors(self) -> None:
        self.errors, self.gains, self.offset = noise = self._against_exact(self.candidate)
        if self.candidate.dtype != self.baseline.dtype or not torch.equal(self.candidate, self.baseline):
            noise = self._against_exact(self.baseline)
        self.floors = noise.sizes.nan_to_num(0, 0, 0).clamp_min(t.ONE_CAST * self.eps)
        self.baseline_gains = noise.gains.nan_to_num(0, 0, 0)
        self.baseline_gain = self.baseline_gains.mean().item()
        self.baseline_offset = noise.offset.nan_to_num(0, 0, 0).item()

    @cached_property
    def gain(self) -> float:
        return self.gains.mean().item()

    @cached_property
    def _gain_noise(self) -> float:
        """How far chance can take the mean of the tokens' gains."""
        spread = max(self.gains.std(correction=0).item(), self.floor / self.exact.shape[-1] ** 0.5)
        return t.GAIN_SIGMAS * spread / len(self.gains) ** 0.5

    @cached_property
    def gain_limit(self) -> float:
        too_large = t.TOO_LARGE * self.floor
        if len(self.gains) < t.TOKENS_FOR_A_GAIN:
            return too_large
        harmless = stretches.harmless_gain(self.baseline_gain, self.eps)
        return min(harmless + self._gain_noise, too_large)

    @cached_property
    def _token_floors(self) -> Tensor:
        return self.floors.clamp_min(self.floor)

    @cached_property
    def _gain_by_chance(self) -> Tensor:
        """How far rounding can take each single token's gain."""
        spread = self.baseline_gains.std(correction=0).item()
        share_of_floor = max(spread / self.floor, self.exact.shape[-1] ** -0.5)
        return t.TOKEN_GAIN * self.eps + t.TOKEN_GAIN_SIGMAS * share_of_floor * self._token_floors

    @cached_property
    def token_limits(self) -> tuple[float, float]:
        """The gain, and the error of any kind, that would be seen in whichever single token hides them best."""
        error_limit = t.OUTLIER * self._token_floors.max().item()
        gain_limits = stretches.harmless_gain(self.baseline_gains, self.eps) + self._gain_by_chance
        return min(gain_limits.max().item(), error_limit), error_limit

    @cached_property
    def stretch(self) -> Tensor | None:
        """Some tokens in a row that are wrong together, however right the others are."""
        is_tiny = self.is_choice or self.errors.max() <= t.ROUNDED_CONSTANT * self.eps
        if is_tiny or not math.isfinite(self.error):
            return None
        stretch = stretches.too_large(self.errors, self._token_floors)
        if stretch is None and self.gains.abs().max() > t.ROUNDED_CONSTANT * self.eps:
            return stretches.leaning(self.gains, self.baseline_gains, self._gain_by_chance, self.eps)
        return stretch

    @cached_property
    def wrong(self) -> Tensor:
        """The tokens whose own error is beyond the noise, or is NaN."""
        return ~(self.errors <= t.TOO_LARGE * self.floors.clamp_min(self.floors.median()))

    @property
    def has_live_padding(self) -> bool:
        if not self.extra_columns:
            return False
        return not (self.pick(self.point.candidate[..., -self.extra_columns :]) <= t.MASKED_LOGIT).all()  # or NaN

    def _leans_as_truncation_does(self, eps: float) -> bool:
        lowest, highest = (bound * eps for bound in t.TRUNCATION_GAIN)
        highest = min(highest, self.baseline_gain - t.TRUNCATION_BELOW_BASELINE * eps, -self._gain_noise)
        is_small = self.error <= t.TRUNCATION_MAX_ERROR * eps
        return lowest < self.gain < highest and is_small and abs(self.baseline_gain) <= t.UNBIASED_BASELINE * eps

    def truncates(self, eps: float) -> bool:
        """Whether the error is that of truncating to a format with this eps."""
        if eps <= t.LEAST_EPS or not self._leans_as_truncation_does(eps):
            return False
        typical_value = self.size[:, None] / self.exact.shape[-1] ** 0.5
        nonzero = self.exact.abs() > t.NOT_NEAR_ZERO * typical_value
        exact = self.exact[nonzero]
        loss = 1 - self.candidate[nonzero] / exact
        low_in_binade = exact.frexp().mantissa.abs() < 0.5**0.5
        is_even = loss[low_in_binade].mean() < t.LOW_BINADE_LOSS * loss[~low_in_binade].mean()
        if self.gain < t.ONE_TRUNCATION * eps and is_even:
            return False
        if self.point.norm_input is not None:  # a norm may round to nearest after it has truncated
            return True
        return bool((loss > 0).sum() > t.TOWARD_ZERO * (loss != 0).sum())

    def _is_too_large(self) -> bool:
        within_noise = max(self.error, self.rank_gap) <= t.TOO_LARGE * self.floor  # false for NaN
        has_outlier = (self.errors > t.OUTLIER * self._token_floors).any()
        return not within_noise or bool(has_outlier)

    def _has_offset(self) -> bool:
        limit = max(t.OFFSET_FLOORS * self.floor, t.TOO_LARGE * self.baseline_offset, t.OFFSET_SHARE * self.error)
        return len(self.errors) >= t.TOKENS_FOR_AN_OFFSET and bool(self.offset > limit)

    @cached_property
    def status(self) -> str:
        if not len(self.errors):
            return NOISE
        if not self.is_choice and not self.size.isfinite().all():
            return DOUBTFUL  # the reference itself is not finite
        if self._is_too_large() or self.has_live_padding or self.missing_columns:
            return FAULT
        if self.is_choice:
            return NOISE
        if (
            abs(self.gain) > self.gain_limit
            or self.truncates(self.eps)
            or self._has_offset()
            or self.stretch is not None
        ):
            return FAULT
        could_hide_anything = t.TOO_LARGE * self.floor > 1
        return DOUBTFUL if self.error > t.DOUBTFUL * self.floor or could_hide_anything else NOISE
