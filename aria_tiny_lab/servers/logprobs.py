"""Judge two runs by their logprobs alone: the comparison that the book recommends.

Positions are compared only where both runs had the same context, by value and not by rank. A clean verdict covers
every position that was handed in. If some could not be compared, it says how many, and is inconclusive.
"""

import math
import warnings
from typing import TYPE_CHECKING

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.findings import doubt
from aria_tiny_lab.diagnosis.prompt import with_prompt_fault
from aria_tiny_lab.diagnosis.report import Report, Row
from aria_tiny_lab.dtypes import known_dtype
from aria_tiny_lab.servers import quantisation
from aria_tiny_lab.servers.alignment import Outputs, align
from aria_tiny_lab.servers.evidence import FAULT, FLOAT32_NOISE, LARGE, NOISE, Blame, Evidence, nats
from aria_tiny_lab.servers.positions import Alignment
from aria_tiny_lab.verdict import Verdict

if TYPE_CHECKING:
    import torch


def _rows(evidence: Evidence, is_clean: bool, finding: Blame | None) -> list[Row]:
    rows = []
    for index, position in enumerate(evidence.alignment.positions):
        status = "noise"
        if finding and finding.blamed[index]:
            status = "fault"
        elif not is_clean and position.error > NOISE * evidence.floor:
            status = "doubtful"
        rows.append(
            vars(position) | {"floor": evidence.floor, "status": status, "place": position.place, "what": "logprobs"}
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
        f"First divergence: {first.place}, {expected!r} against {got!r}, "
        f"where the reference's margin is {margin}. First choices differ at {len(flips)} of the positions."
    ]


def _coverage(alignment: Alignment) -> Coverage:
    compared = len(alignment.positions)
    dropped = {}
    for reason, count in alignment.left_out.items():
        dropped[f"{count} of {alignment.handed_in} positions {reason}"] = reason
    sequences = len({each.sequence for each in alignment.positions})
    return Coverage(comparisons=compared, requests=sequences, tokens=compared, dropped=dropped)


def _when_clean(evidence: Evidence) -> tuple[str, list[str]]:
    """The reason, and what the verdict does not rule out."""
    reason = evidence.in_steps if evidence.in_16_bits else evidence.in_nats
    if evidence.errors.max() <= FLOAT32_NOISE:
        reason = f"no position differs by more than {nats(evidence.errors.max())}"
    unseen = FAULT * evidence.step if evidence.in_16_bits else FLOAT32_NOISE
    in_a_few = (
        f", or those of a few positions by less than {nats(LARGE * evidence.step)}," if evidence.in_16_bits else ""
    )
    limits = [f"A fault that moves most logprobs by less than {nats(unseen)}{in_a_few} could have gone unseen."]
    if evidence.large.any():
        limits.append(
            f"Errors above {nats(LARGE * evidence.step)} are taken for router flips, at {evidence.large.sum()} of "
            "the positions. In a model with no router, look at those."
        )
    return f"{reason}.", limits


def _judge(alignment: Alignment, dtype: str | None, quantised: bool) -> Report:
    coverage = _coverage(alignment)
    left_out = [doubt("not compared", f"Not compared in full: {what}.") for what in coverage.dropped]
    if not alignment.positions:
        advice = (
            "No position can be compared. Ask for the top 5 logprobs or more, or score the same text on both sides."
        )
        return Report([doubt("nothing compared", advice), *left_out], coverage)

    evidence = Evidence(alignment, dtype)
    sequences = "1 sequence" if coverage.requests == 1 else f"{coverage.requests} sequences"
    notes = [f"Compared {coverage.comparisons} positions in {sequences}.", *_divergence(alignment)]
    finding = evidence.fault()
    unsettled = None if finding else evidence.doubt()
    if quantised and (finding or unsettled):
        finding = quantisation.fault_beyond(evidence)
        unsettled = quantisation.doubt(evidence)
    if finding:
        cause, place = finding.cause, alignment.positions[finding.blamed.argmax()].place
        notes.append("Outputs cannot say which module is at fault: `aria-lab check` and `diagnose` can.")
        if not quantised:
            notes.append(quantisation.reminder(evidence))
        return Report([cause.at(place), *left_out], coverage, notes, _rows(evidence, False, finding))
    if unsettled:
        doubts = [*left_out, doubt("near the floor", unsettled[0].upper() + unsettled[1:])]
        return Report(doubts, coverage, notes, _rows(evidence, False, None))
    reason, limits = _when_clean(evidence)
    notes = [reason[0].upper() + reason[1:], *notes, *limits]
    return Report(left_out, coverage, notes, _rows(evidence, not left_out, None))


def compare_logprobs(
    reference: Outputs, candidate: Outputs, dtype: "str | torch.dtype | None" = None, quantised: bool = False
) -> Report:
    alignment = align(reference, candidate)
    if alignment.prompt_fault:
        report = Report(remarks=["No logprobs were compared, since their contexts differ."])
        return with_prompt_fault(report, alignment.prompt_fault)
    report = _judge(alignment, known_dtype(dtype) if dtype else None, quantised)
    if alignment.prompt_doubt:
        return report.preceded_by(doubt("prompt", alignment.prompt_doubt))
    return report


def assert_logprobs_agree(
    reference: Outputs,
    candidate: Outputs,
    *,
    dtype: "str | torch.dtype | None" = None,
    strict: bool = False,
    quantised: bool = False,
) -> Report:
    """Raise AssertionError if two runs differ by more than rounding, or if nothing could be compared.

    If their outputs cannot tell, warn, or with `strict` raise. Give each side as logits or logprobs of the same tokens,
    [..., vocabulary], or as a server's reply: a dict, a list of them, or a file's path. `dtype` is the narrower run's.
    With `quantised`, an error that coarse weights could explain is inconclusive.
    """
    __tracebackhide__ = True
    report = compare_logprobs(reference, candidate, dtype, quantised)
    is_open = report.verdict == Verdict.INCONCLUSIVE
    if report.verdict.is_fault or (is_open and strict) or not report.coverage.comparisons:
        raise AssertionError(repr(report))
    if is_open:
        warnings.warn(repr(report), stacklevel=2)
    return report
