"""The one exception that users are meant to see, and help with its messages."""

import math
from contextlib import suppress


class LabError(ValueError):
    """Bad input or a failed run. The message names the cause and, where there is one, the fix."""


def positive_seconds(text: str, setting: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise LabError(f"{setting} must be a positive number of seconds, not {text!r}.")


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Another library's error, short enough to quote in a message."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    text = " ".join(text.split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Text from a user or a model with control characters spelt out, so that a terminal shows and never obeys it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
