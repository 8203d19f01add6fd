"""What two runs' logprobs show: a fault, a reason to doubt, or neither.

The yardstick is read from the data. Logits that were rounded to 16 bits lie on a grid, and rounding moves them by
about one *step* of it. A router flip makes a few scattered positions differ hugely in a sound model, so those pass.
"""

from typing import NamedTuple

import numpy as np

from aria_tiny_lab.diagnosis.findings import Finding, logic_bug, precision_defect
from aria_tiny_lab.servers.positions import Alignment
from aria_tiny_lab.servers.stretches import least_likely

# Chapter 12 and benchmarks/false_alarms.py measure the error rates that these give. In steps:
NOISE, FAULT = 2, 4  # for the typical position
LARGE = 8  # for one position
CONFIDENT = 32  # for the gap between two first choices
SOME_LARGE, MANY_LARGE = 0.12, 0.25  # shares of the positions
# In nats:
FLOAT32_NOISE = 1e-3
_CONFIDENT_GAP = 4
_GROSS = 0.6  # no rounding does this to the typical position, however few there are
_BEYOND_A_FLIP = 1.5  # for one position
_BEYOND_A_FLIP_STEPS = 64  # of the assumed ones: half the height of the best logit above the mean
_WIDE_HEAD, _WIDE_HEAD_STEPS = 0.05, 0.5  # less than both could be a 16-bit model whose head works in float32
_FLOAT32_OUTLIER = 1e-2
_FAR_TOKEN_FLOORS, _FAR_TOKEN_ERRORS = 16, 8  # the largest of 100,000 normal errors is under 5 times their rms
_UNLIKELY, IMPOSSIBLE = 1e-2, 1e-7  # chances of a stretch of large errors
_ENOUGH_POSITIONS = 8
_STEP_OF_SPREAD = 2**-8  # logits near zero have a fine grid, and are no less noisy for that
_FLOAT16_STEP = 1 / 8  # of bfloat16's


def nats(value: float, digits: int = 2) -> str:
    number = f"{value:.{digits}g}"
    return "1 nat" if number == "1" else f"{number} nats"


class Blame(NamedTuple):
    cause: Finding
    blamed: np.ndarray  # which positions


