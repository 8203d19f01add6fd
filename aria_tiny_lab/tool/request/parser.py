"""Stage 5: do a reply's reasoning and tool calls hold what the model's raw text held?

The raw text is read here in the ways that models commonly write a call: as JSON, as tagged parameters, or as Python.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from aria_tiny_lab.core.errors import one_line
from aria_tiny_lab.core.reply import Answer
from aria_tiny_lab.tool.findings import Finding, doubt, logic_bug
from aria_tiny_lab.tool.logprobs.delivery import contrast, without_markup
from aria_tiny_lab.tool.logprobs.documents import Json
from aria_tiny_lab.tool.prompt import SPECIAL
from aria_tiny_lab.tool.request.reading import Request
from aria_tiny_lab.tool.request.text import same_text

_THINKING_STARTS = re.compile(r"\A\s*(<(\w+:)?think>|\[THINK\])")
_THINKING_ENDS = re.compile(r"</(\w+:)?think>|\[/THINK\]")
# Each has a pattern for a call, and one for a parameter. In the first, a value stands on lines of its own.
_TAGGED = (
    (r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
    (r'<invoke name="([^"]+)">(.*?)</invoke>', r'<parameter name="([^"]+)">(.*?)</parameter>'),
    (
        r"<tool_call>\s*([\w.-]+)\s*(<arg_key>.*?|)</tool_call>",
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
)
_MARKERS = re.compile(rf"{SPECIAL.pattern}|```\w*|[\s\[\],;]")  # what may stand around calls, and is no text


class Call(NamedTuple):
    name: str
    arguments: dict[str, Json]
    start: int  # in the raw text
    end: int
    is_text: bool = False  # the values are text, which a parser converts to the tool's types


def _tagged_calls(raw: str) -> Iterator[Call]:
    for call_pattern, parameter_pattern in _TAGGED:
        for call in re.finditer(call_pattern, raw, re.DOTALL):
            arguments = dict(re.findall(parameter_pattern, call[2], re.DOTALL))
            if arguments or not call[2].strip():
                yield Call(call[1].strip(), arguments, *call.span(), is_text=True)


def _json_calls(raw: str, names: list[str]) -> Iterator[Call]:
    """An object with a name and arguments, or an object of arguments after a tool's name and some markers."""
    end = 0
    while (start := raw.find("{", end)) >= 0:
        try:
            value, after = json.JSONDecoder().raw_decode(raw, start)
        except (ValueError, RecursionError):
            end = start + 1
            continue
        arguments = value.get("arguments", value.get("parameters"))
        named = [(raw.rfind(name, end, start), name) for name in names if name in raw[end:start]]
        if isinstance(value.get("name"), str) and isinstance(arguments, dict):
            yield Call(value["name"], arguments, start, after)
        elif named and SPECIAL.search(raw[:start]):
            at, name = max(named, key=lambda each: (each[0] + len(each[1]), len(each[1])))
            yield Call(name, value, at, after)
        end = after


def _python_calls(raw: str) -> Iterator[Call]:
    with suppress(SyntaxError, ValueError, AttributeError, RecursionError):
        listed = ast.parse(SPECIAL.sub("", raw).strip(), mode="eval").body
        for call in listed.elts:  # type: ignore[attr-defined]
            arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            yield Call(ast.unparse(call.func), arguments, 0, len(raw))


def calls_in(raw: str, request: Request) -> list[Call]:
    names = [str(tool.get("function", {}).get("name")) for tool in request.tools or ()]
    return list(_tagged_calls(raw)) or list(_json_calls(raw, names)) or list(_python_calls(raw))


def _is_same_value(written: Json, delivered: Json, is_text: bool) -> bool:
    if not is_text or isinstance(delivered, str):
        return bool(written == delivered) and isinstance(written, bool) == isinstance(delivered, bool)
    for read in (json.loads, lambda text: json.loads(text.lower()), ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return bool(read(written.strip()) == delivered)
    return False


def _call_difference(written: Call, name: str, arguments: str) -> str | None:
    if name != written.name:
        return f"the model calls {written.name!r}, and the reply {name!r}"
    try:
        delivered = dict(json.loads(arguments or "{}"))
    except (ValueError, TypeError):
        return f"the arguments of {name} are not a JSON object: {one_line(arguments, 60)!r}"
    for key in [*written.arguments, *delivered]:
        if key not in delivered or key not in written.arguments:
            return f"the argument {key!r} of {name} is {'lost' if key in written.arguments else 'made up'}"
        if not _is_same_value(written.arguments[key], delivered[key], written.is_text):
            return f"the argument {key!r} of {name} has {contrast(str(written.arguments[key]), str(delivered[key]))}"
    return None


def _judge_calls(raw: str, answer: Answer, request: Request, what: str) -> Finding | None:
    written = calls_in(raw, request)[: None if request.parallel_tool_calls else 1]
    for call, delivered in zip(written, answer.tool_calls, strict=False):
        if difference := _call_difference(call, *delivered):
            return logic_bug("tool call", f"the tool call of {what} is not what the model wrote: {difference}.")
    if len(written) > len(answer.tool_calls):
        sentence = f"the model writes {len(written)} tool calls in {what}, and the reply has {len(answer.tool_calls)}."
        return logic_bug("tool call", sentence)
    if len(written) < len(answer.tool_calls):
        return doubt(
            "not judged", f"A tool call in {what} is cut off, or is written in a way that the lab cannot read."
        )
    # A parser may drop what follows the calls. What comes before them is the text.
    plain = SPECIAL.split(raw[: written[0].start])[0]
    before, text = (_MARKERS.sub("", each) for each in (plain, answer.text or ""))
    if not text.startswith(before) and before not in _MARKERS.sub("", answer.reasoning):
        return logic_bug("tool call", f"the text before the tool call of {what} has {contrast(before, text)}.")
    return None


def is_marked_call(raw: str, request: Request) -> bool:
    """Whether the model called a tool that it was offered. JSON with no markers around it may be plain text."""
    offered = {tool.get("function", {}).get("name") for tool in request.tools or ()}
    calls = [call for call in calls_in(raw, request) if call.name in offered and request.tool_choice != "none"]
    return any(call.is_text or SPECIAL.search(raw[: call.start]) for call in calls)


def split_thinking(raw: str) -> tuple[str, str] | None:
    """The reasoning and the rest, if the raw text marks where the reasoning ends."""
    end = _THINKING_ENDS.search(raw)
    return end and (_THINKING_STARTS.sub("", raw[: end.start()]), raw[end.end() :])


def judge_parsed(raw: str, answer: Answer, request: Request, what: str) -> Finding | None:
    """`raw` has its special tokens. White space at the ends of the reasoning and the text does not count."""
    text, rest = answer.text or "", raw
    if split := split_thinking(raw):
        thinking, rest = split
        is_parsed = answer.reasoning or not _THINKING_ENDS.search(text)  # with no parser, the text has it all
        if is_parsed and request.include_reasoning and not same_text(thinking.strip(), answer.reasoning.strip()):
            difference = contrast(thinking.strip(), answer.reasoning.strip())
            return logic_bug("reasoning", f"the reasoning of {what} is not what the model wrote. It has {difference}.")
        rest = rest if is_parsed else raw
    if answer.tool_calls or is_marked_call(rest, request):
        return _judge_calls(rest, answer, request, what)
    delivered = without_markup(text if split else f"{answer.reasoning}</think>{text}")
    if not same_text(without_markup(rest), delivered):
        difference = contrast(without_markup(rest), delivered)
        return logic_bug("reasoning", f"the parsed text of {what} is not what the model wrote. It has {difference}.")
    return None
