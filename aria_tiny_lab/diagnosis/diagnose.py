"""Bug or rounding? Replay a trace twice, as a baseline and exactly, and judge the candidate between the two."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from torch import nn

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.causes import INPUT_GRIDS, cause_inside, cause_of
from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.evidence import DOUBTFUL, FAULT, Evidence
from aria_tiny_lab.diagnosis.fault import Fault
from aria_tiny_lab.diagnosis.findings import UNEXPLAINED, Finding, doubt
from aria_tiny_lab.diagnosis.forcing import OTHER_SHAPE
from aria_tiny_lab.diagnosis.given_text import Text, text_fault, with_text_check
from aria_tiny_lab.diagnosis.inputs import with_adapters
from aria_tiny_lab.diagnosis.inside import site_inside
from aria_tiny_lab.diagnosis.judge import Judge
from aria_tiny_lab.diagnosis.quantised import holding, judge_computation, logprobs_of, weights_of, with_soundness
from aria_tiny_lab.diagnosis.replay import Pass, replay
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.diagnosis.rounded_again import schemes_on_load
from aria_tiny_lab.diagnosis.rounded_weights import Soundness, judge_rounding, module_of
from aria_tiny_lab.diagnosis.same_model import has_other_matrices, require_same_architecture, require_same_weights
from aria_tiny_lab.diagnosis.schedule import NO_ROWS, coverage_of, wrong_sample
from aria_tiny_lab.diagnosis.vision import place_in_tower, wrong_image_tokens
from aria_tiny_lab.diagnosis.weights import WeightSample
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.quantisation.declared import Declared, Scheme, marked_on
from aria_tiny_lab.quantisation.grid import named_grid
from aria_tiny_lab.tracing.trace import Trace

# Causes that say only where a fault shows. What its own site shows is more telling.
_SYMPTOMS = ("position", "bias")
_UNEVEN = "the shapes change from step to step, or the output comes in parts"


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


def _doubts(table: pd.DataFrame, coverage: Coverage) -> list[Finding]:
    doubts = []
    for row in table[table["status"] == DOUBTFUL].head(1).itertuples():
        sentence = (
            f"At {row.place} the error is {_percent(row.error)} and the noise floor {_percent(row.floor)}: "
            "too close to call. Record more tokens, or in float32."
        )
        doubts.append(doubt("near the floor", sentence).at(row.place))
    if {OTHER_SHAPE, NO_ROWS, _UNEVEN} & set(coverage.dropped.values()):
        doubts.append(doubt("not compared", "Some of the run could not be compared, as is said below."))
    if table["gain_limit"].count() < t.ENOUGH_VALUES:
        doubts.append(doubt("not paired", "Too few of the trace's modules could be paired with the reference's."))
    return doubts


def _size_of_fault(evidence: Evidence, table: pd.DataFrame) -> str:
    subject = "The logits are" if evidence.point.what == "logits" else f"The {evidence.point.what} is"
    size = f"off by {_percent(evidence.error)}"
    if not math.isfinite(evidence.error):
        first = evidence.errors.isfinite().int().argmin()
        size = f"not finite, first at sequence {evidence.request[first]}, position {evidence.position[first]}"
    places = table.loc[table["status"] == FAULT, "place"].nunique()
    return f"{subject} {size}, where rounding gives {_percent(evidence.floor)}. Faulty places in all: {places}."


def _explain(fault: Fault) -> Finding:
    point, cause = fault.evidence.point, cause_of(fault)
    site = point.place
    if in_tower := place_in_tower(fault.reference, fault.trace, point):
        return UNEXPLAINED.at(in_tower)
    if not point.forced:  # an engine's block
        site, inner = site_inside(fault.reference, fault.trace, point, cause.branch if cause else None)
        if inner and (cause is None or cause.kind in _SYMPTOMS):
            cause = cause_inside(replace(fault, evidence=inner)) or cause
    return (cause or UNEXPLAINED).at(point.place, site)


def _judge(reference: Model, trace: Trace) -> Report:
    weights = require_same_weights(reference, trace)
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
    findings = []
    if judge.first_fault:
        evidence = judge.first_in_prefill or judge.first_fault  # the prefill ran first
        findings.append(_explain(Fault(evidence, reference, trace, weights, not judge.first_in_prefill)))
        point, about = evidence.point, [_size_of_fault(evidence, table)]
        if evidence is not judge.first_fault:
            about.append(f"There is another fault, only in decoding, at {judge.first_fault.point.place}.")
        if point.between and point.place in dict(reference.named_modules()):
            about.append("The fault is in the code between {} and {}.".format(*point.between))
        notes = about + notes
    elif bad_sample := wrong_sample(trace):
        findings.append(bad_sample.at("sampler"))
    else:
        findings += _doubts(table, coverage)
    if not findings:
        notes.append(_sensitivity(table))
    return Report(findings, coverage, notes, judge.rows, dict(trace.provenance))


def _judge_with_own_weights(reference: Model, trace: Trace, soundness: Soundness, is_declared: bool) -> Report:
    """A user who declares quantisation need not say that inputs are rounded too: the first fault shows it."""
    judge = partial(_judge, reference, trace)
    declared = trace.quantisation or Declared()
    report = judge_computation(reference, trace, declared.modules, judge)
    if is_declared and report.cause_kind == "rounded input":
        scheme = Scheme(inputs=INPUT_GRIDS[int(report.cause_numbers["grid"])])
        quantised = [module_of(name) for name in soundness.rounded]
        schemes = {name: scheme for name in quantised if not isinstance(reference.get_submodule(name), nn.Embedding)}
        report = judge_computation(reference, trace, schemes, judge)
    if declared.probed:
        remark = (
            f"{len(declared.probed)} packed matrices were read through their own kernels, "
            "so a fault in unpacking them counts as one of the weights."
        )
        return report.adding(remarks=[remark])
    return report


def _diagnose(reference: Model, trace: Trace, quantised: bool | str) -> Report:
    stated = None if isinstance(quantised, bool) else named_grid(quantised)
    require_same_architecture(reference, trace)
    if cause := wrong_image_tokens(trace):
        return Report([cause.at("image processor")], coverage_of(trace), provenance=dict(trace.provenance))
    dequantised = marked_on(reference)
    if not trace.own_weights:
        if quantised and not dequantised and has_other_matrices(reference, trace):
            raise LabError("The trace does not hold the quantised weights. Record it with keep_weights=True.")
        schemes = (trace.quantisation or dequantised or Declared()).modules or schemes_on_load(reference, trace)
        return judge_computation(reference, trace, schemes, partial(_judge, reference, trace))

    declared = trace.quantisation or Declared()
    is_declared = bool(quantised or declared.method)
    soundness = judge_rounding(weights_of(reference), trace.own_weights, declared, stated)
    if not soundness.rounded and (soundness.is_judged or not is_declared):  # the reference is no finer than they are
        return _judge_with_own_weights(reference, trace, soundness, is_declared)
    original = logprobs_of(reference, trace)
    with holding(reference, trace.own_weights):
        report = _judge_with_own_weights(reference, trace, soundness, is_declared)
        return with_soundness(report, soundness, (original, logprobs_of(reference, trace)), is_declared)


def diagnose(
    reference: Model, trace: Trace, *, quantised: bool | str = False, text: Text | None = None, tokenizer: Any = None
) -> Report:
    """Judge a trace against the trusted transformers model, which is left as it was found.

    `quantised` says that the candidate's weights are meant to be quantised, where its config does not. It may name
    their number format, such as "int4" or "fp8". With the `text` or chat that was asked, and the reference's
    `tokenizer`, the trace's tokens are checked too. For several sequences, give a list of them.
    """
    if text is None:
        return _diagnose(reference, trace, quantised)
    fault = text_fault(trace, text, tokenizer)
    return with_text_check(_diagnose(reference, trace, quantised), fault)
