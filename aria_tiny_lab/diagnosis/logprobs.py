"""Judge two runs by their logprobs alone: the comparison that the book recommends.

Positions are compared only where both runs had the same context, by value and not by rank. The yardstick is read from
the data. Logits that were rounded to 16 bits lie on a grid, and rounding moves them by about one step of it. The
typical position decides, because a router flip makes a few positions differ hugely in a model that is sound.
"""

import math
import warnings
from typing import Any

import pandas as pd
import torch

from aria_tiny_lab.diagnosis.alignment import align
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.provenance import parse_dtype
from aria_tiny_lab.verdict import Verdict

NOISE, FAULT, LARGE, CONFIDENT = 2, 4, 8, 32  # in steps of the grid
SOME_LARGE, MANY_LARGE = 0.12, 0.25  # shares of the positions
FLOAT32_NOISE = 1e-3  # nats
_ENOUGH = 8  # positions


def _nats(value: float, digits: int = 2) -> str:
    number = f"{value:.{digits}g}"
    return "1 nat" if number == "1" else f"{number} nats"


def _step(table: pd.DataFrame, dtype: torch.dtype | None) -> tuple[float, bool]:
    """The size of 16-bit rounding in nats, and whether either run is known to have used 16 bits."""
    grid, assumed = table["grid"].quantile(0.5, "lower"), table["assumed_step"].median()
    if grid > 0:  # logits near zero have a fine grid, and are no less noisy for that
        return max(grid, table["spread"].median() * 2**-8), dtype != torch.float32
    return assumed, dtype is not None and dtype.itemsize == 2


def _judge(table: pd.DataFrame, step: float, narrow: bool, dtype: torch.dtype | None) -> tuple[Verdict, str]:
    errors, typical = table["error"], table["error"].median()
    if broken := int(errors.isna().sum()):
        return Verdict.PRECISION, f"logprobs are NaN at {broken} of {len(table)} positions, as after an overflow."
    size = f"the typical position differs by {_nats(typical)}"
    steps = f"{size}, which is {typical / step:.1f} steps of 16-bit rounding"
    large, few = errors > LARGE * step, len(table) < _ENOUGH
    if typical > FAULT * step and (not few or typical > 0.6 or not narrow):
        return Verdict.LOGIC, f"{steps}."
    if (moved := table["gap_moved"][table["sure"]].max()) > max(CONFIDENT * step, 4):
        return Verdict.LOGIC, f"a confident choice is overturned: the gap between two tokens moves by {_nats(moved)}."
    stands_out = typical <= FLOAT32_NOISE and not narrow and (large & table["sure"]).any()
    if stands_out or large.mean() > MANY_LARGE and not few:
        return Verdict.LOGIC, f"{large.sum()} of {len(table)} positions differ by more than {_nats(LARGE * step)}."
    if errors.max() <= FLOAT32_NOISE:
        return Verdict.NOISE, f"no position differs by more than {_nats(errors.max())}."
    if not narrow and errors.quantile(1 - SOME_LARGE) > FLOAT32_NOISE:
        if dtype == torch.float32:
            return Verdict.PRECISION, f"{size}: too much for float32. Something is narrower, or slightly wrong."
        return Verdict.INCONCLUSIVE, f"{size}: too much for float32, and fine for 16 bits. Say which dtype ran."
    if few:
        return Verdict.INCONCLUSIVE, f"{steps}, on too few positions. Score the same text on both sides."
    if typical > NOISE * step or large.mean() > (SOME_LARGE if narrow else 0):
        return Verdict.INCONCLUSIVE, f"{steps}, and {large.sum()} differ by far more. Compare the modules instead."
    return Verdict.NOISE, f"{steps}." if narrow else f"{size}."


def _where(row: Any) -> str:
    return f"sequence {row.sequence}, position {row.position}"


def compare_logprobs(reference: Any, candidate: Any, dtype: str | torch.dtype | None = None) -> Report:
    table, known = align(reference, candidate), parse_dtype(dtype) if dtype else None
    if table.empty:
        advice = (
            "No position can be compared. Ask for the top 5 logprobs or more, or score the same text on both sides."
        )
        return Report(Verdict.INCONCLUSIVE, None, None, [advice], table)
    step, narrow = _step(table, known)
    verdict, reason = _judge(table, step, narrow, known)
    floor = step if narrow else FLOAT32_NOISE
    beyond = ~(table["error"] <= (FAULT * step if verdict == Verdict.LOGIC else floor))
    beyond |= table["gap_moved"] > CONFIDENT * step
    table = table.assign(floor=floor, status="noise")
    table.loc[(table["error"] > NOISE * floor) & (verdict != Verdict.NOISE), "status"] = "doubtful"
    table.loc[beyond & verdict.is_fault, "status"] = "fault"

    notes = [] if verdict.is_fault else [reason[0].upper() + reason[1:]]
    sequences = table["sequence"].nunique()
    notes.append(f"Compared {len(table)} positions in {sequences} sequence{'s' * (sequences > 1)}.")
    flips = table[table["reference_top"] != table["candidate_top"]]
    for row in flips.head(1).itertuples():
        margin = _nats(row.margin, 3) if math.isfinite(row.margin) else "more than its list shows"
        notes.append(
            f"First divergence: {_where(row)}, {row.reference_top!r} against {row.candidate_top!r}, "
            f"where the reference's margin is {margin}. First choices differ at {len(flips)} of the positions."
        )
    if verdict == Verdict.NOISE:
        limit = FAULT * step if narrow else FLOAT32_NOISE
        notes.append(f"A fault that moves most logprobs by less than {_nats(limit)} could have gone unseen.")
    if not verdict.is_fault:
        return Report(verdict, None, None, notes, table)
    notes.append("Outputs cannot say which module is at fault: `aria-lab check` and `diagnose` can.")
    return Report(verdict, _where(next(table[beyond].itertuples())), reason, notes, table)


def assert_logprobs_agree(reference: Any, candidate: Any, *, dtype: str | torch.dtype | None = None) -> Report:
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
