"""The largest value that harmless runs give for each quantity that the diagnosis holds to a limit."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from aria_tiny_lab.tool.diagnosis import evidence as entries, thresholds as t
from aria_tiny_lab.tool.diagnosis.evidence import Evidence


def _quantities(e: Evidence) -> Iterator[tuple[str, float]]:
    in_floors = e.errors / e.floors.clamp_min(e.floor)
    yield "error, in floors (DOUBTFUL, TOO_LARGE)", e.error / e.floor
    yield "one token's error, in floors (OUTLIER)", in_floors.max().item()
    if len(in_floors) >= t.FEW_TOKENS:
        stretches = in_floors.square().unfold(0, t.FEW_TOKENS, 1).mean(-1).sqrt()
        yield "a stretch's error, in floors (STRETCH_TOO_LARGE)", stretches.max().item()
    yield "one entry's error, in its floors (WRONG_ENTRY)", e.entry_errors.max().item()
    yield "gain, as a share of its limit", abs(e.gain) / e.gain_limit
    yield "one token's gain, as a share of its limit", (e.gains.abs() / e.token_gain_limits).max().item()
    if len(in_floors) >= t.TOKENS_FOR_A_TREND:
        yield "offset, as a share of its limit", e.offset.item() / e.offset_limit
    if e.eps > t.LEAST_EPS and abs(e.gain) > e.lean_limit / 2:
        yield (
            "lean, as a share of its limit",
            min(abs(e.gain), abs(entries.typical_gain(e.candidate, e.exact))) / e.lean_limit,
        )
    if e.point.is_logits:
        yield "a first choice's regret, in its noise (TIED)", e.regrets.max().item()
    yield "an overturned router's margin, in its noise (TIED)", e.overturned_margins.max().item()


class Margins:
    def __init__(self) -> None:
        self.largest: dict[str, float] = defaultdict(float)

    def watch(self, *arguments: Any) -> Evidence:
        """Stands in for the class."""
        evidence = Evidence(*arguments)
        is_measured = len(evidence.errors) and not evidence.is_choice
        if is_measured and evidence.error < t.GROSS_ERROR and torch.isfinite(evidence.size).all():
            for name, value in _quantities(evidence) if not evidence.is_the_baseline else ():
                self.largest[name] = max(self.largest[name], value)
        return evidence

    def __str__(self) -> str:
        return "\n".join(f"  {name}: {value:.2f}" for name, value in self.largest.items())
