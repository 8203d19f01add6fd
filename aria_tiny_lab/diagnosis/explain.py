"""Say what kind of fault an error is. It is a precision defect only if a rounding is shown to give it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from aria_tiny_lab.diagnosis import causes
from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.evidence import Evidence
from aria_tiny_lab.diagnosis.fault import Fault
from aria_tiny_lab.diagnosis.findings import UNEXPLAINED, Finding, precision_defect
from aria_tiny_lab.diagnosis.inside import site_inside
from aria_tiny_lab.diagnosis.random_rounding import could_be_random, either_way, last_cast, random_rounding
from aria_tiny_lab.diagnosis.replay import Pass
from aria_tiny_lab.diagnosis.reproduce import Search
from aria_tiny_lab.diagnosis.rounding import Rounding
from aria_tiny_lab.diagnosis.rounding_causes import out_of_range, reproduced, rounded_either_way
from aria_tiny_lab.diagnosis.vision import place_in_tower
from aria_tiny_lab.tracing.matmul import full_float32_products

# Causes that say only where a fault shows. What its own site shows is more telling.
_SYMPTOMS = ("position", "bias")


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


def _rounded_constant(fault: Fault) -> Finding | None:
    if not fault.evidence.point.factors or fault.evidence.error > t.ROUNDED_SCALAR_ERROR:
        return None
    search = Search(fault.evidence, fault.tape(Pass.BASELINE))
    roundings = search.of_a_constant()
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
        roundings = search.roundings()
        if roundings and not (formula and _fits_better(formula, search, roundings)):
            return reproduced(search, roundings)
        has_enough = len(evidence.errors) >= t.TOKENS_FOR_A_TREND
        if has_enough and (rounding := either_way(search)):
            return rounded_either_way(search, rounding)
    return last_cast(evidence) if math.isfinite(evidence.error) else None


def _random(fault: Fault) -> Finding | None:
    evidence = _affected(fault)
    return random_rounding(evidence, fault.tape(Pass.EXACT)) if could_be_random(evidence) else None


def _cause(fault: Fault) -> Finding | None:
    if plain := causes.plain_to_see(fault):
        return plain
    formula = causes.formula(fault)
    if weights := causes.other_weights(fault, formula):
        return weights
    if rounding := _rounded_constant(fault) if fault.is_a_pure_gain else _reproduced(fault, formula):
        return rounding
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
