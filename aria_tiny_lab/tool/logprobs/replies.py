"""Read what servers return, live or saved: the logprobs, and the answer that the user receives.

This reads completions, chat and `prompt_logprobs`. `formats` first rewrites other formats as these, and `streams`
joins their chunks.
"""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import read_text
from aria_tiny_lab.core.reply import (
    BY_ID,
    COMPLETED,
    REASONING_FIELDS,
    UNKNOWN,
    UNSTATED,
    Answer,
    Known,
    Reply,
    Token,
    ToolCall,
)
from aria_tiny_lab.tool.logprobs.documents import MAX_BYTES, Json, documents
from aria_tiny_lab.tool.logprobs.formats import as_choices
from aria_tiny_lab.tool.logprobs.streams import joined

_OTHER_WORDS = {"eos_token": "stop", "stop_sequence": "stop", "function_call": "tool_calls"}

_MISSING = -9999.0  # vLLM's stand-in for minus infinity, and for a value that it does not have
_ABOVE_ZERO = 1e-3  # a logprob may round to a little more than 0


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
        reasoning=next((str(message[name]) for name in REASONING_FIELDS if message.get(name)), ""),
        tool_calls=calls,
        finish_reason=_OTHER_WORDS.get(finish_reason, finish_reason),
        stop_reason=choice.get("stop_reason", UNSTATED),
        token_ids=tuple(map(int, choice.get("token_ids") or ())),
    )


def text_of(text: Json, raw_bytes: Json = None) -> str:
    """A token's bytes where they are given, since its text may be a part of a character."""
    if isinstance(raw_bytes, list) and raw_bytes:
        return bytes(map(int, raw_bytes)).decode(errors="backslashreplace")
    if not isinstance(text, str):
        raise TypeError(f"a token is {type(text).__name__}, not text")
    return text


def _token(text: Json, raw_bytes: Json = None) -> Token:
    if by_id := BY_ID.fullmatch(text_of(text)):
        return int(by_id[1])
    return text_of(text, raw_bytes)


def _known(entries: Iterable[tuple[Token, Json]]) -> Known:
    """Of tokens that decode alike, the likeliest. A value that the server does not have becomes minus infinity."""
    known: Known = {}
    for token, value in entries:
        value = _MISSING if value is None else value
        if not isinstance(value, int | float):
            raise TypeError(f"a logprob is {type(value).__name__}, not a number")
        logprob = -math.inf if value <= _MISSING else float(value)
        known[token] = max(logprob, known.get(token, -math.inf))
    return known


def _with_own(own: tuple[Token, Json], top: Iterable[tuple[Token, Json]]) -> Known:
    """The token's own entry stands, whatever the list of the best says of it or of one that decodes alike."""
    return _known([own]) | _known(entry for entry in top if entry[0] != own[0])


def _ranks(entry: Json) -> list[int]:
    return [fields.get("rank") or 0 for fields in entry.values()]


def _own_tokens(entries: list[Json]) -> list[Token]:
    """The prompt's own token comes first in each entry and the rest by rank, unless a tool has reordered the keys."""
    out_of_rank = any(_ranks(entry)[1:] != sorted(_ranks(entry)[1:]) for entry in entries)
    by_key = all(list(entry) in (sorted(entry), sorted(entry, key=int)) for entry in entries)
    top = min(filter(None, map(len, entries)), default=0)
    tokens: list[Token] = []
    for entry in entries:
        keys = list(entry)
        if (out_of_rank or by_key) and len(entry) > 1:  # then it can be told only when it is outside the top k
            keys = [key for key, rank in zip(entry, _ranks(entry), strict=True) if rank > top]
        tokens.append(int(keys[0]) if keys else UNKNOWN)
    return tokens


def _from_prompt_logprobs(entries: list[Json], ids: list[int] | None) -> Reply:
    entries = [entry or {} for entry in entries]
    logprobs = [_known((int(key), fields["logprob"]) for key, fields in entry.items()) for entry in entries]
    tokens: list[Token] = [ids[at] for at in range(len(entries))] if ids else _own_tokens(entries)
    reply = Reply(tokens, logprobs, given=len(tokens))
    for entry in entries:
        for key, fields in entry.items():
            if fields.get("decoded_token") is not None:
                reply.names[int(key)] = text_of(fields["decoded_token"])
    return reply


def _is_merged(entry: Json) -> bool:
    """llama.cpp gives one entry for all the tokens of a character: the last one's, with the bytes of them all."""
    own = entry.get("bytes") or []
    listed = [each for each in entry.get("top_logprobs") or () if "id" in each and each["id"] == entry.get("id")]
    return any(len(each.get("bytes") or own) < len(own) and not bytes(own).isascii() for each in listed)


