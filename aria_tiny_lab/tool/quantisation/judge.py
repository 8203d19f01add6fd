"""The two questions about a quantised model, and one report of both.

Does the candidate compute what its quantised weights say? Their exact reference is the same weights, dequantised.
And are those weights a sound rounding of the originals?
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from torch import Tensor, nn

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.files import checked
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import layer_list
from aria_tiny_lab.core.traces.hooks import evaluating
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.computation import judge_trace
from aria_tiny_lab.tool.diagnosis.evidence import FAULT, NOISE
from aria_tiny_lab.tool.diagnosis.formats import E4M3, INT8, Sharing
from aria_tiny_lab.tool.diagnosis.weights import has_other_matrices
from aria_tiny_lab.tool.findings import Finding, Verdict, doubt, precision_defect
from aria_tiny_lab.tool.prompt import (
    Text as Text,
)
from aria_tiny_lab.tool.quantisation.declared import Declared, Scheme, marked_on
from aria_tiny_lab.tool.quantisation.grid import PER_ROW, PER_TENSOR, Grid, named_grid
from aria_tiny_lab.tool.quantisation.matrix import systematic_limit
from aria_tiny_lab.tool.quantisation.misread import misread_matrix
from aria_tiny_lab.tool.quantisation.requantised import requantised_weights, schemes_on_load, with_engines_input_scales
from aria_tiny_lab.tool.quantisation.rounded_inputs import rounding_inputs
from aria_tiny_lab.tool.quantisation.soundness import Soundness, Weights, judge_rounding, module_of
from aria_tiny_lab.tool.report import Report, Row

_COMPUTES = {
    Verdict.NOISE: "The candidate computes what its quantised weights say.",
    Verdict.INCONCLUSIVE: "Whether the candidate computes what its quantised weights say is not settled.",
}
_INPUT_KINDS = {INT8.name: "int", E4M3.name: "e4m3"}
_INPUT_BLOCKS = {Sharing.ROW: PER_ROW, Sharing.GROUP_128: (1, 128), Sharing.GROUP_32: (1, 32)}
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
    ways tried, and the last of them, which counts the rounding as noise, can confirm a fault but never clear one.
    """
    schemes = with_engines_input_scales(reference, trace, schemes)
    formats = sorted({scheme.inputs.number_format for scheme in schemes.values() if scheme.inputs})
    if not formats:
        return judge()
    rounding = f"the rounding of inputs to {' and '.join(formats)}"
    again = requantised_weights(reference, trace, schemes)
    with holding(reference, again), rounding_inputs(reference, trace, schemes, follow=True):
        repeated = judge()
    remarks = [f"The reference repeats {rounding}. Where it cannot, the noise floor includes it."]
    if _starts_in_experts(repeated):
        others = {name: scheme for name, scheme in schemes.items() if _EXPERTS not in name}
        with holding(reference, again), rounding_inputs(reference, trace, others, follow=True):
            without_experts = judge()
        if _is_clean_at(without_experts, repeated.location):
            repeated = without_experts
            remarks = [f"The routed experts leave out {rounding}. The reference repeats it elsewhere."]
    if again:
        remarks.append(f"It also rounds {len(again)} matrices as the engine does, with one scale to a fused layer.")
    repeated = repeated.adding(remarks=remarks)
    if not _is_in_every_layer(repeated, reference):
        return repeated

    with holding(reference, again if any(scheme.on_load for scheme in schemes.values()) else {}):
        unrounded = judge()
    if not _is_in_every_layer(unrounded, reference):
        remark = f"The candidate leaves out {rounding}, as a kernel without 8-bit products does."
        return unrounded.adding(remarks=[remark])

    with holding(reference, again), rounding_inputs(reference, trace, schemes, follow=False):
        as_noise = judge()
    if as_noise.verdict.is_fault and as_noise.location == repeated.location:
        return repeated
    as_noise = as_noise.adding(remarks=[f"The noise floor includes {rounding}."])
    if as_noise.findings:
        return as_noise
    sentence = (
        f"From {repeated.site or 'the first layer'} on, repeating {rounding} does not give the candidate's values. "
        "A kernel that rounds them otherwise would do that, and so would a bug."
    )
    return as_noise.adding(doubt("inputs rounded otherwise", sentence))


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


def _declared_by(trace: Trace) -> Declared | None:
    return checked(Declared, trace.quantisation) if trace.quantisation else None


def _input_grid(fault: Finding | None) -> Grid | None:
    """If the fault is that a linear layer rounds its input to 8 bits."""
    for format, operation, argument in fault.rounded[:1] if fault else ():
        if (operation, argument) == ("linear", 0) and format.name in _INPUT_KINDS and format.sharing:
            return Grid(_INPUT_KINDS[format.name], 8, _INPUT_BLOCKS.get(format.sharing, PER_TENSOR))
    return None


def _judge_with_own_weights(reference: Model, trace: Trace, soundness: Soundness, is_declared: bool) -> Report:
    """A user who declares quantisation need not say that inputs are rounded too: the first fault shows it."""
    judge = partial(judge_trace, reference, trace, is_declared, [misread_matrix])
    declared = _declared_by(trace) or Declared()
    report = judge_computation(reference, trace, declared.modules, judge)
    if is_declared and (grid := _input_grid(report.fault)):
        quantised = [module_of(name) for name in soundness.rounded]
        linear = [name for name in quantised if not isinstance(reference.get_submodule(name), nn.Embedding)]
        report = judge_computation(reference, trace, dict.fromkeys(linear, Scheme(inputs=grid)), judge)
    if declared.probed:
        remark = (
            f"{len(declared.probed)} packed matrices were read through their own kernels, "
            "so a fault in unpacking them counts as one of the weights."
        )
        return report.adding(remarks=[remark])
    return report


def judge_quantised(reference: Model, trace: Trace, quantised: bool | str) -> Report:
    """For a run that is quantised, or is said to be."""
    stated = None if isinstance(quantised, bool) else named_grid(quantised)
    dequantised = marked_on(reference)
    if not trace.own_weights:
        if quantised and not dequantised and has_other_matrices(reference, trace):
            raise LabError("The trace does not hold the quantised weights. Record it with keep_weights=True.")
        schemes = (_declared_by(trace) or dequantised or Declared()).modules or schemes_on_load(reference, trace)
        judge = partial(judge_trace, reference, trace, bool(quantised), [misread_matrix])
        return judge_computation(reference, trace, schemes, judge)

    declared = _declared_by(trace) or Declared()
    is_declared = bool(quantised or declared.method)
    soundness = judge_rounding(weights_of(reference), trace.own_weights, declared, stated)
    if not soundness.rounded and (soundness.is_judged or not is_declared):  # the reference is no finer than they are
        return _judge_with_own_weights(reference, trace, soundness, is_declared)
    original = logprobs_of(reference, trace)
    with holding(reference, trace.own_weights):
        report = _judge_with_own_weights(reference, trace, soundness, is_declared)
        return with_soundness(report, soundness, (original, logprobs_of(reference, trace)), is_declared)
