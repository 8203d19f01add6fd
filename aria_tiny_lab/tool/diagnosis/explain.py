"""Say what kind of fault an error is. It is a precision defect only if a rounding is shown to give it."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from aria_tiny_lab.core.traces.torch_modes import full_float32_products
from aria_tiny_lab.tool.diagnosis import causes, thresholds as t
from aria_tiny_lab.tool.diagnosis.evidence import Evidence
from aria_tiny_lab.tool.diagnosis.fault import Fault
from aria_tiny_lab.tool.diagnosis.formats import FLOAT16, Mode
from aria_tiny_lab.tool.diagnosis.inside import site_inside
from aria_tiny_lab.tool.diagnosis.random_rounding import could_be_random, either_way, last_cast, random_rounding
from aria_tiny_lab.tool.diagnosis.replay import Pass
from aria_tiny_lab.tool.diagnosis.reproduce import Search
from aria_tiny_lab.tool.diagnosis.rounding import Rounded, Rounding
from aria_tiny_lab.tool.diagnosis.tape import Operand
from aria_tiny_lab.tool.diagnosis.vision import place_in_tower
from aria_tiny_lab.tool.diagnosis.wording import listed
from aria_tiny_lab.tool.findings import UNEXPLAINED, Finding, logic_bug, precision_defect

# What transformers' variables hold.
_MEANINGS = {
    r"q|query.*|q_embed": "the queries",
    r"k|key.*|k_embed": "the keys",
    r"v|value.*": "the values",
    r".*inv_freq.*": "RoPE's frequencies",
    r"freqs|emb": "RoPE's angles",
    r"position_ids.*": "the positions",
}
_ARGUMENTS = {
    ("result", 0): "the result",
    ("softmax", 0): "the scores before the softmax",
    ("linear", 0): "the input of a matrix product",
}
_VERBS = {Mode.NEAREST: "rounding", Mode.TRUNCATED: "truncating", Mode.FLUSHED: "flushing the denormals of"}
_LISTED = 4

# Causes that say only where a fault shows. What its own site shows is more telling.
_SYMPTOMS = ("position", "bias")


def _words(search: Search, operand: Operand) -> str:
    step, argument = search.steps[operand], operand.argument
    name = step.names.get(argument, "")
    if isinstance(constant := step.arguments[argument], float):
        return f"the constant {constant:.4g}"
    maker = getattr(step.maker_of(argument), "operation", None)
    if maker == "softmax":
        return "the softmax's probabilities"
    meanings = [meaning for pattern, meaning in _MEANINGS.items() if re.fullmatch(pattern, name)]
    fallback = f"`{name}`" if name else f"the result of `{maker}`" if maker else f"the input of `{step.operation}`"
    return meanings[0] if meanings else _ARGUMENTS.get((step.operation, argument), fallback)  # type: ignore[arg-type]


def _what(search: Search, roundings: list[Rounding]) -> str:
    """Those of one format."""
    things, format = list(dict.fromkeys(_words(search, each.where) for each in roundings)), roundings[0].format
    if len(things) > _LISTED:
        things = [*things[: _LISTED - 1], f"{len(things) - _LISTED + 1} more values"]
    return f"{_VERBS[format.mode]} {listed(things)} {'in' if format.mode == Mode.FLUSHED else 'to'} {format}"


def reproduced(search: Search, roundings: list[Rounding]) -> Finding:
    first, evidence = roundings[0], search.evidence
    bits = first.format.bits + 1
    if first.block:
        every = "every term" if first.block == 1 else f"every {first.block} terms"
        what = f"a running total after {every}" if first.is_running else f"the sum of {every}"
        sentence = f"too few bits: {_VERBS[first.format.mode]} {what} to {first.format} gives this error."
        return precision_defect("coarse sum", sentence, bits=bits, block=first.block)
    formats = dict.fromkeys(each.format for each in roundings)
    what = "; and ".join(_what(search, [each for each in roundings if each.format == format]) for format in formats)
    if first.format.mode == Mode.TRUNCATED:
        sentence = f"truncation: {what}, which errs toward zero, gives this error. Its bias is {evidence.gain:+.2%}."
        finding = precision_defect("truncation", sentence, bits=bits, bias=evidence.gain)
    else:
        finding = precision_defect("too few bits", f"too few bits: {what} gives this error.", bits=bits)
    steps = [search.steps[each.where] for each in roundings]
    rounded = [
        Rounded(each.format, step.operation, each.where.argument) for each, step in zip(roundings, steps, strict=True)
    ]
    return replace(finding, rounded=tuple(rounded))


def rounded_either_way(search: Search, rounding: Rounding) -> Finding:
    what, bits = _words(search, rounding.where), rounding.format.bits + 1
    sentence = f"too few bits: rounding {what} to {bits} significant bits, up or down at random, gives this error."
    return precision_defect("too few bits", sentence, bits=bits)


def out_of_range(search: Search, rounding: Rounding) -> Finding:
    what, largest, format = _words(search, rounding.where), search.largest[rounding.where], rounding.format
    if largest < format.smallest:
        sentence = f"underflow: {what} is at most {largest:.3g}, which is too small for {format.name}."
        return precision_defect("underflow", sentence, largest=largest)
    outcome = "is clamped" if format.saturates else "becomes infinite"
    sentence = f"overflow: {what} reaches {largest:.3g}, which {outcome} in {format.name}."
    return precision_defect("overflow", sentence, largest=largest)


def left_out(search: Search, factor: Operand, formula: Finding | None) -> Finding:
    how = f"the reference makes the same error if {_words(search, factor)} is replaced by 1 in this module's code."
    if formula:
        return replace(formula, sentence=f"{formula.sentence} A factor is left out: {how}")
    return logic_bug("factor left out", f"a factor is left out: {how}")


def _affected(fault: Fault) -> Evidence:
    """The prefill's tokens, or else the decoded ones. The two may run other kernels, and get other scales."""
    if not fault.decoded.any():
        return fault.evidence
    if fault.prefill_is_right:
        return fault.evidence.among(fault.decoded)
    prefill = fault.evidence.among(~fault.decoded)
    return prefill if prefill.error * t.DECLARED_FLOORS > fault.evidence.error else fault.evidence


