"""Observes the baseline pass and then the exact one. Keeps a row for every point, and the first fault's tensors."""

import math
import re

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.evidence import DOUBTFUL, FAULT, Evidence
from aria_tiny_lab.diagnosis.point import Point
from aria_tiny_lab.diagnosis.report import Row
from aria_tiny_lab.diagnosis.schedule import decoded_tokens
from aria_tiny_lab.tracing.rows import Key
from aria_tiny_lab.tracing.trace import Trace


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
                row |= {"status": "other boundary", "error": stream.error, "floor": stream.floor}
            else:
                self._confirm(suspect)
        self._suspects.clear()
