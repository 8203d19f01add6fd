"""One point's error beside its noise floor, and the tests that say whether the run's own dtype can account for it.

The candidate and the baseline, a sound run in the same dtype, are both measured against the exact run. The error is
held to the floor at every scale: in the whole run, in each stretch of tokens, in each token, and in each single entry.
A mean over the whole run would drown a fault in a few tokens, and the norm of a row would hide one wrong logit.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.point import Choice, Point

Gain = TypeVar("Gain", float, Tensor)

NOISE, DOUBTFUL, FAULT = "noise", "doubtful", "fault"


def _mean_of_neighbours(values: Tensor) -> Tensor:
    """Over each run of `NARROW` channels. One attention head can be noisier than the rest, for one token."""
    width = values.shape[-1]
    means = F.avg_pool1d(values[None], min(t.NARROW, width), ceil_mode=True)[0]
    return means.repeat_interleave(t.NARROW, -1)[:, :width]


def in_floors(candidate: Tensor, baseline: Tensor, exact: Tensor, size: Tensor, eps: float) -> Tensor:
    """Each entry's error over its own floor: the baseline's error near it and in its channel, and one cast of it."""
    noise = (baseline - exact).float().abs_().nan_to_num_(0, 0, 0)
    magnitude, size = exact.float().abs(), size.float()[:, None]
    floors = torch.maximum(_mean_of_neighbours(noise), (noise / size).mean(0) * size)
    floors = floors.add_(magnitude.add_(magnitude.mean(-1, keepdim=True)), alpha=t.ONE_CAST * eps)
    # Those means hide a lone entry whose terms nearly cancel, and which the sound run therefore gets as wrong.
    floors = torch.maximum(floors, noise.div_(t.DOUBTFUL))
    errors = (candidate - exact).float().abs_().div_(floors.clamp_min_(torch.finfo(floors.dtype).tiny))
    # A kernel that is noisier throughout is judged by the size of its whole error.
    return errors / errors.clamp_max(t.DOUBTFUL).mean(-1, keepdim=True).clamp_min(1)


def regrets(candidate: Tensor, baseline: Tensor, exact: Tensor, eps: float) -> Tensor:
    """For each row of logits: how far the candidate's best lies below the true best, in units of the logits' noise."""
    best = exact.topk(min(t.NARROW, exact.shape[-1]))
    regret = best.values[:, 0] - exact.gather(-1, candidate.argmax(-1, keepdim=True))[:, 0]
    noise = (baseline.gather(-1, best.indices) - best.values).abs().nan_to_num(0, 0, 0).amax(-1)
    return (regret / noise.maximum(eps / 2 * best.values[:, 0].abs())).nan_to_num(0)


def typical_gain(candidate: Tensor, exact: Tensor) -> float:
    """The mean relative error, in which every entry that is not near zero counts the same."""
    counts = exact.abs() > exact.abs().median(-1, keepdim=True).values
    return (candidate[counts] / exact[counts] - 1).mean().item()


def rounded_factors(factors: list[float], dtype: torch.dtype) -> float:
    """The gain that a kernel may have if it keeps these constants in that dtype."""
    exact = torch.tensor(factors, dtype=torch.float64).unique()
    return (exact.to(dtype) / exact - 1).abs().nan_to_num(0, 0, 0).sum().item()


def _means(values: Tensor, length: int) -> Tensor:
    """Of every stretch of that length."""
    totals = F.pad(values.double().cumsum(0), (1, 0))
    return (totals[length:] - totals[:-length]) / length


def _lengths(tokens: int, shortest: int) -> Iterator[int]:
    length = shortest
    while length < tokens:
        yield length
        length *= 2


def _worst(excesses: dict[int, Tensor], tokens: int) -> Tensor | None:
    """A mask of the stretch that is furthest beyond its limit, if any is. `excesses` are by length."""
    length = max(excesses, key=lambda each: excesses[each].max().item(), default=None)
    if length is None or not excesses[length].max() > 1:
        return None
    start = int(excesses[length].argmax())
    mask = torch.zeros(tokens, dtype=torch.bool, device=excesses[length].device)
    mask[start : start + length] = True
    return mask


def too_large(errors: Tensor, floors: Tensor) -> Tensor | None:
    """Each argument has a value for each token, request by request."""
    squares = (errors / (t.STRETCH_TOO_LARGE * floors)).square()
    if not (squares > 1).any():
        return None
    return _worst({n: _means(squares, n) for n in _lengths(len(errors), t.FEW_TOKENS)}, len(errors))


def harmless_gain(baseline_gain: Gain, eps: float) -> Gain:
    """What any number of tokens may lean by."""
    return t.ROUNDED_CONSTANT * eps + t.BASELINE_GAIN * abs(baseline_gain)


def _gain_limits(baseline_gains: Tensor, chance: Tensor, eps: float, length: int) -> Tensor:
    """For each stretch of that length. `chance` is how far rounding can take each single token's gain."""
    return harmless_gain(_means(baseline_gains, length), eps) + (_means(chance.square(), length) / length).sqrt()


