"""Bug or rounding? Judge what a trace computed, and its weights and its prompt where those can be judged too."""

from functools import partial
from typing import Any

from torch import nn

from aria_tiny_lab.diagnosis.computation import judge_trace
from aria_tiny_lab.diagnosis.findings import Finding
from aria_tiny_lab.diagnosis.formats import E4M3, INT8, Sharing
from aria_tiny_lab.diagnosis.given_text import Text, text_fault, with_text_check
from aria_tiny_lab.diagnosis.patches import patch_findings
from aria_tiny_lab.diagnosis.quantised import holding, judge_computation, logprobs_of, weights_of, with_soundness
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.diagnosis.rounded_again import schemes_on_load
from aria_tiny_lab.diagnosis.rounded_weights import Soundness, judge_rounding, module_of
from aria_tiny_lab.diagnosis.same_model import has_other_matrices, require_same_architecture
from aria_tiny_lab.diagnosis.schedule import coverage_of
from aria_tiny_lab.diagnosis.vision import wrong_image_tokens
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.quantisation.declared import Declared, Scheme, marked_on
from aria_tiny_lab.quantisation.grid import PER_ROW, PER_TENSOR, Grid, named_grid
from aria_tiny_lab.tracing.compiled import original_of, uncompiled
from aria_tiny_lab.tracing.trace import Trace

_INPUT_KINDS = {INT8.name: "int", E4M3.name: "e4m3"}
_INPUT_BLOCKS = {Sharing.ROW: PER_ROW, Sharing.GROUP_128: (1, 128), Sharing.GROUP_32: (1, 32)}


def _input_grid(fault: Finding | None) -> Grid | None:
    """If the fault is that a linear layer rounds its input to 8 bits."""
    for format, operation, argument in fault.rounded[:1] if fault else ():
        if (operation, argument) == ("linear", 0) and format.name in _INPUT_KINDS and format.sharing:
            return Grid(_INPUT_KINDS[format.name], 8, _INPUT_BLOCKS.get(format.sharing, PER_TENSOR))
    return None


def _judge_with_own_weights(reference: Model, trace: Trace, soundness: Soundness, is_declared: bool) -> Report:
    """A user who declares quantisation need not say that inputs are rounded too: the first fault shows it."""
    judge = partial(judge_trace, reference, trace, is_declared)
    declared = trace.quantisation or Declared()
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


def _diagnose(reference: Model, trace: Trace, quantised: bool | str) -> Report:
    stated = None if isinstance(quantised, bool) else named_grid(quantised)
    if cause := wrong_image_tokens(trace):
        return Report([cause.at("image processor")], coverage_of(trace), provenance=dict(trace.provenance))
    dequantised = marked_on(reference)
    if not trace.own_weights:
        if quantised and not dequantised and has_other_matrices(reference, trace):
            raise LabError("The trace does not hold the quantised weights. Record it with keep_weights=True.")
        schemes = (trace.quantisation or dequantised or Declared()).modules or schemes_on_load(reference, trace)
        return judge_computation(reference, trace, schemes, partial(judge_trace, reference, trace, bool(quantised)))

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
    reference = original_of(reference)
    require_same_architecture(reference, trace)
    prompt_fault = None if text is None else text_fault(trace, text, tokenizer)
    patches = patch_findings(reference)
    with uncompiled(reference):
        report = _diagnose(reference, trace, quantised).preceded_by(*patches)
    return report if text is None else with_text_check(report, prompt_fault)