class Evidence:
    def __init__(self, alignment: Alignment, dtype: str | None) -> None:
        self.alignment, self.dtype = alignment, dtype
        self.errors, self.sequences = self.column("error"), self.column("sequence")
        self._choose_step()
        self.floor = self.step if self.in_16_bits else FLOAT32_NOISE
        self.typical = float(np.median(self.errors))
        self.large = self.errors > LARGE * self.step
        self.stretch = least_likely(self.large, self.sequences, self.column("position"))
        self.is_short = len(self.errors) < _ENOUGH_POSITIONS
        self.in_nats = f"the typical position differs by {nats(self.typical)}"
        self.in_steps = f"{self.in_nats}, which is {self.typical / self.step:.1f} steps of 16-bit rounding"

    def column(self, name: str) -> np.ndarray:
        return np.array([getattr(position, name) for position in self.alignment.positions])

    def _choose_step(self) -> None:
        """`step` is that of the dtype that should have run, and `widest_step` what any 16 bits could excuse."""
        grid = float(np.quantile(self.column("grid"), 0.5, method="lower"))
        least, assumed = np.median(self.column("spread")) * _STEP_OF_SPREAD, np.median(self.column("assumed_step"))
        self.in_16_bits = self.dtype != "float32" if grid else self.dtype in ("bfloat16", "float16")
        self.step = self.widest_step = float(max(grid, least) if grid else assumed)
        if self.dtype == "float16":
            self.widest_step = float(max(self.step, assumed))
            is_its_own_grid = grid and not self.alignment.hides_grid and self.alignment.dtype != "bfloat16"
            self.step = float(max(grid, least * _FLOAT16_STEP) if is_its_own_grid else self.step * _FLOAT16_STEP)

    def _is_beyond_float32(self) -> bool:
        if self.in_16_bits:
            return False
        has_outlier = (self.errors[self.column("sure")] > _FLOAT32_OUTLIER).any()
        return has_outlier or np.quantile(self.errors, 1 - SOME_LARGE) > FLOAT32_NOISE

    def _in_float32_terms(self) -> tuple[float, str]:
        """The typical error of the positions that float32 cannot excuse, and that in words."""
        if self.typical > FLOAT32_NOISE:
            return self.typical, self.in_nats
        beyond = self.errors[self.errors > FLOAT32_NOISE]
        size = float(np.median(beyond))
        return size, f"{len(beyond)} of {len(self.errors)} positions differ, by about {nats(size)}"

    def not_a_number(self) -> Blame | None:
        broken = np.isnan(self.errors)
        if not broken.any():
            return None
        sentence = f"logprobs are NaN at {broken.sum()} of {len(broken)} positions, as after an overflow."
        return Blame(precision_defect("NaN", sentence, positions=int(broken.sum())), broken)

    def _most_positions(self) -> Blame | None:
        could_be_chance = self.is_short and self.in_16_bits and self.typical <= _GROSS
        if self.typical <= FAULT * self.step or could_be_chance:
            return None
        cause = logic_bug("most positions", f"{self.in_steps}.", typical=self.typical)
        if self.typical <= FAULT * self.widest_step:
            sentence = f"{self.in_nats}: too much for float16. Something is narrower, or slightly wrong."
            cause = precision_defect("too few bits", sentence, typical=self.typical)
        return Blame(cause, self.errors > FAULT * self.step)

    def _confident_choice(self) -> Blame | None:
        moved = self.column("gap_moved")
        overturned = self.column("sure") & (moved > max(CONFIDENT * self.step, _CONFIDENT_GAP))
        if not overturned.any():
            return None
        most = float(moved[overturned].max())
        sentence = f"a confident choice is overturned: the gap between two tokens moves by {nats(most)}."
        return Blame(logic_bug("confident choice", sentence, gap_moved=most), overturned | self.stretch_if_impossible)

    @property
    def stretch_if_impossible(self) -> np.ndarray:
        return self.large & self.stretch.chosen & (self.stretch.chance < IMPOSSIBLE)

    def _some_positions(self) -> Blame | None:
        count = int(self.large.sum())
        sentence = f"{count} of {len(self.large)} positions differ by more than {nats(LARGE * self.step)}"
        stands_out = self.typical <= FLOAT32_NOISE and not self.in_16_bits and (self.large & self.column("sure")).any()
        if stands_out or (self.large.mean() > MANY_LARGE and not self.is_short):
            return Blame(logic_bug("some positions", f"{sentence}.", positions=count), self.large)
        if self.stretch_if_impossible.any():
            sentence += ", and they lie together, as router flips do not."
            return Blame(logic_bug("stretch", sentence, positions=count), self.stretch_if_impossible)
        return None

    def _some_tokens(self) -> Blame | None:
        if not self.alignment.wrong_tokens:
            return None
        sequence, tokens = next(iter(self.alignment.wrong_tokens.items()))
        sentence = (
            f"{len(tokens)} tokens of the vocabulary, from {tokens[0]} to {tokens[-1]}, differ at most positions."
        )
        return Blame(logic_bug("some tokens", sentence, tokens=len(tokens)), self.sequences >= sequence)

    def _too_much_for_float32(self) -> Blame | None:
        if not self._is_beyond_float32():
            return None
        size, in_words = self._in_float32_terms()
        sentence = f"{in_words}: too much for float32. Something is narrower, or slightly wrong."
        if self.dtype is None:
            could_be_a_wide_head = size <= min(_WIDE_HEAD, _WIDE_HEAD_STEPS * self.step)
            if self.alignment.dtype != "float32" or could_be_a_wide_head:
                return None
            sentence += " Both arrays are float32 and lie on no 16-bit grid; if a model ran in 16 bits, give its dtype."
        return Blame(precision_defect("too few bits", sentence, typical=size), self.errors > FLOAT32_NOISE)

    def fault(self) -> Blame | None:
        tests = (self.not_a_number, self._most_positions, self._confident_choice, self._some_positions)
        tests_of_arrays = (self._some_tokens, self._too_much_for_float32)
        return next(filter(None, (test() for test in tests + tests_of_arrays)), None)

    def _is_no_flip(self) -> np.ndarray:
        """Large errors that a change of experts would not give."""
        limit = np.minimum(_BEYOND_A_FLIP, _BEYOND_A_FLIP_STEPS * self.column("assumed_step"))
        return self.large & ((self.errors > limit) | self.column("is_rescaled"))

    def _has_a_far_token(self) -> np.ndarray:
        """Whether any token of the whole vocabulary is much further off than the position's best ones are."""
        floors = np.maximum(self.floor, self.column("assumed_step") * self.in_16_bits)
        return self.column("largest_error") > np.maximum(_FAR_TOKEN_FLOORS * floors, _FAR_TOKEN_ERRORS * self.errors)

    def _worst_sequence(self) -> tuple[int, float]:
        """The one with the largest typical error, and that in steps. Its own grid may be coarser than the others'."""
        numbers, starts = np.unique(self.sequences, return_index=True)
        in_steps = self.errors / np.maximum(self.column("grid") * (self.dtype != "float16"), self.step)
        typical = [np.median(part) * (len(part) >= _ENOUGH_POSITIONS) for part in np.split(in_steps, starts[1:])]
        return int(numbers[np.argmax(typical)]), float(max(typical))

    def doubt(self) -> str | None:
        """Why this is not rounding noise, though it is no clear fault."""
        far = self._has_a_far_token()
        if far.any():
            place = self.alignment.positions[far.argmax()].place
            return f"at {far.sum()} of the positions, from {place}, tokens outside the best are far off."
        if self.errors.max() <= FLOAT32_NOISE:
            return None
        if self._is_beyond_float32():
            return f"{self._in_float32_terms()[1]}: too much for float32, and fine for 16 bits. Say which dtype ran."
        if self.is_short:
            return f"{self.in_steps}, on too few positions. Score the same text on both sides."
        advice = "Compare the modules instead."
        if self.typical > NOISE * self.step or self.large.mean() > (SOME_LARGE if self.in_16_bits else 0):
            return f"{self.in_steps}, and {self.large.sum()} differ by far more. {advice}"
        sequence, steps = self._worst_sequence()
        if steps > FAULT:
            return f"in sequence {sequence}, the typical position differs by {steps:.1f} steps of rounding. {advice}"
        suspects = self._is_no_flip() | (self.large & self.stretch.chosen & (self.stretch.chance < _UNLIKELY))
        if suspects.any():
            first = self.alignment.positions[suspects.argmax()]
            return f"from {first.place}, there are large errors that do not look like router flips. {advice}"
        return None