def leaning(gains: Tensor, baseline_gains: Tensor, chance: Tensor, eps: float) -> Tensor | None:
    excesses = {
        length: _means(gains, length).abs() / _gain_limits(baseline_gains, chance, eps, length)
        for length in _lengths(len(gains), 1)
    }
    return _worst(excesses, len(gains))


def rms(values: Tensor) -> float:
    return vector_norm(values, dtype=torch.float64).item() / math.sqrt(values.numel() or math.nan)


def _overturned_margin(choice: Choice, baseline_scores: Tensor) -> Tensor:
    """For each token: by how much it passed over a better option, as a multiple of the scores' own noise."""
    noise = (baseline_scores - choice.scores).nan_to_num(0).abs().amax(-1)
    least = t.LEAST_EPS * choice.scores.nan_to_num(0, 0, 0).abs().amax(-1)
    return (choice.overturned_by / noise.clamp_min(noise.median()).maximum(least)).nan_to_num(0)


class _Errors(NamedTuple):
    sizes: Tensor  # each token's relative error
    gains: Tensor  # each token's error along its exact value
    offset: Tensor  # the size of the error that all tokens have in common


class Evidence:
    """Tensors here are [judged tokens, width]. Only padding and tokens that the candidate never computed are left out.

    `baseline_scores` are those of the top-k choices that this point is to answer for, by their serial numbers.
    """

    def __init__(
        self,
        point: Point,
        baseline: Tensor,
        mask: Tensor,
        rank_gap: float = 0.0,
        baseline_scores: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.point, self.rank_gap = point, rank_gap
        self._whole_baseline, self._baseline_scores, self._mask = baseline, baseline_scores or {}, mask
        self._choose_tokens(mask)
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

    def _choose_tokens(self, mask: Tensor) -> None:
        self._real = mask.to(self.point.reference.device).bool()
        if len(self._real) != len(self.point.reference):  # one row serves the whole batch
            self._real = self._real.any(0, keepdim=True)
        self.judged = self._real
        if self.point.present is not None:
            self.judged = self.judged & self.point.present.to(self._real.device)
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

    def among(self, tokens: Tensor) -> "Evidence":
        """The evidence of some of the judged tokens alone."""
        present = torch.zeros_like(self.judged)
        present[self.request[tokens], self.position[tokens]] = True
        point = replace(self.point, present=present)
        return Evidence(point, self._whole_baseline, self._mask, self.rank_gap, self._baseline_scores)

    def with_baseline(self, rows: Tensor) -> "Evidence":
        """The evidence if a sound run gave these values."""
        baseline = self._whole_baseline.clone()
        baseline[self.request, self.position, : rows.shape[-1]] = rows.to(baseline.dtype)
        return Evidence(self.point, baseline, self._mask, self.rank_gap)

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
        self.is_the_baseline = self.candidate.dtype == self.baseline.dtype and (
            self.candidate.data_ptr() == self.baseline.data_ptr() or torch.equal(self.candidate, self.baseline)
        )
        if not self.is_the_baseline:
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
        if len(self.gains) < t.FEW_TOKENS:
            return too_large
        harmless = harmless_gain(self.baseline_gain, self.eps)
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

    @property
    def token_gain_limits(self) -> Tensor:
        return harmless_gain(self.baseline_gains, self.eps) + self._gain_by_chance

    @cached_property
    def token_limits(self) -> tuple[float, float]:
        """The gain, and the error of any kind, that would be seen in whichever single token hides them best."""
        error_limit = t.OUTLIER * self._token_floors.max().item()
        return min(self.token_gain_limits.max().item(), error_limit), error_limit

    @cached_property
    def stretch(self) -> Tensor | None:
        """Some tokens in a row that are wrong together, however right the others are."""
        is_tiny = self.is_choice or self.errors.max() <= t.ROUNDED_CONSTANT * self.eps
        if is_tiny or not math.isfinite(self.error):
            return None
        stretch = too_large(self.errors, self._token_floors)
        if stretch is None and self.gains.abs().max() > t.ROUNDED_CONSTANT * self.eps:
            return leaning(self.gains, self.baseline_gains, self._gain_by_chance, self.eps)
        return stretch

    @cached_property
    def wrong(self) -> Tensor:
        """The tokens whose own error is beyond the noise, or is NaN."""
        return ~(self.errors <= t.TOO_LARGE * self.floors.clamp_min(self.floors.median()))

    @cached_property
    def entry_errors(self) -> Tensor:
        """Each entry's error, as a multiple of what rounding gives that entry."""
        return in_floors(self.candidate, self.baseline, self.exact, self.size, self.eps)

    @cached_property
    def regrets(self) -> Tensor:
        if not self.point.is_logits:
            return torch.zeros_like(self.errors)
        return regrets(self.candidate, self.baseline, self.exact, self.eps)

    @property
    def other_first_choice(self) -> Tensor:
        """The tokens whose best logit is one that rounding could not have made the best."""
        return self.regrets > t.TIED

    @cached_property
    def _choices(self) -> list[Choice]:
        known = self._baseline_scores
        return [
            each for each in self.point.choices if each.serial in known and each.scores.shape[:2] == self.judged.shape
        ]

    @cached_property
    def overturned_margins(self) -> Tensor:
        margins = [_overturned_margin(choice, self._baseline_scores[choice.serial]) for choice in self._choices]
        return self.pick(torch.stack(margins).amax(0)) if margins else torch.zeros_like(self.errors)

    @property
    def other_experts(self) -> Tensor:
        """The tokens for which the candidate chose an expert that was not tied with the right one."""
        return self.overturned_margins > t.TIED

    @cached_property
    def tied_tokens(self) -> int:
        """Those for which the candidate chose another expert than an exact run does, and the reference followed it."""
        overturned = [self.pick(choice.overturned_by > 0) for choice in self._choices]
        return int(torch.stack(overturned).any(0).sum()) if overturned else 0

    @property
    def margins_are_narrow(self) -> bool:
        return all(self.pick(each.overturned_by <= each.narrow_margin).all() for each in self._choices)

    @property
    def has_live_padding(self) -> bool:
        if not self.extra_columns:
            return False
        return not (self.pick(self.point.candidate[..., -self.extra_columns :]) <= t.MASKED_LOGIT).all()  # or NaN

    def _is_too_large(self) -> bool:
        within_noise = max(self.error, self.rank_gap) <= t.TOO_LARGE * self.floor  # false for NaN
        has_outlier = (self.errors > t.OUTLIER * self._token_floors).any()
        return not within_noise or bool(has_outlier)

    @property
    def offset_limit(self) -> float:
        return max(t.OFFSET_FLOORS * self.floor, t.TOO_LARGE * self.baseline_offset, t.NEARLY_ALL * self.error)

    def _has_offset(self) -> bool:
        return len(self.errors) >= t.TOKENS_FOR_A_TREND and bool(self.offset > self.offset_limit)

    @cached_property
    def lean_limit(self) -> float:
        least = t.LEAN * self.eps + rounded_factors(self.point.factors, self.baseline.dtype)
        return max(least + t.BASELINE_GAIN * abs(self.baseline_gain), self._gain_noise)

    def _leans(self) -> bool:
        """A gain under `gain_limit` may come from a few large channels. It counts if the typical entry has it too."""
        if self.eps <= t.LEAST_EPS or abs(self.gain) <= self.lean_limit:
            return False
        return typical_gain(self.candidate, self.exact) * math.copysign(1, self.gain) > self.lean_limit

    @cached_property
    def values_are_wrong(self) -> bool:
        if self._is_too_large() or self.has_live_padding or self.missing_columns:
            return True
        if self.is_choice or self.is_the_baseline:
            return False
        if abs(self.gain) > self.gain_limit or self._leans() or self._has_offset() or self.stretch is not None:
            return True
        return bool(self.entry_errors.max() > t.WRONG_ENTRY or self.other_first_choice.any())

    @cached_property
    def status(self) -> str:
        if not len(self.errors):
            return NOISE
        if not self.is_choice and not self.size.isfinite().all():
            return DOUBTFUL  # the reference itself is not finite
        if self.values_are_wrong or (self._baseline_scores and self.other_experts.any()):
            return FAULT
        could_hide_anything = t.TOO_LARGE * self.floor > 1
        return DOUBTFUL if self.error > t.DOUBTFUL * self.floor or could_hide_anything else NOISE
