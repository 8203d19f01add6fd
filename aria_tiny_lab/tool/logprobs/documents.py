"""The JSON values in a saved reply: one, JSON Lines, server-sent events, or any of them as `curl -i` prints it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from aria_tiny_lab.core.errors import LabError, one_line

Json = Any
MAX_BYTES = 64 * 2**20
_FIRST_ERROR_STATUS = 400
_BETWEEN_VALUES = re.compile(
    r"""
      [\s\ufeff]+                           # files that were joined may each bring a byte-order mark
    | data:\ *\[DONE\]
    | data:
    | (?:event|id|retry)?:.*                # an event's other fields, and comments
    | HTTP/[\d.]+\ (?P<status>\d{3}).*(?:\n[\w-]+:.*)*
    """,
    re.VERBOSE,
)


def is_error(body: Json) -> bool:
    if not isinstance(body, dict):
        return False
    return bool(body.get("error")) or "error" in (body.get("object"), body.get("type"))


def json_values(text: str, source: str) -> Iterator[Json]:
    decoder = json.JSONDecoder()
    at = 0
    while at < len(text):
        if skipped := _BETWEEN_VALUES.match(text, at):
            at = skipped.end()
            status = int(skipped["status"] or 0)
            if status >= _FIRST_ERROR_STATUS:
                raise LabError(f"{source} is a server's error, not a reply: HTTP {status} {one_line(text[at:], 200)}")
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except RecursionError:
            raise LabError(f"{source} is nested more deeply than any reply is.") from None
        except ValueError as error:
            raise LabError(f"{source} is not JSON, JSON Lines or a stream of events: {error}.") from error
        yield value


def documents(text: str, source: str) -> Iterator[Json]:
    """Each JSON value in `text`. A list counts as its items."""
    for value in json_values(text, source):
        yield from value if isinstance(value, list) else [value]
