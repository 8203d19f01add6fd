"""Hold a trace's tokens to the text that they are said to come from."""

import re
from typing import Any

from jinja2 import TemplateError

from aria_tiny_lab.diagnosis.findings import Finding
from aria_tiny_lab.diagnosis.prompt import (
    Chat,
    SavedText,
    Token,
    as_prompts,
    is_chat,
    token_difference,
    tokens_of,
    with_prompt_fault,
)
from aria_tiny_lab.diagnosis.prompt import Text as Text
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.tracing.trace import Trace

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
