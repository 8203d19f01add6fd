"""Bug or rounding? Replay a trace twice, as a baseline and exactly, and judge the candidate between the two."""

import math
from dataclasses import replace
from functools import partial

import pandas as pd

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.cause import Cause
from aria_tiny_lab.diagnosis.causes import cause_of
from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.evidence import DOUBTFUL, FAULT, Evidence
from aria_tiny_lab.diagnosis.fault import Fault
from aria_tiny_lab.diagnosis.inside import site_inside
from aria_tiny_lab.diagnosis.judge import Judge
from aria_tiny_lab.diagnosis.replay import Pass, replay, value_in
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.diagnosis.same_model import require_same_model, weight_gaps
from aria_tiny_lab.diagnosis.schedule import coverage_of, prompt_lengths, wrong_sample
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.verdict import Verdict


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 1 else f"{share:.0%}"


def _what_was_compared(trace: Trace, table: pd.DataFrame, coverage: Coverage) -> list[str]:
    batch, tokens = trace.input_ids.shape
    size = f"{batch} x {tokens} tokens"
    if coverage.decoded_tokens:
        size += f", {coverage.decoded_tokens // batch} of them decoded,"
    notes = [f"Compared {len(table)} values on {size} in {dtype_name(trace.dtype)}."]
    for reason in dict.fromkeys(coverage.dropped.values()):
        labels = [label for label, why in coverage.dropped.items() if why == reason]
        notes.append(f"Not compared, since {reason}: {', '.join(labels)}.")
    tied = table["tied_tokens"].max()
    if tied:
        notes.append(f"Tokens set aside at a router, since rounding could have changed their experts: up to {tied}.")
    return notes


def _sensitivity(table: pd.DataFrame) -> str:
    table = table.dropna(subset="gain_limit")
    noisiest = table.loc[table["floor"].idxmax()]
    return (
        f"In a typical module it would have seen a gain of {_percent(table['gain_limit'].median())}, "
        f"or any other error of {_percent(t.TOO_LARGE * table['floor'].median())}; "
        f"at {noisiest['place']}, the noisiest, {_percent(t.TOO_LARGE * noisiest['floor'])}."
    )


def _doubts(table: pd.DataFrame) -> list[str]:
    doubts = [
        f"At {row.place} the error is {_percent(row.error)} and the noise floor {_percent(row.floor)}: "
        "too close to call. Record more tokens, or in float32."
        for row in table[table["status"] == DOUBTFUL].head(1).itertuples()
    ]
    if table["gain_limit"].count() < t.ENOUGH_VALUES:
        doubts.append("Too few of the trace's modules could be paired with the reference's.")
    return doubts


def _size_of_fault(evidence: Evidence, table: pd.DataFrame) -> str:
    subject = "The logits are" if evidence.point.what == "logits" else f"The {evidence.point.what} is"
    size = f"off by {_percent(evidence.error)}" if math.isfinite(evidence.error) else "not finite"
    places = table.loc[table["status"] == FAULT, "place"].nunique()
    return f"{subject} {size}, where rounding gives {_percent(evidence.floor)}. Faulty places in all: {places}."


def _blame(report: Report, location: str, cause: Cause | None) -> None:
    report.verdict, report.location, report.site = Verdict.LOGIC, location, location
    if cause:
        report.verdict, report.cause = cause.verdict, cause.sentence
        report.cause_kind, report.cause_numbers = cause.kind, cause.numbers


def _explain(report: Report, reference: Model, trace: Trace, evidence: Evidence) -> None:
    point = evidence.point
    decoded = evidence.position >= prompt_lengths(trace).to(evidence.request.device)[evidence.request]
    cause = cause_of(
        Fault(evidence, decoded, weight_gaps(reference, trace), partial(value_in, reference, trace, point))
    )
    _blame(report, point.place, cause)
    if not point.forced:  # an engine's block
        report.site = site_inside(reference, trace, point, cause.branch if cause else None)
    report.notes.insert(0, _size_of_fault(evidence, report.table))


def diagnose(reference: Model, trace: Trace) -> Report:
    """Judge a trace against the trusted transformers model, which is left as it was found."""
    require_same_model(reference, trace)
    judge = Judge(trace)
    replay(reference, trace, Pass.BASELINE, judge.keep_baseline)
    dropped = replay(reference, trace, Pass.EXACT, judge.judge).dropped
    table = pd.DataFrame(judge.rows)
    coverage = replace(coverage_of(trace), comparisons=len(table), dropped=dropped)
    notes = _what_was_compared(trace, table, coverage)
    report = Report(Verdict.NOISE, None, None, notes, table, dict(trace.provenance), coverage=coverage)

    bad_sample, doubts = wrong_sample(trace), _doubts(table)
    if judge.first_fault:
        _explain(report, reference, trace, judge.first_fault)
    elif bad_sample:
        _blame(report, "sampler", bad_sample)
    elif doubts:
        report.verdict, report.notes = Verdict.INCONCLUSIVE, doubts + notes
    else:
        report.notes.append(_sensitivity(table))
    return report
