"""Bug or rounding? Replay a trace twice, as a baseline and exactly, and judge the candidate between the two."""

import math
from dataclasses import replace

import pandas as pd

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.cause import Cause
from aria_tiny_lab.diagnosis.causes import cause_inside, cause_of
from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.evidence import DOUBTFUL, FAULT, Evidence
from aria_tiny_lab.diagnosis.fault import Fault
from aria_tiny_lab.diagnosis.forcing import OTHER_SHAPE
from aria_tiny_lab.diagnosis.inputs import with_adapters
from aria_tiny_lab.diagnosis.inside import site_inside
from aria_tiny_lab.diagnosis.judge import Judge
from aria_tiny_lab.diagnosis.replay import Pass, replay
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.diagnosis.same_model import require_same_model
from aria_tiny_lab.diagnosis.schedule import NO_ROWS, coverage_of, wrong_sample
from aria_tiny_lab.diagnosis.vision import place_in_tower, wrong_image_tokens
from aria_tiny_lab.diagnosis.weights import WeightSample
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.verdict import Verdict

# Causes that say only where a fault shows. What its own site shows is more telling.
_SYMPTOMS = ("position", "bias")
_UNEVEN = "the shapes change from step to step"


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
    if coverage.cached_tokens:
        notes.append(f"{coverage.cached_tokens} tokens came from the prefix cache, and are judged through later ones.")
    tied = table["tied_tokens"].max()
    if tied:
        notes.append(f"Tokens set aside at a router, since rounding could have changed their experts: up to {tied}.")
    return notes


def _sensitivity(table: pd.DataFrame) -> str:
    """benchmarks/sensitivity.py holds it to its word."""
    where = "Anywhere else" if table["tied_tokens"].any() else "Anywhere"
    return (
        f"{where}, even in one token, it would have seen a gain of {_percent(table['token_gain_limit'].max())}, "
        f"or any other error of {_percent(table['token_error_limit'].max())}. In all the tokens of a typical module, "
        f"{_percent(table['gain_limit'].median())} and {_percent(t.TOO_LARGE * table['floor'].median())} are enough."
    )


def _doubts(table: pd.DataFrame, coverage: Coverage) -> list[str]:
    doubts = [
        f"At {row.place} the error is {_percent(row.error)} and the noise floor {_percent(row.floor)}: "
        "too close to call. Record more tokens, or in float32."
        for row in table[table["status"] == DOUBTFUL].head(1).itertuples()
    ]
    if {OTHER_SHAPE, NO_ROWS, _UNEVEN} & set(coverage.dropped.values()):
        doubts.append("Some of the run could not be compared, as is said below.")
    if table["gain_limit"].count() < t.ENOUGH_VALUES:
        doubts.append("Too few of the trace's modules could be paired with the reference's.")
    return doubts


def _size_of_fault(evidence: Evidence, table: pd.DataFrame) -> str:
    subject = "The logits are" if evidence.point.what == "logits" else f"The {evidence.point.what} is"
    size = f"off by {_percent(evidence.error)}"
    if not math.isfinite(evidence.error):
        first = evidence.errors.isfinite().int().argmin()
        size = f"not finite, first at sequence {evidence.request[first]}, position {evidence.position[first]}"
    places = table.loc[table["status"] == FAULT, "place"].nunique()
    return f"{subject} {size}, where rounding gives {_percent(evidence.floor)}. Faulty places in all: {places}."


def _blame(report: Report, location: str, cause: Cause | None) -> None:
    report.verdict, report.location, report.site = Verdict.LOGIC, location, location
    if cause:
        report.verdict, report.cause = cause.verdict, cause.sentence
        report.cause_kind, report.cause_numbers = cause.kind, cause.numbers


def _explain(report: Report, fault: Fault) -> None:
    point, cause = fault.evidence.point, cause_of(fault)
    site = point.place
    if in_tower := place_in_tower(fault.reference, fault.trace, point):
        _blame(report, in_tower, None)
        report.notes.insert(
            0, f"It shows in what enters the first layer. {_size_of_fault(fault.evidence, report.table)}"
        )
        return
    if not point.forced:  # an engine's block
        site, inner = site_inside(fault.reference, fault.trace, point, cause.branch if cause else None)
        if inner and (cause is None or cause.kind in _SYMPTOMS):
            cause = cause_inside(replace(fault, evidence=inner)) or cause
    _blame(report, point.place, cause)
    report.site = site
    report.notes.insert(0, _size_of_fault(fault.evidence, report.table))
    if point.between and point.place in dict(fault.reference.named_modules()):
        report.notes.insert(1, "The fault is in the code between {} and {}.".format(*point.between))


def diagnose(reference: Model, trace: Trace) -> Report:
    """Judge a trace against the trusted transformers model, which is left as it was found."""
    if cause := wrong_image_tokens(trace):
        report = Report(Verdict.LOGIC, None, None, [], [], dict(trace.provenance), coverage=coverage_of(trace))
        _blame(report, "image processor", cause)
        return report
    weights = require_same_model(reference, trace)
    with with_adapters(reference, trace):
        return _replay_and_judge(reference, trace, weights)


def _replay_and_judge(reference: Model, trace: Trace, weights: list[WeightSample]) -> Report:
    judge = Judge(trace)
    replay(reference, trace, Pass.BASELINE, judge.keep_baseline)
    dropped = replay(reference, trace, Pass.EXACT, judge.judge).dropped
    table = pd.DataFrame(judge.rows)
    dropped |= dict.fromkeys(trace.uneven, _UNEVEN)
    coverage = coverage_of(trace) + Coverage(comparisons=len(table), dropped=dropped)
    notes = _what_was_compared(trace, table, coverage)
    report = Report(Verdict.NOISE, None, None, notes, table, dict(trace.provenance), coverage=coverage)

    bad_sample, doubts = wrong_sample(trace), _doubts(table, coverage)
    if judge.first_fault:
        evidence = judge.first_in_prefill or judge.first_fault  # the prefill ran first
        _explain(report, Fault(evidence, reference, trace, weights, prefill_is_right=not judge.first_in_prefill))
        if evidence is not judge.first_fault:
            report.notes.insert(1, f"There is another fault, only in decoding, at {judge.first_fault.point.place}.")
    elif bad_sample:
        _blame(report, "sampler", bad_sample)
    elif doubts:
        report.verdict, report.notes = Verdict.INCONCLUSIVE, doubts + notes
    else:
        report.notes.append(_sensitivity(table))
    return report
