"""Logprobs as OpenAI-compatible servers return them: completions, chat and `prompt_logprobs`, live or saved."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.files import read_text

Token = int | str  # an id where the server gave one, else the token's text
UNKNOWN = -1  # in place of a token that a reply does not name
MAX_BYTES, MAX_DEPTH = 64 * 2**20, 32
_MISSING = -9999.0  # vLLM's stand-in for minus infinity, and for a value that it does not have


@dataclass
class Reply:
    """One sequence: its tokens, and at each position the logprobs known there, the token's own included."""

    tokens: list[Token]
    logprobs: list[dict[Token, float]]
    given: int = 0  # how many of the tokens were the prompt's, and not the model's choice


def _token(text: Any, raw: Any = None) -> Token:
    if not isinstance(text, str):
        raise TypeError(f"a token is {type(text).__name__}, not text")
    if match := re.fullmatch(r"token_id:(\d+)", text):
        return int(match[1])
    return bytes(map(int, raw)).decode(errors="backslashreplace") if isinstance(raw, list) and raw else text


def _known(entries: list[tuple[Token, Any]]) -> dict[Token, float]:
    """Of tokens that decode alike, the likeliest. A value that the server does not have becomes minus infinity."""
    known: dict[Token, float] = {}
    for token, value in entries:
        if value is not None and not isinstance(value, int | float):
            raise TypeError(f"a logprob is {type(value).__name__}, not a number")
        if value is not None:
            known[token] = max(-math.inf if value <= _MISSING else float(value), known.get(token, -math.inf))
    return known


def _from_prompt(entries: list[Any], ids: list[int] | None) -> Reply:
    """The prompt's own token comes first in each entry and the rest by rank, unless a tool has reordered the keys."""
    entries = [entry or {} for entry in entries]
    top = min(filter(None, map(len, entries)), default=0)
    later_ranks = [[e.get("rank") or 0 for e in entry.values()][1:] for entry in entries]
    resorted = any(ranks != sorted(ranks) for ranks in later_ranks)
    resorted |= all(list(entry) in (sorted(entry), sorted(entry, key=int)) for entry in entries)
    tokens: list[Token] = []
    for position, entry in enumerate(entries):
        own = [key for key, e in entry.items() if len(entry) == 1 or (e.get("rank") or 0) > top] if resorted else entry
        tokens.append(ids[position] if ids else int(next(iter(own), UNKNOWN)))
    logprobs = [_known([(int(key), e["logprob"]) for key, e in entry.items()]) for entry in entries]
    return Reply(tokens, logprobs, given=len(tokens))


def _from_choice(logprobs: dict[str, Any]) -> Reply:
    if "tokens" not in logprobs:  # chat
        content = logprobs["content"] or []
        rows = [
            [(_token(e["token"], e.get("bytes")), e["logprob"]) for e in (at, *(at.get("top_logprobs") or ()))]
            for at in content
        ]
        return Reply([row[0][0] for row in rows], [_known(row) for row in rows])
    tokens = [_token(text) for text in logprobs["tokens"]]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    rows = [
        [(token, own), *((_token(text), value) for text, value in (top or {}).items())]
        for token, own, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
    ]
    return Reply(tokens, [_known(row) for row in rows])


def is_error(body: Any) -> bool:
    return isinstance(body, dict) and bool(body.get("error") or body.get("object") == "error")


def parse(body: Any, source: str) -> list[Reply]:
    """The sequences in one response. A choice with both gives its prompt first, then its completion."""
    if is_error(body):
        raise LabError(
            f"{source} is a server's error, not a reply: {one_line(json.dumps(body.get('error') or body), 200)}"
        )
    if not isinstance(body, dict) or not isinstance(body.get("choices"), list):
        raise LabError(f"{source} is not a completions or chat reply: it has no list of choices.")
    replies = []
    try:
        for choice in sorted(body["choices"], key=lambda choice: choice.get("index", 0)):
            holder = choice if choice.get("prompt_logprobs") else body
            prompt = holder.get("prompt_logprobs") or []
            own = [_from_choice(choice["logprobs"])] if choice.get("logprobs") else []
            if own and own[0].tokens and not own[0].logprobs[0]:  # an echo, which holds the prompt already
                own[0].given = len(prompt)
            elif prompt:
                replies.append(_from_prompt(prompt, holder.get("prompt_token_ids")))
            replies += own
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise LabError(f"{source} has malformed logprobs ({one_line(error)}).") from error
    if not any(at for reply in replies for at in reply.logprobs):
        raise LabError(f'{source} holds no logprobs. Ask for them: "logprobs": 5, or "prompt_logprobs": 5.')
    if any(value > 1e-3 for reply in replies for at in reply.logprobs for value in at.values()):
        raise LabError(f"{source} holds values above 0, so they are logits. Serve with --logprobs-mode raw_logprobs.")
    return replies


def documents(text: str, source: str) -> Iterator[Any]:
    """Each JSON value in `text`: one, or several in a row as in JSON Lines. A list counts as its items."""
    depth = 0
    for match in re.finditer(r'"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])', text):  # a string, an opening or a closing
        depth += bool(match[1]) - bool(match[2])
        if depth > MAX_DEPTH:
            raise LabError(f"{source} is nested more than {MAX_DEPTH} levels deep, which no reply is.")
    decoder, start, at = json.JSONDecoder(), re.compile(r"[^\s\ufeff]"), 0
    while found := start.search(text, at):
        try:
            value, at = decoder.raw_decode(text, found.start())
        except ValueError as error:
            raise LabError(f"{source} is not JSON or JSON Lines: {error}.") from error
        yield from value if isinstance(value, list) else [value]


def load(path: str | Path) -> list[Reply]:
    bodies = list(documents(read_text(path, MAX_BYTES), str(path)))
    if not bodies:
        raise LabError(f"{path} is empty.")
    sources = [f"{path} (reply {number})" if len(bodies) > 1 else str(path) for number in range(1, len(bodies) + 1)]
    return [reply for body, source in zip(bodies, sources, strict=True) for reply in parse(body, source)]
