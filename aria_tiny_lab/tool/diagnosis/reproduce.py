"""Rounding is repeatable, so a precision defect is named by repeating it.

The faulty code runs again with an operand, a running total or its result rounded. A rounding *reproduces* the error
if it comes much nearer to the candidate than its *controls* do: the same rounding in the same place, onto levels that
are shifted a little. A control has the size and the bias of the real thing, so a bug cannot pass by resembling those.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.evidence import FAULT, Evidence, rms
from aria_tiny_lab.tool.diagnosis.formats import (
    BFLOAT16,
    BOUNDED,
    E4M3,
    E5M2,
    FLOAT16,
    FORMATS,
    OF_DTYPE,
    SHALLOW,
    TF32,
    Format,
    Mode,
)
from aria_tiny_lab.tool.diagnosis.replay import Taped
from aria_tiny_lab.tool.diagnosis.rounding import Control, Rounding, as_a_gain, on_other_levels, run_rounded, terms_of
from aria_tiny_lab.tool.diagnosis.screening import shortlist
from aria_tiny_lab.tool.diagnosis.tape import Operand, Step

_SHIFTS = (0.823, 0.859, 0.893, 0.927, 1.079, 1.109, 1.163, 1.217)  # one for each control
_GAINS = (0.7, 1.0, 1.4, 2.0)  # as multiples of a truncation's bias
_PLAIN = [each for each in FORMATS if each.scale == 1 and not each.sharing]
_USUAL = (BFLOAT16, FLOAT16, TF32, E4M3, E5M2)  # tried at every operand, where no shortlist can be made
_SCALINGS = ("mul", "div", "layer_norm", "rms_norm", "group_norm")  # the norms take a weight
_BYTES_FOR_A_VALUE = 16  # itself, its gradient, and as much again to spare
_ALIKE = 0.1  # of formats whose distances are this near, the plainest is named
_SCALE_STEPS = (1.005, 1.0012, 1.0003)
_FORMATS_AT_ONCE = 3  # keys and values may each have a scale of their own, and the probabilities a third format
_BLOCKS = (1, 2, 4, 8, 16, 32, 64)  # terms that a kernel may add exactly, before it adds them to its running total
_SPLITS = (2, 4, 8, 16)  # or the parts into which it may cut the whole sum


def _easily_confused(format: Format) -> list[Format]:
    """The shortlist is made from a sample, on which formats of one width, or of one range, can look alike."""
    same_range = [
        each for each in _PLAIN if each.mode == format.mode == Mode.FLUSHED and each.smallest == format.smallest
    ]
    return list(dict.fromkeys([*(each for each in _PLAIN if each.bits == format.bits), *same_range, format]))


class Search:
    """For the roundings of one tape that give the evidence's error. Tensors are [judged tokens, width]."""

    def __init__(self, evidence: Evidence, taped: Taped) -> None:
        self.evidence, self.taped, self.tape = evidence, taped, taped.tape
        self.steps: dict[Operand, Step] = {}
        self.largest: dict[Operand, float] = {}
        self.sizes: dict[Operand, int] = {}  # how many values each tensor has
        self._constants: list[Operand] = []
        self._terms: dict[Operand, int] = {}
        self._factors: dict[Operand, None] = {}  # positive tensors that scale a value, and are not 1 even in bfloat16
        self._result = self.tape.visit(self._note)
        self.fits_in_memory = _BYTES_FOR_A_VALUE * sum(self.sizes.values()) < psutil.virtual_memory().available
        if self.fits_in_memory:
            self.tape.keep_results()
        self.unchanged = self._rows(self._result)
        self._gained = self._as_stored(evidence.exact * (1 + evidence.gain))  # what a plain gain would have given
        # A token counts by its relative error, but for no more than a typical one: a few may have changed experts.
        errors = evidence.errors.nan_to_num(0, 0, 0)
        self._weights = 1 / (evidence.size * errors.clamp_min(rms(errors) or 1))[:, None]
        self._along = F.normalize((evidence.exact * self._weights).flatten(), dim=0).view_as(evidence.exact)

    def _note(self, operand: Operand, step: Step, value: Any) -> None:
        self.steps[operand] = step
        if isinstance(value, float):
            self._constants += [operand] * (operand not in self._constants)
            return
        self.sizes[operand] = self.sizes.get(operand, 0) + value.numel()
        lowest, highest = (each.item() for each in value.aminmax())
        if step.operation in _SCALINGS and 0 < lowest < highest and (value.bfloat16() != 1).any():
            self._factors[operand] = None
        least, greatest = abs(lowest), abs(highest)
        if max(least, greatest) < torch.finfo(value.dtype).max / 2:  # or else it is a mask
            self.largest[operand] = max(self.largest.get(operand, 0), least, greatest)
        if operand.argument == 0 and (terms := terms_of(step, step.arguments | {0: value})):
            self._terms[operand] = terms

    def _rows(self, result: Tensor) -> Tensor:
        return self._as_stored(self.evidence.pick(self.taped.arrange(result))[:, : self.evidence.exact.shape[-1]])

    def _as_stored(self, rows: Tensor) -> Tensor:
        return rows.to(self.evidence.candidate.dtype).to(self.evidence.exact.dtype)

    def run(
        self, roundings: list[Rounding], controlled: Sequence[Rounding] = (), control: Control | None = None
    ) -> Tensor:
        return self._rows(run_rounded(self.tape, roundings, controlled, control))

    def _misfit(self, rows: Tensor) -> Tensor:
        """Without its gain. Any truncation gives a gain, and so do many bugs, so a gain cannot tell which it was."""
        misfit = ((self.evidence.candidate - rows) * self._weights).nan_to_num(1, 1, -1)
        return misfit - (misfit * self._along).sum() * self._along

    def _distance(self, rows: Tensor) -> float:
        return vector_norm(self._misfit(rows)).item()

    def _at_the_result(self, rows: Tensor) -> Tensor:
        """The inverse of `_rows`: the same numbers, laid out as the tape's result is."""
        with torch.enable_grad():
            result = torch.zeros_like(self._result, dtype=rows.dtype, requires_grad=True)
            picked = self.evidence.pick(self.taped.arrange(result))[:, : rows.shape[-1]]
            return torch.autograd.grad(picked, result, rows)[0]

    def _is_harmless(self, format: Format) -> bool:
        """An exact tape lacks the roundings that every run in the candidate's dtype makes."""
        return self.taped.is_exact and format == OF_DTYPE.get(self.evidence.candidate.dtype)

    def _suspects(self, known: list[Rounding], rows: Tensor) -> list[Rounding]:
        misfit = self._misfit(rows)
        direction = misfit * self._weights
        size = direction.abs().max().clamp_min(torch.finfo(direction.dtype).tiny)
        energy = (misfit.square().sum() / size).item()
        suspects = [Rounding(format, operand) for operand in self.sizes for format in _USUAL]
        if self.fits_in_memory:  # a backward pass holds on to every operand
            with suppress(RuntimeError):  # an operation may have no gradient
                suspects = shortlist(self.tape, known, self._at_the_result(direction / size), energy, len(self.sizes))
        return [each for each in suspects if not self._is_harmless(each.format)]

    def _coarse_sums(self) -> Iterator[Rounding]:
        coarse_enough = -math.log2(self.evidence.error)  # a format of b bits errs by about a quarter of 2^-b
        formats = [each for each in _PLAIN if coarse_enough - 3 < each.bits < coarse_enough]
        for operand, terms in self._terms.items():
            splits = sorted({-(-terms // parts) for parts in _SPLITS})
            for format, block in itertools.product((BFLOAT16, FLOAT16), sorted({*_BLOCKS, *splits})):
                yield Rounding(format, operand, block, is_running=True)
            yield from (Rounding(format, operand, block) for format in formats for block in splits)

    def readers_of(self, operand: Operand) -> list[Operand]:
        """All that take the same value, as a cosine and a sine take one angle."""
        maker = self.steps[operand].maker_of(operand.argument)
        same = [other for other in self.sizes if self.steps[other].maker_of(other.argument) is maker]
        return same if maker else [operand]

    def _nearest(self, known: list[Rounding], suspects: list[Rounding], distance: float) -> list[Rounding]:
        """The one that brings the result nearest to the candidate's, alone or wherever its value is read."""
        trials: list[tuple[Rounding, ...]] = [(each,) for each in suspects]
        trials += [tuple(each._replace(where=other) for other in self.readers_of(each.where)) for each in suspects]
        tried = {trial: self._distance(self.run([*known, *trial])) for trial in dict.fromkeys(trials)}
        best = min(tried, key=tried.__getitem__, default=())
        return list(best) if best and tried[best] < (1 - t.WORTH_ADDING) * distance else []

    def _in_the_best_format(
        self, known: list[Rounding], found: list[Rounding], formats: list[Format], slack: float = 0
    ) -> list[Rounding]:
        """The first whose distance is within `slack` of the least."""
        trials = [
            [each._replace(format=format) for each in found] for format in formats if not self._is_harmless(format)
        ]
        distances = [self._distance(self.run(known + trial)) for trial in trials]
        return next(
            trial for trial, each in zip(trials, distances, strict=True) if each <= (1 + slack) * min(distances)
        )

    def _with_its_scale(self, known: list[Rounding], found: Rounding) -> Rounding:
        """The shortlist knows a fixed scale only roughly."""
        for step in _SCALE_STEPS if found.format.scale != 1 else ():
            formats = [replace(found.format, scale=found.format.scale * step**power) for power in range(-2, 3)]
            (found,) = self._in_the_best_format(known, [found], formats)
        return found

    def _adding(self, found: list[Rounding], trials: Iterable[Rounding]) -> list[Rounding]:
        """Each trial in turn is kept if it brings the result nearer."""
        distance = self._distance(self.run(found))
        for trial in trials:
            if distance > 0 and trial not in found:
                nearer = self._distance(self.run([*found, trial]))
                if nearer < (1 - t.WORTH_ADDING) * distance:
                    found, distance = [*found, trial], nearer
        return found

    def _spread(self, known: list[Rounding], first: list[Rounding]) -> list[Rounding]:
        """A kernel seldom rounds only one thing, so try the same format at every other operand."""
        found = known + first
        if self._leaves_only_noise(self.run(found)):
            return first
        taken = [each.where for each in found]
        others = [Rounding(first[0].format, operand) for operand in self.sizes if operand not in taken]
        distance = self._distance(self.run(found))
        alone = {each: self._distance(self.run([*found, each])) for each in others}
        found = self._adding(found, sorted((each for each in others if alone[each] < distance), key=alone.__getitem__))
        if not self._leaves_only_noise(self.run(found)):  # a later rounding matches only once the earlier ones do
            found = self._adding(found, others)
        return found[len(known) :]

    def _beats_its_controls(self, known: list[Rounding], added: list[Rounding]) -> bool:
        rows = self.run(known + added)
        distance = self._distance(rows)
        controls = [self._distance(self.run(known + added, added, on_other_levels(shift))) for shift in _SHIFTS]
        if added[0].format.mode == Mode.TRUNCATED:
            gains = [self._distance(self.run(known + added, added, as_a_gain(times))) for times in _GAINS]
            gains.append(self._distance(self._gained))
            if min(gains) < distance:
                return False
        typical, spread = statistics.median(controls), statistics.stdev(controls)
        if sum(self.sizes[each.where] for each in added) < t.MANY_VALUES:  # a few can match by chance
            return distance < t.EXACTLY_REPRODUCED * typical and self._leaves_only_noise(rows)
        return distance < max(t.MOST * min(controls), typical - t.CONTROL_SIGMAS * spread)

    def left_by(self, rows: Tensor) -> float:
        return rms(vector_norm(self.evidence.candidate - rows, dim=-1) / self.evidence.size)

    def _leaves_only_noise(self, rows: Tensor) -> bool:
        return self.left_by(rows) <= min(t.LEFT_FLOORS * self.evidence.floor, t.MOST * self.evidence.error)

    def _accounts_for_it_all(self, rows: Tensor) -> bool:
        """Would the candidate pass, had it declared these roundings? A bug may lie on top of a precision defect."""
        declared = self.evidence.with_baseline(rows)
        return declared.status != FAULT and declared.error <= t.DECLARED_FLOORS * declared.floor

    def of_operands(self) -> list[Rounding]:
        known: list[Rounding] = []
        rows = self.unchanged
        for _ in range(_FORMATS_AT_ONCE):
            suspects = [self._with_its_scale(known, each) for each in self._suspects(known, rows)]
            first = self._nearest(known, suspects, self._distance(rows))
            if not first:
                break
            added = self._in_the_best_format(
                known, self._spread(known, first), _easily_confused(first[0].format), _ALIKE
            )
            if not self._beats_its_controls(known, added):
                break
            known += added
            rows = self.run(known)
            if self._leaves_only_noise(rows):
                break
        return known if known and self._accounts_for_it_all(rows) else []

    def _is_constant(self, operand: Operand) -> bool:
        """A single number, or a value on the way from the weights to a constant such as softplus(alpha)."""
        step = self.steps[operand]
        maker = step.maker_of(operand.argument)
        return self.sizes[operand] == 1 or step.is_constant or bool(maker and maker.is_constant)

    def of_constants(self) -> list[Rounding]:
        """One number can match by chance, so only the 16-bit formats are tried, and the match has to be close."""
        if self.evidence.error > t.ROUNDED_SCALAR_ERROR:
            return []
        groups = [*([operand] for operand in self._constants), list(filter(self._is_constant, self.sizes))]
        allowed = min(t.EXACTLY_REPRODUCED * self.left_by(self.unchanged), t.LEFT_FLOORS * self.evidence.floor)
        for operands, format in itertools.product(filter(None, groups), (BFLOAT16, FLOAT16)):
            trial = [Rounding(format, operand) for operand in operands]
            if self.left_by(self.run(trial)) < allowed:
                return trial
        return []

    def factor_left_out(self) -> Operand | None:
        """A factor near 1 becomes 1 in a format of two or three bits, but far more often it was never applied."""
        for factor in self._factors:

            def as_ones(operand: Operand, _: Step, value: Any, factor: Operand = factor) -> Any:
                return torch.ones_like(value) if operand == factor else value

            if self._leaves_only_noise(self._rows(self.tape.run(as_ones, only={factor.call_stack}))):
                return factor
        return None

    def _of_a_sum(self) -> list[Rounding]:
        """Only the first outputs of a product are summed coarsely, so the rest has to look like them in size."""
        if len(self._terms) > 1 or self.taped.is_exact:
            return []
        error = self._misfit(self.unchanged)
        for trial in self._coarse_sums():
            rows = self.run([trial])
            touched = rows != self.unchanged
            left = ((self.evidence.candidate - rows) * self._weights)[touched]
            is_reproduced = touched.sum() >= t.TOKENS_FOR_A_TREND and rms(left) < t.MOST * rms(error[touched])
            beats_a_gain = rms(left) < rms(((self.evidence.candidate - self._gained) * self._weights)[touched])
            if is_reproduced and beats_a_gain and rms(error) < t.DECLARED_FLOORS * rms(error[touched]):
                return [trial]
        return []

    def out_of_range(self) -> Rounding | None:
        """A value that outgrows its format spoils its whole token, so it is enough to find the same tokens spoilt."""
        wrong = self.evidence.wrong
        too_large = [
            (each, operand) for each in BOUNDED for operand, most in self.largest.items() if most > each.largest
        ]
        too_small = [
            (each, operand) for each in SHALLOW for operand, most in self.largest.items() if 0 < most < each.smallest
        ]
        for rounding in itertools.starmap(Rounding, too_large + too_small):
            rows = self.run([rounding])
            is_broken, broken = ~self.evidence.candidate.isfinite().all(-1), ~rows.isfinite().all(-1)
            if is_broken.any() and (is_broken & broken).sum() > t.MOST * (is_broken | broken).sum():
                return rounding
            left = vector_norm((self.evidence.candidate - rows)[wrong])
            if left < t.EXACTLY_REPRODUCED * vector_norm((self.evidence.candidate - self.unchanged)[wrong]):
                return rounding
        return None

    def roundings(self) -> list[Rounding]:
        """There are none if the error cannot be reproduced."""
        return self.of_operands() or self.of_constants() or self._of_a_sum()
