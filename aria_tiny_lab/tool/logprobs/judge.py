"""Judge two runs by their logprobs alone: the comparison that the book recommends.

Positions are compared only where both runs had the same context, by value and not by rank. A clean verdict covers
every position that was handed in. If some could not be compared, it says how many, and is inconclusive.
"""

import math
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

from aria_tiny_lab.core.dtypes import known_dtype
from aria_tiny_lab.tool.findings import Coverage, Verdict, doubt
from aria_tiny_lab.tool.logprobs.alignment import Outputs, align
from aria_tiny_lab.tool.logprobs.delivery import judge_saved_answers
from aria_tiny_lab.tool.logprobs.evidence import Blame, Evidence, nats
from aria_tiny_lab.tool.logprobs.positions import Alignment
from aria_tiny_lab.tool.logprobs.rounding import fault_beyond, reminder, unsettled, weigh
from aria_tiny_lab.tool.logprobs.thresholds import FAULT, LARGE, NOISE
from aria_tiny_lab.tool.prompt import with_prompt_fault
from aria_tiny_lab.tool.report import Report, Row

if TYPE_CHECKING:
    import torch


def _rows(evidence: Evidence, blame: Blame | None) -> list[Row]:
    rows = []
    for index, position in enumerate(evidence.alignment.positions):
        status = "noise"
        if blame and blame.blamed[index]:
            status = "fault" if blame.cause.is_fault else "doubtful"
        elif blame and position.error > NOISE * evidence.step:
            status = "doubtful"
        rows.append(
            vars(position) | {"floor": evidence.step, "status": status, "place": position.place, "what": "logprobs"}
        )
    return rows


def _divergence(alignment: Alignment) -> list[str]:
    positions = alignment.positions
    flips = [each for each in positions if each.reference_top != each.candidate_top and not math.isnan(each.error)]
    if not flips:
        return []
    first = flips[0]
    expected, got = (alignment.names.get(token) or token for token in (first.reference_top, first.candidate_top))
    margin = nats(first.margin, 3) if math.isfinite(first.margin) else "more than its list shows"
    return [
        f"First divergence: {first.place}. The reference chooses the token {expected!r}, and the other side {got!r}. "
        f"The reference's best token leads by {margin}. First choices differ at {len(flips)} of the positions."
    ]


def _coverage(alignment: Alignment) -> Coverage:
    compared = len(alignment.positions)
    dropped = {}
    for reason, count in alignment.left_out.items():
        dropped[f"{count} of {alignment.handed_in} positions {reason}"] = reason
    sequences = len({each.sequence for each in alignment.positions})
    decoded = sum(each.is_decoded for each in alignment.positions)
    return Coverage(comparisons=compared, requests=sequences, tokens=compared, decoded_tokens=decoded, dropped=dropped)


def _capitalised(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]


def _limits(evidence: Evidence) -> list[str]:
    """What a clean verdict does not rule out."""
    one_token = LARGE * evidence.floor if evidence.allows_flips else evidence.entry_limit
    limits = [
        f"Smallest fault that this run could detect: {nats(FAULT * evidence.step)} if it moves most logprobs, "
        f"and {nats(one_token)} if it moves one likely token."
    ]
    if evidence.suspect.any():
        limits.append(
            f"The model has routers, and at {evidence.suspect.sum()} scattered positions the logits moved further "
            "than elsewhere, as they do when rounding changes which experts a token gets."
        )
    return limits


def _judge(alignment: Alignment, dtype: str | None, quantised: bool, moe: bool) -> Report:
    coverage = _coverage(alignment)
    left_out = [doubt("not compared", f"Not compared in full: {what}.") for what in coverage.dropped]
    if not alignment.positions:
        advice = (
            "No position can be compared. Ask for the top 5 logprobs or more, or score the same text on both sides."
        )
        return Report([doubt("nothing compared", advice), *left_out], coverage)

    evidence, blame = weigh(alignment, dtype, moe)
    if blame and quantised:
        blame = fault_beyond(evidence) or unsettled(evidence)
    rows = _rows(evidence, blame)
    sequences = "1 sequence" if coverage.requests == 1 else f"{coverage.requests} sequences"
    notes = [f"Compared {coverage.comparisons} positions in {sequences}.", *_divergence(alignment)]
    if blame is None:
        return Report(left_out, coverage, [f"{_capitalised(evidence.in_words)}.", *notes, *_limits(evidence)], rows)

    if not (moe or quantised) and weigh(alignment, dtype, moe=True)[1] is None:
        notes.append("If the model has routers, their flips could explain this: say so with --moe, or moe=True.")
    if not blame.cause.is_fault:
        reason = replace(blame.cause, sentence=_capitalised(str(blame.cause.sentence)))
        return Report([*left_out, reason], coverage, notes, rows)
    if not quantised:
        notes.append(reminder(evidence))
    return Report([blame.cause.at(evidence.first(blame.blamed).place), *left_out], coverage, notes, rows)


def compare_logprobs(
    reference: Outputs,
    candidate: Outputs,
    dtype: "str | torch.dtype | None" = None,
    quantised: bool = False,
    moe: bool = False,
) -> Report:
    """Judge the prompts, then the logprobs, then what each reply delivered: its tokens, text, stop and tool calls."""
    alignment = align(reference, candidate)
    if alignment.prompt_fault:
        report = Report(remarks=["No logprobs were compared, since their contexts differ."])
        return with_prompt_fault(report, alignment.prompt_fault)
    report = _judge(alignment, known_dtype(dtype) if dtype else None, quantised, moe)
    if alignment.prompt_doubt:
        report = report.preceded_by(doubt("prompt", alignment.prompt_doubt))
    return report.adding(*judge_saved_answers(alignment.pairs))


def assert_logprobs_agree(
    reference: Outputs,
    candidate: Outputs,
    *,
    dtype: "str | torch.dtype | None" = None,
    strict: bool = True,
    quantised: bool = False,
    moe: bool = False,
) -> Report:
    """Raise AssertionError unless two runs differ only by rounding.

    Give each side as logits or logprobs of the same tokens, [..., vocabulary], or as a server's reply: a dict, a list
    of them, or a file's path. `dtype` is the narrower run's. `moe` says that the model has routers, so that a few
    scattered positions may differ by a change of experts. With `quantised`, an error that coarse weights could explain
    is inconclusive. With `strict=False`, an inconclusive comparison only warns, unless nothing could be compared.
    """
    __tracebackhide__ = True
    report = compare_logprobs(reference, candidate, dtype, quantised, moe)
    is_open = report.verdict == Verdict.INCONCLUSIVE
    if report.verdict.is_fault or (is_open and strict) or not report.coverage.comparisons:
        raise AssertionError(repr(report))
    if is_open:
        warnings.warn(repr(report), stacklevel=2)
    return report
