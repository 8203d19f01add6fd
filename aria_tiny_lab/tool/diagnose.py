"""Bug or rounding? Judge what a trace computed, and its weights and its prompt where those can be judged too."""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.sites import Pairing
from aria_tiny_lab.core.traces.torch_modes import original_of, uncompiled
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis.computation import judge_trace
from aria_tiny_lab.tool.diagnosis.pairing import pair
from aria_tiny_lab.tool.diagnosis.patches import patch_findings
from aria_tiny_lab.tool.diagnosis.schedule import coverage_of
from aria_tiny_lab.tool.diagnosis.vision import wrong_image_tokens
from aria_tiny_lab.tool.diagnosis.weights import require_model_and_trace, require_same_architecture
from aria_tiny_lab.tool.findings import Finding
from aria_tiny_lab.tool.prompt import (
    Chat,
    SavedText,
    Text as Text,
    Token,
    as_prompts,
    is_chat,
    token_difference,
    tokens_of,
    with_prompt_fault,
)
from aria_tiny_lab.tool.quantisation.declared import marked_on
from aria_tiny_lab.tool.report import Report

_LINE_ENDING = re.compile(r"\r\n|\r|\n")


def _prompts(text: Text, requests: int) -> list[str | Chat]:
    prompts = as_prompts(text)
    if len(prompts) != requests:
        raise LabError(
            f"Give a text for each of the trace's sequences: it has {requests}, and you gave {len(prompts)}."
        )
    return prompts


def _recorded(trace: Trace, sequence: int) -> list[int]:
    """The prompt's tokens, without padding."""
    length = trace.requests[sequence].prompt_length
    is_token = trace.attention_mask[sequence, :length].bool()
    return trace.input_ids[sequence, :length][is_token].tolist()


def _with_line_endings_of(recorded: str, saved: SavedText) -> str:
    """A file cannot say which line endings the prompt had, or whether its last one is the editor's. The trace can."""
    endings = _LINE_ENDING.findall(recorded)
    without_the_last = saved.removesuffix("\n")
    for text in (saved, without_the_last):
        lines = text.split("\n")
        if len(lines) == len(endings) + 1:
            return "".join(line + ending for line, ending in zip(lines, [*endings, ""], strict=True))
    return without_the_last


def text_fault(trace: Trace, text: Text, tokenizer: Any) -> Finding | None:
    """The first difference between the trace's prompts and what the reference's tokenizer makes of the text."""
    if tokenizer is None:
        raise LabError("To check the text, give the reference's tokenizer too.")
    for sequence, prompt in enumerate(_prompts(text, len(trace.requests))):
        got = _recorded(trace, sequence)
        if isinstance(prompt, SavedText):
            prompt = _with_line_endings_of(tokenizer.decode(got), prompt)
        try:
            expected = tokens_of(tokenizer, prompt)
        except (TemplateError, TypeError, ValueError) as error:
            raise LabError(f"The tokenizer cannot read sequence {sequence}'s text: {one_line(error)}") from error
        names: dict[Token, str] = {token: tokenizer.decode([token]) for token in {*expected, *got}}
        if cause := token_difference(expected, got, names, f"sequence {sequence}", is_chat(prompt)):
            return cause
    return None


def with_text_check(report: Report, fault: Finding | None) -> Report:
    if fault:
        return with_prompt_fault(report, fault)
    same = "The trace's prompts are the tokens that the reference's tokenizer makes of the text."
    return report.adding(remarks=[same])


def _judge(reference: Model, trace: Trace, quantised: bool | str) -> Report:
    if cause := wrong_image_tokens(trace):
        return Report([cause.at("image processor")], coverage_of(trace), provenance=dict(trace.provenance))
    rounds_on_load = (trace.run or {}).get("engine_args", {}).get("quantization")
    if quantised or trace.own_weights or trace.quantisation or rounds_on_load or marked_on(reference):
        from aria_tiny_lab.tool.quantisation.judge import judge_quantised

        return judge_quantised(reference, trace, quantised)
    return judge_trace(reference, trace)


def _judge_port(reference: Model, trace: Trace, quantised: bool | str, names: Mapping[str, str] | None) -> Report:
    if quantised or marked_on(reference):
        raise LabError("A quantised port cannot be judged. Load its dequantised weights into both models instead.")
    paired = pair(reference, trace, names)
    require_same_architecture(reference, paired.trace)
    return paired.annotate(judge_trace(reference, paired.trace))


def diagnose(
    reference: Model,
    trace: Trace,
    *,
    quantised: bool | str = False,
    text: Text | None = None,
    tokenizer: Any = None,
    names: Mapping[str, str] | None = None,
) -> Report:
    """Judge a trace against the trusted transformers model, which is left as it was found.

    `quantised` says that the candidate's weights are meant to be quantised, where its config does not. It may name
    their number format, such as "int4" or "fp8". With the `text` or chat that was asked, and the reference's
    `tokenizer`, the trace's tokens are checked too. For several sequences, give a list of them.

    For the trace of a port, `names` pairs its modules with the reference's, on top of any that `record` was given.
    """
    reference = original_of(reference)
    require_model_and_trace(reference, trace)
    is_port = trace.pairing == Pairing.BY_WEIGHTS
    if not is_port:
        require_same_architecture(reference, trace)
    if names and not is_port:
        raise LabError("names is for the trace of a port. This one is paired with the reference already.")
    prompt_fault = None if text is None else text_fault(trace, text, tokenizer)
    patches = patch_findings(reference)
    with uncompiled(reference):
        report = _judge_port(reference, trace, quantised, names) if is_port else _judge(reference, trace, quantised)
    report = report.preceded_by(*patches)
    return report if text is None else with_text_check(report, prompt_fault)
