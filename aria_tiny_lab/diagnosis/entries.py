"""Hold single entries to the noise floor.

The norm of a row hides a few wrong ones, and one wrong logit is a wrong token. Tensors are [tokens, width].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aria_tiny_lab.diagnosis import thresholds as t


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
