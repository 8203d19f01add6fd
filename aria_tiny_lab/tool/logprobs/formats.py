"""Other reply formats, each rewritten as OpenAI's `choices`. A stream's chunk becomes a choice with a `delta`."""

import json
from collections.abc import Callable

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.reply import COMPLETED, UNSTATED
from aria_tiny_lab.tool.logprobs.documents import Json, is_error

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# Each server's word for why a reply ended, as OpenAI's chat API has it.
_FINISH_REASONS = {
    "eos": "stop",
    "word": "stop",
    "limit": "length",
    "stop": COMPLETED,
    "length": "length",
    "completed": COMPLETED,
    "incomplete": "length",
}


def _finish_reason(is_last: bool, own_word: str | None) -> str | None:
    return _FINISH_REASONS.get(str(own_word), UNSTATED) if is_last else None


def _chunk(entries: Json, delta: Json, finish: str | None, prompt_tokens: int | None = None, **more: Json) -> Json:
    choice = {"delta": delta, "logprobs": {"content": entries or []}, "finish_reason": finish}
    return {"choices": [choice | more], "usage": {"prompt_tokens": prompt_tokens}}


def _from_llama_cpp(body: Json, source: str) -> Json:
    """Its /completion."""
    entries = body.get("completion_probabilities") or []
    if any("prob" in entry or "probs" in entry for entry in entries):
        raise LabError(
            f"{source} holds probabilities from after sampling, and no logprobs. "
            'Ask llama.cpp for "n_probs": 5, without "post_sampling_probs".'
        )
    finish = _finish_reason(body.get("stop", True), body.get("stop_type"))
    delta = {"content": body.get("content")}
    return _chunk(entries, delta, finish, body.get("tokens_evaluated"), index=body.get("index", 0))


def _from_ollama(body: Json, source: str) -> Json:
    """Its /api/generate and /api/chat."""
    delta = body.get("message") or {"content": body.get("response"), "thinking": body.get("thinking")}
    finish = _finish_reason(body["done"], body.get("done_reason"))
    return _chunk(body.get("logprobs"), delta, finish, body.get("prompt_eval_count"))


def _from_response(body: Json, source: str) -> Json:
    """The Responses API. It restates whatever the events before it gave."""
    if any(item.get("type") == "reasoning" for item in body["output"]):
        raise LabError(f"{source} reasons before it answers, and gives no logprobs for that. Turn reasoning off.")
    parts = [part for item in body["output"] for part in item.get("content") or ()]
    entries = [entry for part in parts for entry in part.get("logprobs") or ()]
    calls = [{"function": item} for item in body["output"] if item.get("type") == "function_call"]
    delta = {"content": "".join(part.get("text") or "" for part in parts), "tool_calls": calls}
    finish = _finish_reason(True, body.get("status"))
    return _chunk(entries, delta, finish, (body.get("usage") or {}).get("input_tokens"), restates=True)


def _from_event(body: Json, source: str) -> Json:
    """A stream of the Responses API."""
    if body["type"] in _LAST_EVENTS:
        return as_choices(body["response"], source)
    if body["type"] == "response.output_text.delta":
        return _chunk(body.get("logprobs"), {"content": body.get("delta")}, None)
    return {"choices": []}


def _from_batch(body: Json, source: str) -> Json:
    """A line of the Batch API's output."""
    return as_choices(body["response"]["body"], source) | {"custom_id": str(body["custom_id"])}


# How each format is recognised, and the function that rewrites it.
_FORMATS: list[tuple[Callable[[Json], bool], Callable[[Json, str], Json]]] = [
    (lambda body: isinstance(body.get("choices"), list), lambda body, source: body),
    (lambda body: {"custom_id", "response"} <= body.keys(), _from_batch),
    (lambda body: "completion_probabilities" in body or {"content", "stop"} <= body.keys(), _from_llama_cpp),
    (lambda body: "done" in body, _from_ollama),
    (lambda body: isinstance(body.get("output"), list), _from_response),
    (lambda body: str(body.get("type")).startswith("response."), _from_event),
]


def as_choices(body: Json, source: str) -> Json:
    if is_error(body):
        error_text = one_line(json.dumps(body.get("error") or body), 200)
        raise LabError(f"{source} is a server's error, not a reply: {error_text}")
    for recognises, rewrite in _FORMATS:
        if isinstance(body, dict) and recognises(body):
            return rewrite(body, source)
    raise LabError(
        f"{source} is not a completions or chat reply: it has no list of choices. "
        "Nor is it from the Responses or Batch API, llama.cpp or Ollama."
    )
