"""What the user of a server receives: the text, the reasoning, the tool calls, and why the reply ended."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from aria_tiny_lab.servers.documents import Json

_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # in vLLM, llama.cpp and Ollama
TEXT_FIELDS = ("content", *_REASONING_FIELDS)
COMPLETED = "completed"  # the finish reason of a format that has one word for both "stop" and "tool_calls"
UNSTATED = "unstated"  # for a field that the reply does not have
_OTHER_WORDS = {"eos_token": "stop", "stop_sequence": "stop", "function_call": "tool_calls"}


class ToolCall(NamedTuple):
    """A call's id is left out, since each server makes up its own."""

    name: str
    arguments: str  # as JSON in one spelling, since servers space and order it as they like


@dataclass(frozen=True)
class Answer:
    text: str | None  # None if the reply has no field for it
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: str | None  # None if a stream broke off
    stop_reason: Json  # vLLM's: the stop string or token that ended the reply, and None for the model's own EOS
    token_ids: tuple[int, ...]  # vLLM's, if they were asked for


def _number(literal: str) -> float | int:
    """In JSON, 1.0 and 1 are the same number."""
    value = float(literal)
    return int(value) if value.is_integer() else value


def _in_one_spelling(arguments: Json) -> str:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    try:
        return json.dumps(json.loads(text, parse_float=_number), sort_keys=True, ensure_ascii=False)
    except ValueError:  # the model wrote no JSON, or was cut off
        return text


def _tool_calls(message: Json) -> tuple[ToolCall, ...]:
    functions = [call.get("function") or call.get("custom") for call in message.get("tool_calls") or ()]
    if message.get("function_call"):
        functions.append(message["function_call"])
    return tuple(
        ToolCall(str(function.get("name")), _in_one_spelling(function.get("arguments", function.get("input"))))
        for function in functions
    )


def _text(content: Json) -> str:
    """A message's content is a text, null, or a list of parts."""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return str(content or "")


def answer_of(choice: Json) -> Answer:
    message = choice.get("message") or {}
    calls = _tool_calls(message)
    has_text = "message" in choice or "text" in choice
    finish_reason = choice.get("finish_reason", UNSTATED)
    if finish_reason == COMPLETED:
        finish_reason = "tool_calls" if calls else "stop"
    return Answer(
        text=_text(message.get("content", choice.get("text"))) if has_text else None,
        reasoning=next((str(message[name]) for name in _REASONING_FIELDS if message.get(name)), ""),
        tool_calls=calls,
        finish_reason=_OTHER_WORDS.get(finish_reason, finish_reason),
        stop_reason=choice.get("stop_reason", UNSTATED),
        token_ids=tuple(map(int, choice.get("token_ids") or ())),
    )
