"""The two questions about a quantised model, and one report of both.

Does the candidate compute what its quantised weights say? Their exact reference is the same weights, dequantised.
And are those weights a sound rounding of the originals?
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

from torch import Tensor, nn

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.evidence import FAULT, NOISE
from aria_tiny_lab.diagnosis.findings import Finding, doubt, precision_defect
from aria_tiny_lab.diagnosis.matrix import systematic_limit
from aria_tiny_lab.diagnosis.report import Report, Row
from aria_tiny_lab.diagnosis.rounded_again import rounded_again, with_engines_input_scales
from aria_tiny_lab.diagnosis.rounded_inputs import rounding_inputs
from aria_tiny_lab.diagnosis.rounded_weights import Soundness, module_of
from aria_tiny_lab.diagnosis.smoothing import Weights
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.parts import layer_list
from aria_tiny_lab.quantisation.declared import Scheme
from aria_tiny_lab.tracing.hooks import evaluating
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.verdict import Verdict

_COMPUTES = {
    Verdict.NOISE: "The candidate computes what its quantised weights say.",
    Verdict.INCONCLUSIVE: "Whether the candidate computes what its quantised weights say is not settled.",
}
_EXPERTS = ".experts"
_LISTED = 3  # further modules that are out of line


def weights_of(model: Model) -> Weights:
    return dict(model.named_parameters(remove_duplicate=False))


@contextmanager
def holding(reference: Model, own: Weights) -> Iterator[None]:
    """While it is open, the reference has these weights in place of its own."""
    made: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
    with ExitStack() as stack:
        for name, weight in weights_of(reference).items():
            if name in own and own[name].shape == weight.shape:
                if id(own[name]) not in made:
                    made[id(own[name])] = nn.Parameter(own[name].to(weight), requires_grad=False)
                path, _, attribute = name.rpartition(".")
                stack.enter_context(patch.dict(reference.get_submodule(path)._parameters))
                reference.get_submodule(path)._parameters[attribute] = made[id(own[name])]
        yield


def _is_in_every_layer(report: Report, reference: Model) -> bool:
    faulty_layers = report.table.loc[report.table["status"] != NOISE, "layer"].nunique()
    return faulty_layers >= len(layer_list(reference)[1])


def _starts_in_experts(report: Report) -> bool:
    return (report.site or "").endswith(_EXPERTS)


def _is_clean_at(report: Report, place: str | None) -> bool:
    return bool((report.table.loc[report.table["place"] == place, "status"] == NOISE).all())


def judge_computation(
    reference: Model, trace: Trace, schemes: dict[str, Scheme], judge: Callable[[], Report]
) -> Report:
    """The first question. `judge` diagnoses the trace against the reference, which has the dequantised weights.

    A kernel that rounds its inputs in another way than the reference differs in every layer. Only then are the other
    ways tried, and the bluntest of them can confirm a fault but never clear one.
    """
    schemes = with_engines_input_scales(reference, trace, schemes)
    formats = sorted({scheme.inputs.number_format for scheme in schemes.values() if scheme.inputs})
    if not formats:
        return judge()
    rounding = f"the rounding of inputs to {' and '.join(formats)}"
    again = rounded_again(reference, trace, schemes)
    with holding(reference, again), rounding_inputs(reference, trace, schemes, follow=True):
        sharp = judge()
    remarks = [f"The reference repeats {rounding}. Where it cannot, the noise floor includes it."]
    if _starts_in_experts(sharp):
        others = {name: scheme for name, scheme in schemes.items() if _EXPERTS not in name}
        with holding(reference, again), rounding_inputs(reference, trace, others, follow=True):
            lenient = judge()
        if _is_clean_at(lenient, sharp.location):
            sharp = lenient
            remarks = [f"The routed experts leave out {rounding}. The reference repeats it elsewhere."]
    if again:
        remarks.append(f"It also rounds {len(again)} matrices as the engine does, with one scale to a fused layer.")
    sharp = sharp.adding(remarks=remarks)
    if not _is_in_every_layer(sharp, reference):
        return sharp

    with holding(reference, again if any(scheme.on_load for scheme in schemes.values()) else {}):
        unrounded = judge()
    if not _is_in_every_layer(unrounded, reference):
        remark = f"The candidate leaves out {rounding}, as a kernel without 8-bit products does."
        return unrounded.adding(remarks=[remark])

    with holding(reference, again), rounding_inputs(reference, trace, schemes, follow=False):
        blunt = judge()
    if blunt.verdict.is_fault and blunt.location == sharp.location:
        return sharp
    blunt = blunt.adding(remarks=[f"The noise floor includes {rounding}."])
    if blunt.findings:
        return blunt
    sentence = (
        f"From {sharp.site or 'the first layer'} on, repeating {rounding} does not give the candidate's values. "
        "A kernel that rounds them otherwise would do that, and so would a bug."
    )
    return blunt.adding(doubt("inputs rounded otherwise", sentence))


def logprobs_of(model: Model, trace: Trace) -> Tensor:
    """At the trace's tokens, [tokens, vocabulary]."""
    device = model.get_input_embeddings().weight.device
    ids, mask = trace.input_ids.to(device), trace.attention_mask.to(device)
    with evaluating(model):
        logits = model(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True).logits
    return logits[mask.bool()].float().log_softmax(-1).cpu()


