"""Logprobs as OpenAI-compatible servers return them: completions, chat and `prompt_logprobs`, live or saved."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.files import read_text

Json = Any
Token = int | str  # an id where the server gave one, else the token's text
Known = dict[Token, float]  # the logprobs that a reply lists at one position
UNKNOWN = -1  # in place of a token that a reply does not name
MAX_BYTES = 64 * 2**20
_MISSING = -9999.0  # vLLM's stand-in for minus infinity, and for a value that it does not have
_ABOVE_ZERO = 1e-3  # a logprob may round to a little more than 0


@dataclass
class Reply:
    """One sequence: its tokens, and at each position the logprobs known there, the token's own included."""

    tokens: list[Token]
    logprobs: list[Known]
    given: int = 0  # how many of the tokens were the prompt's, and not the model's choice


def _token(text: Json, raw_bytes: Json = None) -> Token:
    if not isinstance(text, str):
        raise TypeError(f"a token is {type(text).__name__}, not text")
    if by_id := re.fullmatch(r"token_id:(\d+)", text):
        return int(by_id[1])
    if isinstance(raw_bytes, list) and raw_bytes:
        return bytes(map(int, raw_bytes)).decode(errors="backslashreplace")
    return text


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
    return Reply(tokens, logprobs, given=len(tokens))


def _from_chat(content: list[Json]) -> Reply:
    reply = Reply([], [])
    for at in content:
        listed = [at, *(at.get("top_logprobs") or ())]
        entries = [(_token(each["token"], each.get("bytes")), each["logprob"]) for each in listed]
        reply.tokens.append(entries[0][0])
        reply.logprobs.append(_with_own(entries[0], entries[1:]))
    return reply


def _from_completion(logprobs: Json) -> Reply:
    reply = Reply([_token(text) for text in logprobs["tokens"]], [])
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
    return [reply for choice in choices for reply in _from_choice(choice, body)]


# The reply formats: the list by which a body is recognised, and the function that reads such a body.
_FORMATS: dict[str, Callable[[Json], list[Reply]]] = {"choices": _from_choices}


def is_error(body: Json) -> bool:
    return isinstance(body, dict) and bool(body.get("error") or body.get("object") == "error")


def _sequences(body: Json, source: str) -> list[Reply]:
    if is_error(body):
        error_text = one_line(json.dumps(body.get("error") or body), 200)
        raise LabError(f"{source} is a server's error, not a reply: {error_text}")
    readers = [read for key, read in _FORMATS.items() if isinstance(body, dict) and isinstance(body.get(key), list)]
    if not readers:
        raise LabError(f"{source} is not a completions or chat reply: it has no list of {' or '.join(_FORMATS)}.")
    try:
        replies = readers[0](body)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise LabError(f"{source} has malformed logprobs ({one_line(error)}).") from error
    values = [value for reply in replies for known in reply.logprobs for value in known.values()]
    if any(value > _ABOVE_ZERO for value in values):
        raise LabError(f"{source} holds values above 0, so they are logits. Serve with --logprobs-mode raw_logprobs.")
    return replies


def parse_all(bodies: list[Json], source: str) -> list[Reply]:
    """The sequences in these responses."""
    replies = []
    for number, body in enumerate(bodies, 1):
        replies += _sequences(body, f"{source} (reply {number})" if len(bodies) > 1 else source)
    if not any(reply.tokens for reply in replies):
        raise LabError(f'{source} holds no logprobs. Ask for them: "logprobs": 5, or "prompt_logprobs": 5.')
    return replies


def parse(body: Json, source: str) -> list[Reply]:
    return parse_all([body], source)


def documents(text: str, source: str) -> Iterator[Json]:
    """Each JSON value in `text`: one, or several in a row as in JSON Lines. A list counts as its items."""
    decoder, at = json.JSONDecoder(), 0
    value_start = re.compile(r"[^\s\ufeff]")  # files that were joined may each bring a byte-order mark
    while start := value_start.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except RecursionError:
            raise LabError(f"{source} is nested more deeply than any reply is.") from None
        except ValueError as error:
            raise LabError(f"{source} is not JSON or JSON Lines: {error}.") from error
        yield from value if isinstance(value, list) else [value]


def load(path: str | PathLike) -> list[Reply]:
    bodies = list(documents(read_text(path, MAX_BYTES), str(path)))
    if not bodies:
        raise LabError(f"{path} is empty.")
    return parse_all(bodies, str(path))
