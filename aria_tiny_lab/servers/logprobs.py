"""Judge two runs by their logprobs alone: the comparison that the book recommends.

Positions are compared only where both runs had the same context, by value and not by rank. The yardstick is read from
the data. Logits that were rounded to 16 bits lie on a grid, and rounding moves them by about one step of it. The
typical position decides, because a router flip makes a few positions differ hugely in a model that is sound.
"""

import math
import warnings
from typing import TYPE_CHECKING

import numpy as np

from aria_tiny_lab.diagnosis.cause import Cause, logic_bug, precision_defect
from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.report import Report, Row
from aria_tiny_lab.dtypes import known_dtype
from aria_tiny_lab.servers.alignment import Outputs, align
from aria_tiny_lab.servers.positions import Position
from aria_tiny_lab.verdict import Verdict

if TYPE_CHECKING:
    import torch

# Chapter 12 measures the error rates that these give. In steps of the grid:
NOISE, FAULT = 2, 4  # for the typical position
LARGE = 8  # for one position
CONFIDENT = 32  # for the gap between two first choices
SOME_LARGE, MANY_LARGE = 0.12, 0.25  # shares of the positions
# In nats:
FLOAT32_NOISE = 1e-3
_CONFIDENT_GAP = 4
_GROSS = 0.6  # no rounding does this, however few the positions
_ENOUGH_POSITIONS = 8
_STEP_OF_SPREAD = 2**-8  # logits near zero have a fine grid, and are no less noisy for that


def _nats(value: float, digits: int = 2) -> str:
    number = f"{value:.{digits}g}"
    return "1 nat" if number == "1" else f"{number} nats"


class _Comparison:
    def __init__(self, positions: list[Position], dtype: str | None) -> None:
        self.positions, self.dtype = positions, dtype
        self.errors = self._column("error")
        grid = np.quantile(self._column("grid"), 0.5, method="lower")
        if grid > 0:
            self.step = max(grid, np.median(self._column("spread")) * _STEP_OF_SPREAD)
            self.in_16_bits = dtype != "float32"
        else:
            self.step = np.median(self._column("assumed_step"))
            self.in_16_bits = dtype in ("bfloat16", "float16")
        self.floor = float(self.step) if self.in_16_bits else FLOAT32_NOISE
        self.typical = float(np.median(self.errors))
        self.large = self.errors > LARGE * self.step
        self.is_short = len(positions) < _ENOUGH_POSITIONS
        self.in_nats = f"the typical position differs by {_nats(self.typical)}"
        self.in_steps = f"{self.in_nats}, which is {self.typical / self.step:.1f} steps of 16-bit rounding"

    def _column(self, name: str) -> np.ndarray:
        return np.array([getattr(position, name) for position in self.positions])

    def _is_beyond_float32(self) -> bool:
        return not self.in_16_bits and np.quantile(self.errors, 1 - SOME_LARGE) > FLOAT32_NOISE

    def cause(self) -> Cause | None:
        count, broken, large = len(self.errors), int(np.isnan(self.errors).sum()), int(self.large.sum())
        if broken:
            sentence = f"logprobs are NaN at {broken} of {count} positions, as after an overflow."
            return precision_defect("NaN", sentence, positions=broken)
        could_be_chance = self.is_short and self.in_16_bits and self.typical <= _GROSS
        if self.typical > FAULT * self.step and not could_be_chance:
            return logic_bug("most positions", f"{self.in_steps}.", typical=self.typical)
        sure = self._column("sure")
        moved = float(np.nanmax(self._column("gap_moved")[sure], initial=0))
        if moved > max(CONFIDENT * self.step, _CONFIDENT_GAP):
            sentence = f"a confident choice is overturned: the gap between two tokens moves by {_nats(moved)}."
            return logic_bug("confident choice", sentence, gap_moved=moved)
        stands_out = self.typical <= FLOAT32_NOISE and not self.in_16_bits and (self.large & sure).any()
        if stands_out or (large > MANY_LARGE * count and not self.is_short):
            sentence = f"{large} of {count} positions differ by more than {_nats(LARGE * self.step)}."
            return logic_bug("some positions", sentence, positions=large)
        if self.dtype == "float32" and self._is_beyond_float32():
            sentence = f"{self.in_nats}: too much for float32. Something is narrower, or slightly wrong."
            return precision_defect("too few bits", sentence, typical=self.typical)
        return None

    def without_a_fault(self) -> tuple[Verdict, str]:
        if self.errors.max() <= FLOAT32_NOISE:
            return Verdict.NOISE, f"no position differs by more than {_nats(self.errors.max())}."
        if self._is_beyond_float32():
            advice = "too much for float32, and fine for 16 bits. Say which dtype ran."
            return Verdict.INCONCLUSIVE, f"{self.in_nats}: {advice}"
        if self.is_short:
            return Verdict.INCONCLUSIVE, f"{self.in_steps}, on too few positions. Score the same text on both sides."
        allowed_large = SOME_LARGE if self.in_16_bits else 0
        if self.typical > NOISE * self.step or self.large.mean() > allowed_large:
            advice = f"and {self.large.sum()} differ by far more. Compare the modules instead."
            return Verdict.INCONCLUSIVE, f"{self.in_steps}, {advice}"
        return Verdict.NOISE, f"{self.in_steps if self.in_16_bits else self.in_nats}."

    def _status(self, position: Position, verdict: Verdict) -> str:
        limit = FAULT * self.step if verdict == Verdict.LOGIC else self.floor
        is_within = position.error <= limit  # false for NaN
        if verdict.is_fault and (not is_within or position.gap_moved > CONFIDENT * self.step):
            return "fault"
        return "doubtful" if verdict != Verdict.NOISE and position.error > NOISE * self.floor else "noise"

    def rows(self, verdict: Verdict) -> list[Row]:
        return [
            vars(each)
            | {"floor": self.floor, "status": self._status(each, verdict), "place": _place(each), "what": "logprobs"}
            for each in self.positions
        ]


