"""What two runs' logprobs show when they are held to one size of rounding: a fault, a reason to doubt, or neither.

Rounding moves every logit by about one *step*. So the typical position is held to that, and so is each single entry.
Only a router flip may exceed it, and only in a model with routers. An excuse has to fit: a flip moves all the logits of
a position together, at a few scattered positions.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aria_tiny_lab.core.reply import Token
from aria_tiny_lab.tool.findings import Finding, doubt, logic_bug, precision_defect
from aria_tiny_lab.tool.logprobs.positions import Alignment, Position
from aria_tiny_lab.tool.logprobs.thresholds import (
    CONFIDENT_LEAD,
    CONFIDENT_PROBABILITY,
    ENOUGH_ENTRIES,
    ENOUGH_POSITIONS,
    FAULT,
    FLOAT32_STEP,
    GROSS,
    IMPOSSIBLE,
    LARGE,
    LEAST_FLIP_RATE,
    MANY_FLIPS,
    NOISE,
    SOME_FLIPS,
    UNLIKELY,
    entry_limit,
)

_COMPARE_MODULES = "Compare the modules instead, with `aria-lab check` or `diagnose`."


class Stretch(NamedTuple):
    chosen: np.ndarray  # which positions
    chance: float  # how many like it chance would give, in a run of this size


def _runs(large: np.ndarray, sequences: np.ndarray) -> Iterator[np.ndarray]:
    """The longest unbroken run within a sequence."""
    starts = large & (~np.roll(large, 1) | (np.diff(sequences, prepend=-1) != 0))
    run_numbers = np.cumsum(starts) * large
    yield run_numbers == np.bincount(run_numbers[large]).argmax()


def _groups(large: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """The sequence, or the position across sequences, that has most large errors among those that have little else."""
    counts, sizes = np.bincount(labels, large), np.bincount(labels)
    counts[counts < (1 - MANY_FLIPS) * sizes] = 0
    if counts.any():
        yield labels == counts.argmax()


def _chance(chosen: np.ndarray, large: np.ndarray) -> float:
    size, hits = int(chosen.sum()), int(large[chosen].sum())
    rate = max(large[~chosen].sum() / max(len(large) - size, 1), LEAST_FLIP_RATE)
    log_ways = math.lgamma(size + 1) - math.lgamma(hits + 1) - math.lgamma(size - hits + 1)
    return len(large) * math.exp(min(log_ways + hits * math.log(rate), 0))


def least_likely(large: np.ndarray, sequences: np.ndarray, positions: np.ndarray) -> Stretch:
    """Each argument has a value for each compared position, in order."""
    if not large.any():
        return Stretch(large, math.inf)
    candidates = [*_runs(large, sequences), *_groups(large, sequences), *_groups(large, positions)]
    return min((Stretch(chosen, _chance(chosen, large)) for chosen in candidates), key=lambda each: each.chance)


def nats(value: float, digits: int = 2) -> str:
    number = f"{value:.{digits}g}"
    return "1 nat" if number == "1" else f"{number} nats"


class Blame(NamedTuple):
    cause: Finding
    blamed: np.ndarray  # which positions


class Evidence:
    """Each array has one value for each compared position."""

    def __init__(self, alignment: Alignment, step: float, moe: bool) -> None:
        self.alignment, self.step = alignment, step
        self.in_16_bits = step > FLOAT32_STEP
        self.allows_flips = moe and self.in_16_bits  # in float32, a router is as good as never tied
        self.errors, self.sequences, self.sure = self.column("error"), self.column("sequence"), self.column("sure")
        self.typical = float(np.median(self.errors))
        self.is_short = self.in_16_bits and len(self.errors) < ENOUGH_POSITIONS
        # A deep model scatters by more than a step, so single entries are held to what the run itself shows.
        self.floor = float(np.clip(np.median(self.column("scatter")), step, NOISE * step))
        self.entry_limit = entry_limit(self.floor)
        self.suspect = self.column("largest_error") > self.entry_limit
        self.large = self.column("largest_error") > LARGE * self.floor
        self.stands_out = self.column("outlier") > LARGE * np.maximum(self.column("scatter"), self.floor)
        self.stretch = least_likely(self.large, self.sequences, self.column("position"))
        is_confident = self.column("top_probability") > CONFIDENT_PROBABILITY
        self.overturned = is_confident & (self.column("lead") > CONFIDENT_LEAD)
        self.in_nats = f"the typical position differs by {nats(self.typical)}"
        in_steps = f"{self.in_nats}, which is {self.typical / step:.1f} steps of 16-bit rounding"
        self.in_words = in_steps if self.in_16_bits else self.in_nats

    def column(self, name: str) -> np.ndarray:
        return np.array([getattr(position, name) for position in self.alignment.positions])

    def first(self, chosen: np.ndarray) -> Position:
        return self.alignment.positions[chosen.argmax()]

    def named(self, token: Token) -> str:
        name = self.alignment.names.get(token) or token
        return f"token {name!r}"

    def _share(self, chosen: np.ndarray) -> str:
        return f"{chosen.sum()} of {len(chosen)} positions"

    def not_a_number(self) -> Blame | None:
        broken = np.isnan(self.errors)
        if not broken.any():
            return None
        sentence = f"logprobs are NaN at {self._share(broken)}, as after an overflow."
        return Blame(precision_defect("NaN", sentence, positions=int(broken.sum())), broken)

    def masked_token(self) -> Blame | None:
        masked = self.column("masked") > 0
        if not masked.any():
            return None
        first = self.first(masked)
        others = f", with {first.masked - 1} more tokens," if first.masked > 1 else ""
        sentence = f"{self.named(first.outlier_token)}{others} is masked on one side only, at {self._share(masked)}."
        return Blame(logic_bug("masked token", sentence, tokens=first.masked, positions=int(masked.sum())), masked)

    def _most_positions(self) -> Blame | None:
        if self.typical <= FAULT * self.step or self.is_short:
            return None
        cause = logic_bug("most positions", f"{self.in_words}.", typical=self.typical)
        return Blame(cause, self.errors > FAULT * self.step)

    def _confident_choice(self) -> Blame | None:
        moved = self.column("gap_moved")
        blamed = self.sure & self.suspect & self.overturned & (moved > 2 * GROSS)  # two tokens, each grossly wrong
        if not blamed.any():
            return None
        most = float(moved[blamed].max())
        sentence = f"a confident choice is overturned: the gap between two tokens moves by {nats(most)}."
        others = self._impossible_stretch if self.allows_flips else self.large & self.sure
        return Blame(logic_bug("confident choice", sentence, gap_moved=most), blamed | others)

    def _some_tokens(self) -> Blame | None:
        tokens = self.alignment.wrong_tokens
        if not tokens:
            return None
        sentence = (
            f"{len(tokens)} tokens of the vocabulary, from {tokens[0]} to {tokens[-1]}, differ at most positions."
        )
        if len(tokens) == 1:
            sentence = f"{self.named(tokens[0])} differs at most positions."
        return Blame(logic_bug("some tokens", sentence, tokens=len(tokens)), self.column("outlier") > self.floor)

    def _single_entries(self) -> Blame | None:
        blamed = self.stands_out & self.sure
        if self.allows_flips:  # in a short list, a flip can move one entry far and the others little, by chance
            blamed &= self.column("entries") >= ENOUGH_ENTRIES
        if not blamed.any():
            return None
        first = self.first(blamed)
        sentence = (
            f"a few logits are wrong at {self._share(blamed)}. At the first, {self.named(first.outlier_token)} is "
            f"{nats(first.outlier)} off, while the other tokens scatter by {nats(first.scatter)}."
        )
        return Blame(logic_bug("single entries", sentence, error=first.outlier, positions=int(blamed.sum())), blamed)

    @property
    def _impossible_stretch(self) -> np.ndarray:
        return self.large & self.stretch.chosen & (self.stretch.chance < IMPOSSIBLE)

    def _some_positions(self) -> Blame | None:
        large = self.large & self.sure
        sentence = f"at {self._share(large)}, a likely token's logprob differs by more than {nats(LARGE * self.floor)}"
        if large.any() and (not self.allows_flips or (large.mean() > MANY_FLIPS and not self.is_short)):
            return Blame(logic_bug("some positions", f"{sentence}.", positions=int(large.sum())), large)
        if self._impossible_stretch.any():
            sentence += ". They lie together, as router flips do not."
            return Blame(logic_bug("stretch", sentence, positions=int(large.sum())), self._impossible_stretch)
        return None

    def fault(self) -> Blame | None:
        judges = (
            self.not_a_number,
            self.masked_token,
            self._most_positions,
            self._confident_choice,
            self._some_positions,
            self._some_tokens,
            self._single_entries,
        )
        return next(filter(None, (judge() for judge in judges)), None)

    def _not_excused(self) -> np.ndarray:
        """The suspect positions that a router flip does not account for."""
        if not self.allows_flips:
            return self.suspect
        if self.large.mean() > SOME_FLIPS:
            return self.large
        half_the_height = self.column("assumed_step") * 2**6  # the assumed step is 2**-7 of the logits' height
        is_too_far = self.errors > np.minimum(GROSS, half_the_height)
        # A short list cannot show that all the logits moved, so there no single one may move that far either.
        is_too_far |= (self.column("entries") < ENOUGH_ENTRIES) & (self.column("largest_error") > GROSS)
        lies_together = self.stretch.chosen & (self.stretch.chance < UNLIKELY)
        return self.large & (is_too_far | lies_together | self.column("is_rescaled"))

    def _noisy_sequences(self) -> np.ndarray:
        """The positions of sequences whose typical error is that of a fault. A sequence may have a coarser grid."""
        in_steps = self.errors / np.clip(self.column("grid"), self.step, NOISE * self.step)
        parts = np.split(in_steps, np.flatnonzero(np.diff(self.sequences)) + 1)
        is_noisy = [len(part) >= ENOUGH_POSITIONS and np.median(part) > FAULT for part in parts]
        return np.repeat(is_noisy, list(map(len, parts)))

    def doubt(self) -> Blame | None:
        """Why this is not rounding noise, though it is no clear fault."""
        everywhere = np.full(len(self.errors), True)
        if self.is_short and self.errors.max() > NOISE * FLOAT32_STEP:
            sentence = f"{self.in_words}, on too few positions. Score {ENOUGH_POSITIONS} or more on both sides."
            return Blame(doubt("too few positions", sentence), everywhere)
        if self.typical > NOISE * self.step:
            return Blame(doubt("near the floor", f"{self.in_words}. {_COMPARE_MODULES}"), everywhere)
        reasons = {
            "a confident first choice changes": self.overturned,
            "a single logit is far off": self.stands_out,
            "a likely token is further off than rounding explains": self._not_excused(),
            "a whole sequence is further off than the others": self._noisy_sequences(),
        }
        for reason, chosen in reasons.items():
            if chosen.any():
                sentence = f"{reason}, at {self._share(chosen)}, from {self.first(chosen).place}. {_COMPARE_MODULES}"
                return Blame(doubt("near the floor", sentence), chosen)
        return None
