"""Replay a trace twice, as a baseline and exactly, and judge what the candidate computed between the two."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.rows import LOGITS, Key
from aria_tiny_lab.core.traces.torch_modes import COMPILED_LOGITS
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t, wording
from aria_tiny_lab.tool.diagnosis.declared import DeclaredRounding
from aria_tiny_lab.tool.diagnosis.evidence import DOUBTFUL, FAULT, NOISE, Evidence
from aria_tiny_lab.tool.diagnosis.explain import explain, settle_doubt
from aria_tiny_lab.tool.diagnosis.fault import Cause, Fault
from aria_tiny_lab.tool.diagnosis.forcing import OTHER_SHAPE
from aria_tiny_lab.tool.diagnosis.inputs import with_adapters
from aria_tiny_lab.tool.diagnosis.point import Point
from aria_tiny_lab.tool.diagnosis.replay import Pass, Replay
from aria_tiny_lab.tool.diagnosis.routing import Routing
from aria_tiny_lab.tool.diagnosis.schedule import NO_ROWS, coverage_of, decoded_tokens, wrong_sample
from aria_tiny_lab.tool.diagnosis.weights import WeightSample, require_same_weights
from aria_tiny_lab.tool.diagnosis.wording import percent
from aria_tiny_lab.tool.findings import Coverage, Finding, Gravity, doubt, logic_bug
from aria_tiny_lab.tool.report import Report, Row

PLACE = "compiled graph"
OTHER_BOUNDARY = "other boundary"  # the status of a block that is judged through the residual stream alone

_UNEVEN = "the shapes change from step to step, or the output comes in parts"


def _row(evidence: Evidence) -> Row:
    layer = re.search(r"\.(\d+)(\.|$)", evidence.point.place)
    has_gain = len(evidence.errors) and not evidence.is_choice
    return {
        "place": evidence.point.place,
        "what": evidence.point.what,
        "layer": layer and int(layer[1]),
        "error": evidence.error,
        "floor": evidence.floor,
        "gain": evidence.gain if has_gain else math.nan,
        "gain_limit": evidence.gain_limit if has_gain else math.nan,
        "tied_tokens": evidence.tied_tokens,
        "status": evidence.status,
        "token_gain_limit": evidence.token_limits[0] if has_gain else math.nan,
        "token_error_limit": evidence.token_limits[1] if has_gain else math.nan,
    }


def _ends_at_another_boundary(block: Evidence, stream: Evidence) -> bool:
    """An engine's block that differs grossly and leaves the stream right has left some work to its layer."""
    if block.point.forced or stream.status == FAULT or not block.error > t.GROSS_ERROR:
        return False
    return bool((stream.errors * stream.size).median() < t.REACHES_THE_STREAM * (block.errors * block.size).median())


class Judge:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.rows: list[Row] = []
        self.first_fault: Evidence | None = None
        self.first_in_prefill: Evidence | None = None  # one that the prompts' own tokens show
        self.first_doubt: Evidence | None = None
        self.largest_fault: Evidence | None = None
        self._baselines: dict[Key, Tensor] = {}
        self._baseline_scores: dict[int, Tensor] = {}
        self._suspects: list[tuple[Evidence, Row]] = []  # faults that wait for the next forced value to confirm them

    def keep_baseline(self, point: Point) -> None:
        baseline = point.reference
        if (
            point.is_norm and point.candidate.dtype == self.trace.dtype
        ):  # a float32 norm may leave its cast to the caller
            baseline = baseline.to(self.trace.dtype)
        is_same = baseline.dtype == point.candidate.dtype and torch.equal(baseline, point.candidate)
        self._baselines[point.key] = point.candidate if is_same else baseline.clone()
        self._baseline_scores |= {choice.serial: choice.scores for choice in point.choices}

    def judge(self, point: Point) -> None:
        if point.key not in self._baselines:
            return
        baseline, rank_gap = self._baselines.pop(point.key), self.trace.rank_gaps.get(point.key, 0.0)
        serials = [choice.serial for choice in point.choices if choice.serial in self._baseline_scores]
        scores = {serial: self._baseline_scores.pop(serial) for serial in serials}  # the first point answers for them
        evidence = Evidence(point, baseline, self.trace.attention_mask, rank_gap, scores)
        self.rows.append(_row(evidence))
        if evidence.status == FAULT:
            evidence.keep()
            self._suspects.append((evidence, self.rows[-1]))
        if evidence.status == DOUBTFUL and self.first_doubt is None:
            evidence.keep()
            self.first_doubt = evidence
        if point.forced:
            self._settle(evidence)

    def _confirm(self, fault: Evidence) -> None:
        self.first_fault = self.first_fault or fault
        if self.largest_fault is None or not fault.error <= self.largest_fault.error:
            self.largest_fault = fault
        if self.first_in_prefill is None:
            decoded = decoded_tokens(self.trace, fault)
            if not decoded.any() or fault.among(~decoded).status == FAULT:
                self.first_in_prefill = fault

    def _settle(self, stream: Evidence) -> None:
        for suspect, row in self._suspects:
            if _ends_at_another_boundary(suspect, stream):
                row |= {"status": OTHER_BOUNDARY, "error": stream.error, "floor": stream.floor}
            else:
                self._confirm(suspect)
        self._suspects.clear()