def _from_chat(content: list[Json]) -> Reply:
    reply = Reply([], [])
    for position, at in enumerate(content):
        entries = []
        for each in (at, *(at.get("top_logprobs") or ())):
            token = _token(each["token"], each.get("bytes"))
            if isinstance(each.get("id"), int):
                reply.names[each["id"]] = str(token)
                token = each["id"]
            entries.append((token, each["logprob"]))
        reply.tokens.append(entries[0][0])
        reply.pieces.append(text_of(at["token"], at.get("bytes")))
        reply.logprobs.append(_with_own(entries[0], entries[1:]))
        if _is_merged(at):
            reply.merged.append(position)
    return reply


def _from_completion(logprobs: Json) -> Reply:
    reply = Reply([_token(text) for text in logprobs["tokens"]], [], pieces=list(logprobs["tokens"]))
    tops = logprobs.get("top_logprobs") or [None] * len(reply.tokens)
    for token, own, top in zip(reply.tokens, logprobs["token_logprobs"], tops, strict=True):
        others = [(_token(text), value) for text, value in (top or {}).items()]
        is_first_of_echo = not reply.logprobs and own is None and not others
        reply.logprobs.append({} if is_first_of_echo else _with_own((token, own), others))
    return reply


def _from_choice(choice: Json, body: Json) -> list[Reply]:
    """A choice with both gives its prompt first, then its completion."""
    holder = choice if choice.get("prompt_logprobs") else body
    prompt, logprobs = holder.get("prompt_logprobs") or [], choice.get("logprobs")
    replies = []
    if logprobs:
        reply = _from_completion(logprobs) if "tokens" in logprobs else _from_chat(logprobs["content"] or [])
        if reply.tokens and not reply.logprobs[0]:  # an echo, which holds the prompt already
            reply.given = len(prompt)
            return [reply]
        replies.append(reply)
    if prompt:
        replies.insert(0, _from_prompt_logprobs(prompt, holder.get("prompt_token_ids")))
    return replies or [Reply([], [])]  # it has no logprobs, which the comparison must count


def _from_choices(body: Json) -> list[Reply]:
    choices = sorted(body["choices"], key=lambda choice: choice.get("index", 0))
    prompt_length = (body.get("usage") or {}).get("prompt_tokens")
    replies = []
    for choice in choices:
        prompt_ids = choice.get("prompt_token_ids") or body.get("prompt_token_ids")
        for reply in _from_choice(choice, body):
            reply.custom_id = body.get("custom_id")
            reply.prompt_ids = list(map(int, prompt_ids)) if prompt_ids else None
            if prompt_length and len(choices) == 1:  # otherwise it may be a sum over several prompts
                reply.prompt_length = int(prompt_length)
            replies.append(reply)
        replies[-1].answer = answer_of(choice)
    return replies


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except LabError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise LabError(f"{source} has malformed logprobs ({one_line(error)}).") from error


def _numbered(bodies: list[Json], source: str) -> Iterator[tuple[Json, str]]:
    for number, body in enumerate(bodies, 1):
        yield body, f"{source} (reply {number})" if len(bodies) > 1 else source


def whole_replies(bodies: list[Json], source: str) -> list[Json]:
    """Each in OpenAI's format, with the chunks of a stream joined."""
    rewritten = []
    for body, name in _numbered(bodies, source):
        with _reading(name):
            rewritten.append(as_choices(body, name))
    with _reading(source):
        return joined(rewritten)


def sequences(bodies: list[Json], source: str) -> list[Reply]:
    """Those in these responses. A choice that has no logprobs gives an empty one."""
    replies = []
    for body, name in _numbered(whole_replies(bodies, source), source):
        with _reading(name):
            replies += _from_choices(body)
    if any(value > _ABOVE_ZERO for reply in replies for known in reply.logprobs for value in known.values()):
        raise LabError(f"{source} holds values above 0, so they are logits. Serve with --logprobs-mode raw_logprobs.")
    return replies


def parse_all(bodies: list[Json], source: str) -> list[Reply]:
    replies = sequences(bodies, source)
    if not any(reply.tokens for reply in replies):
        raise LabError(
            f'{source} holds no logprobs. Ask for them: "logprobs": 5 in a completion, '
            '"logprobs": true with "top_logprobs": 5 in a chat, or "n_probs": 5 in llama.cpp\'s own format.'
        )
    return replies


def parse(body: Json, source: str) -> list[Reply]:
    return parse_all([body], source)


def load(path: str | PathLike) -> list[Reply]:
    bodies = list(documents(read_text(path, MAX_BYTES), str(path)))
    if not bodies:
        raise LabError(f"{path} is empty.")
    return parse_all(bodies, str(path))