def _place(position: Position) -> str:
    return f"sequence {position.sequence}, position {position.position}"


def _divergence(positions: list[Position]) -> list[str]:
    flips = [each for each in positions if each.reference_top != each.candidate_top]
    if not flips:
        return []
    first = flips[0]
    margin = _nats(first.margin, 3) if math.isfinite(first.margin) else "more than its list shows"
    return [
        f"First divergence: {_place(first)}, {first.reference_top!r} against {first.candidate_top!r}, "
        f"where the reference's margin is {margin}. First choices differ at {len(flips)} of the positions."
    ]


def compare_logprobs(reference: Outputs, candidate: Outputs, dtype: "str | torch.dtype | None" = None) -> Report:
    positions = align(reference, candidate)
    if not positions:
        advice = "Ask for the top 5 logprobs or more, or score the same text on both sides."
        return Report(Verdict.INCONCLUSIVE, None, None, [f"No position can be compared. {advice}"], [])
    comparison = _Comparison(positions, known_dtype(dtype) if dtype else None)
    sequences = len({each.sequence for each in positions})
    coverage = Coverage(comparisons=len(positions), requests=sequences, tokens=len(positions))
    notes = [f"Compared {len(positions)} positions in {sequences} sequence{'s' if sequences > 1 else ''}."]
    notes += _divergence(positions)

    if cause := comparison.cause():
        rows = comparison.rows(cause.verdict)
        place = next(row["place"] for row in rows if row["status"] == "fault")
        notes.append("Outputs cannot say which module is at fault: `aria-lab check` and `diagnose` can.")
        return Report(cause.verdict, place, cause.sentence, notes, rows, {}, place, cause.kind, cause.numbers, coverage)
    verdict, reason = comparison.without_a_fault()
    notes.insert(0, reason[0].upper() + reason[1:])
    if verdict == Verdict.NOISE:
        unseen = FAULT * comparison.step if comparison.in_16_bits else FLOAT32_NOISE
        notes.append(f"A fault that moves most logprobs by less than {_nats(unseen)} could have gone unseen.")
    return Report(verdict, None, None, notes, comparison.rows(verdict), coverage=coverage)


def assert_logprobs_agree(
    reference: Outputs, candidate: Outputs, *, dtype: "str | torch.dtype | None" = None
) -> Report:
    """Raise AssertionError if two runs differ by more than rounding. Warn if their outputs cannot tell.

    Give each side as logits or logprobs of the same tokens, [..., vocabulary], or as a server's reply: a dict, a list
    of them, or a file's path. `dtype` is the narrower run's. Without it, a small fault in float32 is only inconclusive.
    """
    __tracebackhide__ = True
    report = compare_logprobs(reference, candidate, dtype)
    if report.verdict.is_fault:
        raise AssertionError(repr(report))
    if report.verdict == Verdict.INCONCLUSIVE:
        warnings.warn(repr(report), stacklevel=2)
    return report