def _before_the_first_flip(evidence: Evidence) -> Tensor:
    """Once a token has had other experts, all the later ones of its sequence see that."""
    is_off = torch.zeros_like(evidence.judged)
    is_off[evidence.request, evidence.position] = evidence.errors > t.DOUBTFUL * evidence.floors.median()
    return evidence.pick(is_off.cumsum(1) == 0)


def compiled_findings(replay: Replay) -> list[Finding]:
    """The eager run was judged module by module. Its distance from an exact run, end to end, is the graph's floor."""
    trace = replay.trace
    compiled, (eager, present) = trace.attachments.get(COMPILED_LOGITS), trace.as_batch(LOGITS)
    if compiled is None or torch.equal(compiled, eager):
        return []
    exact = replay.unforced_logits().cpu()
    point = Point(LOGITS, PLACE, "logits", exact, compiled, present, is_logits=True)
    evidence = Evidence(point, eager, trace.attention_mask)
    if evidence.status == NOISE:
        return []
    sizes = f"off by {percent(evidence.error)} when compiled, and by {percent(evidence.floor)} in eager mode"
    if replay.steering and _before_the_first_flip(evidence).any():
        sentence = f"The logits are {sizes}. A tie at a router could do that, and so could a bug. Record in float32."
        return [doubt("compiled", sentence).at(PLACE)]
    return [
        logic_bug("compiled", f"the model is right in eager mode, and wrong when compiled: its logits are {sizes}.").at(
            PLACE
        )
    ]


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


def _may_be_carried_over(rounding: Finding, later: Finding, error: float) -> bool:
    """Modules that were not compared were not forced either, so their roundings all add up in whatever follows."""
    return later.kind is None and error < t.TOO_LARGE * 2.0 ** -rounding.numbers.get("bits", math.inf)


def _faults(
    replay: Replay, judge: Judge, fault_at: Callable[..., Fault], has_gaps: bool
) -> tuple[list[Finding], list[str]]:
    """The first, with remarks on it. If that one is a rounding, a far larger fault later on may still be a bug."""
    assert judge.first_fault and judge.largest_fault
    first = judge.first_in_prefill or judge.first_fault  # the prefill ran first
    findings = [explain(fault_at(first, prefill_is_right=not judge.first_in_prefill))]
    largest = judge.largest_fault
    is_far_larger = largest is not first and not largest.error <= t.TOO_LARGE * first.error  # or it is NaN
    if findings[0].gravity == Gravity.LOST_BITS and is_far_larger:
        later = explain(fault_at(largest, prefill_is_right=not judge.first_in_prefill))
        is_carried_over = has_gaps and _may_be_carried_over(findings[0], later, largest.error)
        if later.gravity == Gravity.WRONG_RESULT and not is_carried_over:
            return [*findings, later], []
    remarks = [wording.size_of_fault(first, judge.rows)]
    if first is not judge.first_fault:
        remarks.append(f"There is another fault, only in decoding, at {judge.first_fault.point.place}.")
    if first.point.between and first.point.place in dict(replay.reference.named_modules()):
        remarks.append("The fault is in the code between {} and {}.".format(*first.point.between))
    return findings, remarks


def _replay_and_judge(replay: Replay, weights: list[WeightSample], more_causes: Sequence[Cause]) -> Report:
    fault_at = partial(Fault, replay=replay, weights=weights, more_causes=more_causes)
    trace, judge = replay.trace, Judge(replay.trace)
    _take_baseline(replay, judge)
    dropped = replay.run(Pass.EXACT, judge.judge) | dict.fromkeys(trace.uneven, _UNEVEN)
    coverage = coverage_of(trace) + Coverage(comparisons=len(judge.rows), dropped=dropped)
    remarks = wording.what_was_compared(trace, judge.rows, coverage)
    if judge.first_fault:
        findings, about_them = _faults(replay, judge, fault_at, has_gaps=bool(dropped))
        remarks = about_them + remarks
    elif bad_sample := wrong_sample(trace):
        findings = [bad_sample.at("sampler")]
    elif judge.first_doubt and (rounding := settle_doubt(fault_at(judge.first_doubt, prefill_is_right=False))):
        findings = [rounding]
    else:
        findings = compiled_findings(replay) + _doubts(judge.rows, coverage)
    if not findings:
        remarks.append(wording.sensitivity(judge.rows))
    return Report(findings, coverage, remarks, judge.rows, dict(trace.provenance))


def judge_trace(
    reference: Model, trace: Trace, is_quantised: bool = False, more_causes: Sequence[Cause] = ()
) -> Report:
    """A run that may round more coarsely than its dtype is first judged as if it did not.

    So its floor is raised only once the rounding that it declares has been reproduced.
    """
    weights = require_same_weights(reference, trace)
    declared = DeclaredRounding.of(trace)
    with with_adapters(reference, trace):
        report = _replay_and_judge(Replay(reference, trace, declared), weights, more_causes)
        while report.fault and (wider := declared.allowing(report.fault.rounded, trace, is_quantised)):
            declared = wider
            report = _replay_and_judge(Replay(reference, trace, declared), weights, more_causes).adding(
                remarks=[str(declared)]
            )
    return report