def _searches(fault: Fault, evidence: Evidence) -> Iterator[Search]:
    """An unfused kernel rounds values that are in 16 bits already, and a fused one rounds its own float32 values."""
    for kind in [Pass.BASELINE, Pass.EXACT] if fault.trace.dtype.itemsize < 4 else [Pass.BASELINE]:
        yield Search(evidence, fault.tape(kind))


def _fits_better(formula: Finding, search: Search, roundings: list[Rounding]) -> bool:
    """A formula with one free number leaves only noise, so a rounding that leaves more has lost to it."""
    left = search.left_by(search.run(roundings))
    return "factor" in formula.numbers and not roundings[0].block and left > t.FIT_FLOORS * search.evidence.floor


def _rounded_gain(fault: Fault) -> Finding | None:
    """Only two roundings look like a pure gain: that of a constant, and an underflow of every value to zero."""
    evidence = fault.evidence
    if not evidence.candidate.any() and evidence.exact.abs().max() < FLOAT16.smallest:
        search = Search(evidence, fault.tape(Pass.BASELINE))
        underflow = search.out_of_range()
        return out_of_range(search, underflow) if underflow else None
    if not evidence.point.factors or evidence.error > t.ROUNDED_SCALAR_ERROR:
        return None
    search = Search(evidence, fault.tape(Pass.BASELINE))
    roundings = search.of_constants()
    return reproduced(search, roundings) if roundings else None


def _reproduced(fault: Fault, formula: Finding | None) -> Finding | None:
    evidence = _affected(fault)
    if not evidence.baseline.isfinite().all():
        largest = evidence.exact.abs().max().item()
        sentence = f"overflow: even the reference is not finite in this dtype. Its exact values reach {largest:.3g}."
        return precision_defect("overflow", sentence, largest=largest)
    for search in _searches(fault, evidence):
        if rounding := search.out_of_range():
            return out_of_range(search, rounding)
        if not math.isfinite(evidence.error):
            continue
        if factor := search.factor_left_out():
            return left_out(search, factor, formula)
        roundings = search.roundings()
        if roundings and not (formula and _fits_better(formula, search, roundings)):
            return reproduced(search, roundings)
        has_enough = len(evidence.errors) >= t.TOKENS_FOR_A_TREND
        if has_enough and (rounding := either_way(search)):
            return rounded_either_way(search, rounding)
    return last_cast(evidence) if math.isfinite(evidence.error) else None


def _random(fault: Fault) -> Finding | None:
    evidence = _affected(fault)
    if not evidence.point.forced and evidence.error > t.GROSS_ERROR:
        return None  # A whole block mixes its channels so well that a wrong split into heads looks random too.
    return random_rounding(evidence, fault.tape(Pass.EXACT)) if could_be_random(evidence) else None


def _cause(fault: Fault) -> Finding | None:
    if plain := causes.plain_to_see(fault):
        return plain
    formula = causes.formula(fault)
    if weights := causes.other_weights(fault, formula):
        return weights
    if repeated := _rounded_gain(fault) if fault.is_a_pure_gain else _reproduced(fault, formula):
        return repeated
    # A norm that rounds its statistic scales each token, as one with a wrong formula does.
    is_statistic = formula and formula.kind == "token scale" and fault.evidence.point.is_norm
    if formula is None or (is_statistic and fault.evidence.error < t.ROUNDED_SCALAR_ERROR):
        formula = _random(fault) or formula
    return causes.in_decoding(fault, formula) or formula or causes.symptom(fault)


@contextmanager
def _as_in_a_replay() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), full_float32_products():
        yield


def settle_doubt(fault: Fault) -> Finding | None:
    """An error too near the floor to call by its size is a precision defect if a coarser format reproduces it."""
    if not fault.evidence.size.isfinite().all():
        return None
    place = fault.evidence.point.place
    with _as_in_a_replay():
        for search in _searches(fault, fault.evidence):
            if roundings := search.of_operands():
                return reproduced(search, roundings).at(place)
    cast = last_cast(fault.evidence)
    return cast.at(place) if cast else None


def explain(fault: Fault) -> Finding:
    point = fault.evidence.point
    if in_tower := place_in_tower(fault.replay, point):
        return UNEXPLAINED.at(in_tower)
    with _as_in_a_replay():
        cause = _cause(fault)
    site = point.place
    if not point.forced:  # an engine's block
        site, inner = site_inside(fault.replay, point, cause.branch if cause else None)
        if inner and (cause is None or cause.kind in _SYMPTOMS):
            cause = causes.cause_inside(replace(fault, evidence=inner)) or cause
    return (cause or UNEXPLAINED).at(point.place, site)
