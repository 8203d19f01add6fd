"""Recognise a rounding that cannot be repeated: a random one, or one whose exact input the trace does not hold.

Such an error is small, is spread evenly over the tokens and the channels, and says nothing about the input.
A wrong formula fails one of these, since it is a smooth function of the values that it was given.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aria_tiny_lab.core.casts import mantissa_bits
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.declared import PRODUCTS
from aria_tiny_lab.tool.diagnosis.evidence import Evidence, rms
from aria_tiny_lab.tool.diagnosis.formats import Format, Mode
from aria_tiny_lab.tool.diagnosis.replay import Taped
from aria_tiny_lab.tool.diagnosis.reproduce import Search
from aria_tiny_lab.tool.diagnosis.rounding import Rounding
from aria_tiny_lab.tool.diagnosis.tape import Operand, Step
from aria_tiny_lab.tool.diagnosis.wording import percent
from aria_tiny_lab.tool.findings import Finding, precision_defect

_NUDGE = 2.0**-10  # small enough for the output to move in proportion, and large beside float32's own rounding
_PROBE_BITS = 5
_MOST_TOKENS = 512  # whose pairs are compared


def _step_of(values: Tensor, bits: int) -> Tensor:
    """The distance between levels at each value, with its sign."""
    return (values / values.frexp().mantissa.abs()).nan_to_num(0, 0, 0) * 2.0 ** (-1 - bits)


def last_cast(evidence: Evidence) -> Finding | None:
    """The values lie on a grid of few bits, each next to its exact value. They show how the last cast was made."""
    candidate, exact = evidence.candidate.to(evidence.exact.dtype), evidence.exact
    bits = mantissa_bits(candidate)
    if evidence.error > min(t.LAST_CAST_STEPS * 2.0**-bits, t.LARGEST_ROUNDING_ERROR) or not _is_even(evidence):
        return None
    # Truncation takes half a step from every value. A gain takes more from those that are high in their binade.
    counts = exact.abs() > exact.abs().median(-1, keepdim=True).values
    steps = _step_of(exact, bits)[counts]
    fitted = torch.stack([torch.ones_like(steps), exact[counts] / steps], 1).double().cpu()
    lost = ((exact - candidate)[counts] / steps).double().cpu()
    by_step, by_size = torch.linalg.lstsq(fitted, lost).solution * fitted.mean(0)
    if lost.mean() > t.LEAN and by_step > by_size:
        sentence = (
            f"truncation: the cast to {bits + 1} significant bits errs toward zero, a bias of {evidence.gain:+.2%}."
        )
        return precision_defect("truncation", sentence, bits=bits + 1, bias=evidence.gain)
    full = mantissa_bits(evidence.baseline)
    if bits < full and (lost.abs() < 1).double().mean() > t.NEARLY_ALL:
        sentence = f"too few bits: values keep {bits + 1} significant bits, where the reference keeps {full + 1}."
        return precision_defect("too few bits", sentence, bits=bits + 1)
    return None


def either_way(search: Search) -> Rounding | None:
    """Where each output follows from one value, it must be what rounding that value down gives, or else up."""
    evidence = search.evidence
    if any(step.operation in PRODUCTS for step in search.steps.values()):
        return None
    for operand in search.sizes:

        def run(bits: int, mode: Mode, operand: Operand = operand) -> Tensor:
            return search.run([Rounding(Format("", bits, mode=mode), each) for each in search.readers_of(operand)])

        probe = rms(vector_norm(run(_PROBE_BITS, Mode.TRUNCATED) - search.unchanged, dim=-1) / evidence.size)
        if not 0 < probe < math.inf:
            continue
        likely = round(_PROBE_BITS - math.log2(evidence.error / probe))  # each further bit halves the error
        doubt = 2 if search.sizes[operand] >= t.MANY_VALUES else 4  # the size of a few errors says less
        for bits in range(max(likely - doubt, 1), likely + doubt):
            down, up = run(bits, Mode.TRUNCATED), run(bits, Mode.AWAY)
            is_down = (evidence.candidate - down).abs() < (evidence.candidate - up).abs()
            share_down = is_down[down != up].float().mean()
            goes_both_ways = 1 - t.NEARLY_ALL < share_down < t.NEARLY_ALL  # or else it could be a gain
            left = search.left_by(torch.where(is_down, down, up))
            if goes_both_ways and left < t.EXACTLY_REPRODUCED * search.left_by(search.unchanged):
                return Rounding(Format("", bits), operand)
    return None


def _is_even(evidence: Evidence) -> bool:
    """Nearly every token and every channel has its share of the error, and no entry has far more."""
    typical_value = evidence.size[:, None] / evidence.exact.shape[-1] ** 0.5
    error = (evidence.candidate - evidence.exact) / (evidence.exact.abs() + typical_value)
    for sizes in (vector_norm(error, dim=1), vector_norm(error, dim=0)):
        is_usual = (sizes > sizes.median() / t.EVEN) & (sizes < sizes.median() * t.EVEN)
        if is_usual.float().mean() < t.NEARLY_ALL or sizes.max() > t.EVEN**2 * sizes.median():
            return False
    return bool(error.abs().max() < t.OUTLIER * rms(error))


def _correlation(a: Tensor, b: Tensor) -> tuple[float, float]:
    """With the number of standard errors by which it differs from zero."""
    products = (a * b).flatten().double()
    return (products.sum() / (a.norm() * b.norm())).abs().item(), (products.sum() / products.norm()).abs().item()


def _pairs(rows: Tensor) -> Tensor:
    """How alike each two tokens are."""
    rows = torch.nn.functional.normalize(rows[:_MOST_TOKENS], dim=-1)
    return (rows @ rows.T)[tuple(torch.triu_indices(len(rows), len(rows), 1))]


def _responses(evidence: Evidence, taped: Taped) -> Iterator[Tensor]:
    """How the output moves when each value inside the module grows a little."""
    operands: dict[Operand, None] = {}
    unchanged = taped.tape.visit(lambda operand, *_: operands.setdefault(operand))
    for nudged in operands:

        def nudge(operand: Operand, _: Step, value: Any, nudged: Operand = nudged) -> Any:
            return value * (1 + _NUDGE) if operand == nudged else value

        moved = taped.arrange(taped.tape.run(nudge)) - taped.arrange(unchanged)
        yield evidence.pick(moved)[:, : evidence.exact.shape[-1]].nan_to_num(0, 0, 0)


def _follows(error: Tensor, response: Tensor) -> bool:
    """Rounding errs in each token on its own, so it takes many tokens that agree to show a dependence."""
    by_token = (error * response).sum(-1)
    sigmas = (by_token.mean() / by_token.std() * len(by_token) ** 0.5).abs()
    return bool(sigmas > t.DEPENDENCE_SIGMAS)


def _depends_on_the_input(evidence: Evidence, taped: Taped) -> bool:
    error = torch.nn.functional.normalize(evidence.candidate - evidence.exact, dim=-1)
    alike = _pairs(evidence.exact)
    is_distinct = alike < t.NEARLY_ALL  # rounding gives the same error for the same token
    errors_alike, alike = _pairs(error)[is_distinct], alike[is_distinct]
    for together in (torch.ones_like(alike), alike - alike.mean()):
        share, sigmas = _correlation(errors_alike, together)
        if share > t.DEPENDENCE and sigmas > t.DEPENDENCE_SIGMAS:
            return True
    ranks = torch.stack([evidence.errors, evidence.depth.to(evidence.errors)]).argsort().argsort().float()
    if torch.corrcoef(ranks)[0, 1] > t.MOST:
        return True
    responses = (torch.nn.functional.normalize(each, dim=-1) for each in _responses(evidence, taped))
    return any(_follows(error, response) for response in responses)


def could_be_random(evidence: Evidence) -> bool:
    has_enough = len(evidence.errors) >= t.TOKENS_FOR_A_TREND
    return has_enough and evidence.error < t.LARGEST_ROUNDING_ERROR and _is_even(evidence)


def random_rounding(evidence: Evidence, exact: Taped) -> Finding | None:
    if _depends_on_the_input(evidence, exact):
        return None
    sentence = (
        f"too few bits: the error of {percent(evidence.error)} is spread evenly and does not depend on the input, "
        "as that of a random or unknown rounding does."
    )
    return precision_defect("too few bits", sentence, error=evidence.error)
