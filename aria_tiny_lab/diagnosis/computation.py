"""Replay a trace twice, as a baseline and exactly, and judge what the candidate computed between the two."""

import math
from collections.abc import Sequence

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis import wording
from aria_tiny_lab.diagnosis.compiled import compiled_findings
from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.declared import DeclaredRounding
from aria_tiny_lab.diagnosis.evidence import DOUBTFUL
from aria_tiny_lab.diagnosis.explain import explain, settle_doubt
from aria_tiny_lab.diagnosis.fault import Fault
from aria_tiny_lab.diagnosis.findings import Finding, Gravity, doubt
from aria_tiny_lab.diagnosis.forcing import OTHER_SHAPE
from aria_tiny_lab.diagnosis.inputs import with_adapters
from aria_tiny_lab.diagnosis.judge import Judge
from aria_tiny_lab.diagnosis.point import Point
from aria_tiny_lab.diagnosis.replay import Pass, Replay
from aria_tiny_lab.diagnosis.report import Report, Row
from aria_tiny_lab.diagnosis.routing import Routing
from aria_tiny_lab.diagnosis.same_model import require_same_weights
from aria_tiny_lab.diagnosis.schedule import NO_ROWS, coverage_of, wrong_sample
from aria_tiny_lab.diagnosis.weights import WeightSample
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.trace import Trace

_UNEVEN = "the shapes change from step to step, or the output comes in parts"


def _take_baseline(replay: Replay, judge: Judge) -> None:
    """One pass, unless it takes more to find which experts the candidate chose at a tie."""
    routing = Routing(replay.trace)

    def observe(point: Point) -> None:
        judge.keep_baseline(point)
        routing.observe(point)

    replay.run(Pass.BASELINE, observe)
    while routing.needs_another_pass():
        replay.steering = routing.steering
        replay.run(Pass.BASELINE, observe)
    replay.steering = routing.steering


def _doubts(rows: Sequence[Row], coverage: Coverage) -> list[Finding]:
    doubts = []
    if row := next((row for row in rows if row["status"] == DOUBTFUL), None):
        sentence = (
            f"At {row['place']} the error is {wording.percent(row['error'])} and the noise floor "
            f"{wording.percent(row['floor'])}, which is too close to call. Record more tokens, or in float32."
        )
        doubts.append(doubt("near the floor", sentence).at(row["place"]))
    if {OTHER_SHAPE, NO_ROWS, _UNEVEN} & set(coverage.dropped.values()):
        doubts.append(doubt("not compared", "Some of the run could not be compared, as is said below."))
    if sum(not math.isnan(row["gain_limit"]) for row in rows) < t.FEW_TOKENS:
        doubts.append(doubt("not paired", "Too few of the trace's modules could be paired with the reference's."))
    return doubts


def _faults(replay: Replay, judge: Judge, weights: list[WeightSample]) -> tuple[list[Finding], list[str]]:
    """The first, with remarks on it. If that one is a rounding, a far larger fault later on may still be a bug."""
    assert judge.first_fault and judge.largest_fault
    first = judge.first_in_prefill or judge.first_fault  # the prefill ran first
    findings = [explain(Fault(first, replay, weights, prefill_is_right=not judge.first_in_prefill))]
    largest = judge.largest_fault
    is_far_larger = largest is not first and not largest.error <= t.TOO_LARGE * first.error  # or it is NaN
    if findings[0].gravity == Gravity.LOST_BITS and is_far_larger:
        later = explain(Fault(largest, replay, weights, prefill_is_right=not judge.first_in_prefill))
        if later.gravity == Gravity.WRONG_RESULT:
            return [*findings, later], []
    remarks = [wording.size_of_fault(first, judge.rows)]
    if first is not judge.first_fault:
        remarks.append(f"There is another fault, only in decoding, at {judge.first_fault.point.place}.")
    if first.point.between and first.point.place in dict(replay.reference.named_modules()):
        remarks.append("The fault is in the code between {} and {}.".format(*first.point.between))
    return findings, remarks


def _replay_and_judge(replay: Replay, weights: list[WeightSample]) -> Report:
    trace, judge = replay.trace, Judge(replay.trace)
    _take_baseline(replay, judge)
    dropped = replay.run(Pass.EXACT, judge.judge) | dict.fromkeys(trace.uneven, _UNEVEN)
    coverage = coverage_of(trace) + Coverage(comparisons=len(judge.rows), dropped=dropped)
    remarks = wording.what_was_compared(trace, judge.rows, coverage)
    if judge.first_fault:
        findings, about_them = _faults(replay, judge, weights)
        remarks = about_them + remarks
    elif bad_sample := wrong_sample(trace):
        findings = [bad_sample.at("sampler")]
    elif judge.first_doubt and (rounding := settle_doubt(Fault(judge.first_doubt, replay, weights, False))):
        findings = [rounding]
    else:
        findings = compiled_findings(replay) + _doubts(judge.rows, coverage)
    if not findings:
        remarks.append(wording.sensitivity(judge.rows))
    return Report(findings, coverage, remarks, judge.rows, dict(trace.provenance))


def judge_trace(reference: Model, trace: Trace, is_quantised: bool = False) -> Report:
    """A run that may round more coarsely than its dtype is first judged as if it did not.

    So its floor is raised only once the rounding that it declares has been reproduced.
    """
    weights = require_same_weights(reference, trace)
    declared = DeclaredRounding.of(trace)
    with with_adapters(reference, trace):
        report = _replay_and_judge(Replay(reference, trace, declared), weights)
        while report.fault and (wider := declared.allowing(report.fault.rounded, trace, is_quantised)):
            declared = wider
            report = _replay_and_judge(Replay(reference, trace, declared), weights).adding(remarks=[str(declared)])
    return report
