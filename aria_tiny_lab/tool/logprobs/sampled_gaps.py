"""Is the gap between two sides' sampled logprobs more than rounding gives?

Rounding gives gaps that are small, and that fall as often on one side as on the other. So the tokens are grouped in
several ways, and each group is held to both. This finds a fault whether or not `sampled_causes.py` has a name for it.

A *gap* is the candidate's logprob minus the reference's. The figures below were measured on SmolLM2-135M and
Granite 3.1 1B-A400M, with rollouts like those of `benchmarks/sampled.py`.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from aria_tiny_lab.tool.logprobs.sampled_arrays import Tokens
from aria_tiny_lab.tool.logprobs.thresholds import FLOAT32_STEP, IMPOSSIBLE, UNLIKELY

# A token is uncertain below this logprob, which is a probability of 82%. Likelier ones move a tenth as far.
UNCERTAIN = -0.2
# The mean gap of uncertain tokens that rounding may give, in nats. SmolLM2 gives 0.046, 0.005 and 0.000003.
MEAN_GAP = {"bfloat16": 0.075, "float16": 0.01, "float32": FLOAT32_STEP}
# Routers raise that limit by this factor in 16 bits, since rounding can change a token's experts. Granite gives 0.062.
WITH_ROUTERS = 1.3
# Any group may hold one such flip besides, of this many nats. One of Granite's tokens in a thousand moves by over 0.5,
# and a flip moves the tokens after it too.
ONE_FLIP = 0.75
# A part of a run may have this many times the whole run's mean gap. SmolLM2's worst sequence has 2.0.
UNEVEN = 2.5
# A sequence's log-odds may move this many times as far as those of the others, besides chance. With routers
# there is no such limit, since one sound sequence of Granite's moves four times as far.
ODDS_OF_OTHERS = 3
# A mean gap is a fault at this many limits. Below that, a deeper model or a quantised engine might give it.
FAR_BEYOND = 4
# One token's gap, in limits: inconclusive above the first, and a fault above the second. SmolLM2 reaches 13.3.
SUSPECT_TOKEN, WRONG_TOKEN = 15, 26
# It is inconclusive too if this share of the tokens is half as far off as a suspect one. SmolLM2 has 0.07%.
HEAVY_TAIL = 0.015
# The share of tokens that may be suspect, with router flips and without. Sound runs are too short to rule these out.
# Any wrong token is still inconclusive, and more than this share of them is a fault.
FLIPS, RARE = 0.01, 1e-4
# A group leans if its gaps to one side outweigh the others by this share of the sum. SmolLM2's whole pool reaches 0.1.
LEAN = 0.3
# A gap below this many limits has no side: a log-softmax in bfloat16 rounds every logprob above -0.004 up to 0.
NEGLIGIBLE = 1 / 16
# A group has a mean from this many tokens. Fewer are judged one by one.
LEAST_GROUP = 4


class Excess(NamedTuple):
    """Some tokens whose gaps rounding does not explain."""

    kind: str  # "size", "lean", "single tokens" or "odds"
    chosen: np.ndarray
    is_fault: bool  # otherwise, it is a reason to doubt


def deviations(chance: float, groups: int) -> float:
    """How many standard deviations the worst of several groups exceeds with at most this chance."""
    return math.sqrt(2 * math.log(max(groups, 1) / chance))


def _rest(logprobs: np.ndarray) -> np.ndarray:
    """The probability of all the other tokens."""
    return -np.expm1(np.minimum(logprobs, 0))


class Gaps:
    """Each array has one value for each token."""

    def __init__(self, tokens: Tokens, dtype: str, moe: bool) -> None:
        self.tokens, self.dtype, self.moe = tokens, dtype, moe
        self.allows_flips = moe and dtype != "float32"  # in float32, a router is as good as never tied
        self.excused = FLIPS if self.allows_flips else RARE
        self.gap = tokens.candidate - tokens.reference
        self.size = np.abs(self.gap)
        self.level = (tokens.candidate + tokens.reference) / 2
        # Tokens that agree exactly may be padding or a copied prompt, so they must not dilute a mean.
        self.is_telling = (np.minimum(tokens.reference, tokens.candidate) < UNCERTAIN) & (self.size > 0)
        self.limit = MEAN_GAP[dtype]
        self.mean_limit = self.limit * (WITH_ROUTERS if self.allows_flips else 1)
        self.negligible = max(NEGLIGIBLE * self.limit, FLOAT32_STEP / 4)
        self.typical = self.mean_size(self.is_telling)
        # From -1 to 1: each gap against the noise of a token that likely, so that no token can outweigh the rest.
        noise = self.typical * _rest(self.level) + self.negligible
        self.side = np.clip(self.gap / noise, -1, 1) * (self.size > self.negligible)
        lengths = np.bincount(tokens.sequence)
        self.step = np.arange(len(self.gap)) - (lengths.cumsum() - lengths)[tokens.sequence]  # 0 for a first token
        self.steps_left = lengths[tokens.sequence] - 1 - self.step

    def only(self, chosen: np.ndarray) -> "Gaps":
        return Gaps(self.tokens.only(chosen), self.dtype, self.moe)

    @cached_property
    def is_original(self) -> np.ndarray:
        """False where a token repeats one of another sequence, rounding and all, and so is no further evidence."""
        _, firsts = np.unique(self.level + math.pi * self.step, return_index=True)
        return np.bincount(firsts, minlength=len(self.gap)) > 0

    def mean_size(self, chosen: np.ndarray) -> float:
        """Among the uncertain tokens of those chosen."""
        sizes = self.size[chosen & self.is_telling]
        return float(sizes.mean()) if len(sizes) else 0.0

    def _groupings(self) -> Iterator[np.ndarray]:
        """Each gives every token the number of its group."""
        yield np.zeros_like(self.step)
        yield np.digitize(self.level, [-6, -3, -1, UNCERTAIN])
        yield (self.level > -1).astype(int)
        yield self.tokens.sequence
        yield 4 * self.step // (self.step.max() + 1)
        yield self.step
        yield self.steps_left
        yield self.step % 16  # the place in a block of the cache
        for width in (8, 64):  # stretches of one sequence
            yield np.cumsum(self.step % width == 0)

    def too_large(self, groups: np.ndarray) -> np.ndarray:
        """For each group, its mean gap as a multiple of what rounding may give a group of that size."""
        limit = np.clip(UNEVEN * self.typical, self.mean_limit / 2, self.mean_limit)
        counts = np.maximum(np.bincount(groups, self.is_telling), 1)
        means = np.bincount(groups, self._counted_sizes) / counts
        allowed = limit * (1 + deviations(UNLIKELY, len(counts)) / np.sqrt(counts))
        allowed += self.allows_flips * ONE_FLIP / counts
        return means / allowed * (counts >= LEAST_GROUP)

    @cached_property
    def _counted_sizes(self) -> np.ndarray:
        most = SUSPECT_TOKEN * self.limit if self.allows_flips else np.inf  # so that one flip cannot raise a mean far
        return np.minimum(self.size, most) * self.is_telling

    def _sizes(self, groups: np.ndarray) -> Excess | None:
        ratios = self.too_large(groups)
        if ratios.max() <= 1:
            return None
        return Excess("size", (ratios > 1)[groups], is_fault=ratios.max() > FAR_BEYOND)

    def _leans(self, groups: np.ndarray) -> Excess | None:
        sides = self.side * self.is_original
        net = np.abs(np.bincount(groups, sides))
        net *= net > LEAN * np.bincount(groups, np.abs(sides))
        strength = net / np.sqrt(np.bincount(groups, sides**2) + 1e-9)
        leaning = strength > deviations(UNLIKELY / 10, len(net))  # there are ten groupings
        if not leaning.any():
            return None
        return Excess("lean", leaning[groups], is_fault=strength.max() > deviations(IMPOSSIBLE, len(net)))

    def _odds_moved(self, least_rest: float) -> np.ndarray:
        """Rounding moves a token's log-odds, so it cannot take 99% to 60%. `least_rest` spares the most certain."""
        rests = (_rest(self.tokens.reference) + least_rest) / (_rest(self.tokens.candidate) + least_rest)
        return self.size + np.abs(np.log(rests))

    def _confident_sequences(self) -> Excess | None:
        """A sequence with few uncertain tokens has small gaps whatever is wrong, so this judges its odds."""
        if self.allows_flips:
            return None
        moved = np.minimum(self._odds_moved(least_rest=0.005), SUSPECT_TOKEN * self.limit)
        counted, sequence = self.size > self.negligible / 4, self.tokens.sequence
        counts, totals = np.bincount(sequence, counted), np.bincount(sequence, moved * counted)
        others = (totals.sum() - totals) / np.maximum(counts.sum() - counts, 1)
        limit = np.maximum(self.mean_limit, ODDS_OF_OTHERS * others)
        allowed = limit * (counts + deviations(UNLIKELY, len(counts)) * np.sqrt(counts))
        is_off = (totals > allowed) & (counts >= LEAST_GROUP) & (others > 0)
        return Excess("odds", is_off[sequence], is_fault=False) if is_off.any() else None

    def _single_tokens(self) -> Excess | None:
        moved = self._odds_moved(least_rest=0.1) / self.limit
        wrong = self.size > WRONG_TOKEN * self.limit
        suspect, in_the_tail = moved > SUSPECT_TOKEN, moved > SUSPECT_TOKEN / 2
        if wrong.any() or suspect.mean() > self.excused:
            return Excess("single tokens", suspect, is_fault=wrong.mean() > self.excused)
        if in_the_tail.sum() > max((HEAVY_TAIL + 2 * self.excused) * len(moved), 2):
            return Excess("single tokens", in_the_tail, is_fault=False)
        return None

    @cached_property
    def excesses(self) -> list[Excess]:
        found = [judge(groups) for groups in self._groupings() for judge in (self._sizes, self._leans)]
        return list(filter(None, [*found, self._single_tokens(), self._confident_sequences()]))