def _cost(soundness: Soundness, original: Tensor, own: Tensor) -> str:
    misfits = [each.misfit for each in soundness.rounded.values()]
    error = statistics.median(misfit.error for misfit in misfits)
    expected = statistics.median(misfit.expected for misfit in misfits)
    divergence = (original.exp() * (original - own)).nansum(-1).mean().clamp_min(0).item()
    changed = int((original.argmax(-1) != own.argmax(-1)).sum())
    return (
        f"Cost of the quantisation ({soundness.grid}): a typical matrix of {len(misfits)} moves by {error:.2%}, "
        f"where its bits give {expected:.2%}; the KL divergence is {divergence:.2g} nats, "
        f"and the best token changes at {changed} of {len(own)} positions."
    )


def _soundness(soundness: Soundness) -> str:
    original = "the originals, once rescaled channels are allowed for" if soundness.is_rescaled else "the originals"
    if soundness.out_of_line:
        first, *others = dict.fromkeys(map(module_of, soundness.out_of_line))
        more = f" and {len(others) - _LISTED} more" if len(others) > _LISTED else ""
        return f"Out of line with a rounding of {original}: {', '.join([first, *others[:_LISTED]])}{more}."
    limit = f"no matrix has over {t.CALIBRATED_ERROR:g} times the error of rounding to nearest"
    if soundness.to_nearest:
        limit = "no value is more than a step from its own"
    expected = max(each.misfit.expected for each in soundness.rounded.values())
    gain = systematic_limit(soundness.to_nearest) * expected
    return f"The weights are a sound rounding of {original}: {limit}, and no matrix has a gain over {gain:.2%}."


def _undeclared(soundness: Soundness) -> Finding:
    first, *others = soundness.rounded
    subject = f"{first} and {len(others)} more are" if others else f"{first} is"
    sentence = (
        f"too few bits: {subject} {soundness.grid}, and the values differ from the reference's as rounding them would. "
        "If that is meant, pass quantised=True."
    )
    return precision_defect("too few bits", sentence, bits=soundness.grid.bits)


def _rows(soundness: Soundness) -> list[Row]:
    return [
        {"place": module_of(name), "what": "weights", "error": misfit.error, "floor": misfit.expected}
        | {"status": FAULT if name in soundness.out_of_line else NOISE}
        for name, (_, misfit) in soundness.rounded.items()
    ]


def _weight_findings(soundness: Soundness, is_declared: bool) -> list[Finding]:
    if not soundness.is_judged:
        sentence = "The weights differ from the originals, and lie on no grid that tells how far they may."
        return [doubt("no grid", sentence)]
    if soundness.cause:
        return [soundness.cause.at(module_of(soundness.out_of_line[0]))]
    if soundness.rounded and not is_declared:
        return [_undeclared(soundness).at(module_of(next(iter(soundness.rounded))))]
    return []


def with_soundness(report: Report, soundness: Soundness, logprobs: tuple[Tensor, Tensor], is_declared: bool) -> Report:
    """Add the second answer to a report of the first. `logprobs` are the original's and the dequantised model's."""
    answers = [_COMPUTES.get(report.verdict, "The candidate does not compute what its quantised weights say.")]
    if soundness.rounded or soundness.out_of_line:
        answers.append(_soundness(soundness))
    if soundness.rounded:
        answers.append(_cost(soundness, *logprobs))
    report = replace(report, remarks=[*answers, *report.remarks], rows=[*report.rows, *_rows(soundness)])
    return report.adding(*_weight_findings(soundness, is_declared))
