"""Line up two runs' logprobs, and measure each position that had the same context in both."""

import math
from collections.abc import Iterator, Sequence
from os import PathLike

from numpy.typing import ArrayLike

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.servers import replies
from aria_tiny_lab.servers.arrays import align_arrays
from aria_tiny_lab.servers.positions import Position, measure
from aria_tiny_lab.servers.replies import UNKNOWN, Known, Reply, Token

Outputs = ArrayLike | PathLike | dict | Sequence[dict | Reply]
_TRAINED_STEP = 2**-4  # bfloat16's at logits from 8 to 16, which is where trained models put their first choices


def _as_replies(outputs: Outputs, side: str) -> list[Reply] | None:
    """None for an array."""
    if isinstance(outputs, str | PathLike):
        return replies.load(outputs)
    found = []
    for item in outputs if isinstance(outputs, list | tuple) else [outputs]:
        if isinstance(item, Reply):
            found.append(item)
        elif isinstance(item, dict):
            found += replies.parse(item, side)
        else:
            return None
    return found or None


def _is_unusable(token: Token, logprob: float) -> bool:
    """The server had no value for it, or it is part of a character, and all of those decode alike."""
    return logprob == -math.inf or token == "" or "\ufffd" in str(token)


def _comparable(reference: Known, candidate: Known) -> list[Known]:
    sides = reference, candidate
    unusable = {token for side in sides for token, logprob in side.items() if _is_unusable(token, logprob)}
    return [{token: logprob for token, logprob in side.items() if token not in unusable} for side in sides]


def _shared_positions(a: Reply, b: Reply, sequence: int) -> int:
    """How many positions both sides predicted from the same context."""
    if a.tokens and b.tokens and type(a.tokens[-1]) is not type(b.tokens[-1]):
        raise LabError("One side names tokens by id and the other by text. Send both the same requests.")
    for at, pair in enumerate(zip(a.tokens, b.tokens, strict=False)):
        if pair[0] == pair[1] or UNKNOWN in pair:
            continue
        if at < max(a.given, b.given) or not a.logprobs[at]:
            raise LabError(f"The two sides scored different texts: sequence {sequence} differs at token {at}.")
        return at + 1
    if a.given and b.given and a.given != b.given:
        raise LabError(f"The two sides scored different texts: sequence {sequence} has {a.given} and {b.given} tokens.")
    return min(len(a.tokens), len(b.tokens))


def _positions_of(sequence: int, reference: Reply, candidate: Reply) -> Iterator[Position | None]:
    for position in range(_shared_positions(reference, candidate, sequence)):
        expected, got = _comparable(reference.logprobs[position], candidate.logprobs[position])
        if any(map(math.isnan, expected.values())):
            raise LabError("The reference's logprobs hold NaN, so nothing can be judged against them.")
        # In a list keyed by text, a token that decodes like another overwrites it and shortens the list.
        sure = len(expected) == len(got) or isinstance(reference.tokens[position], int)
        if expected and got:
            yield measure(sequence, position, expected, got, _TRAINED_STEP, sure)


def align(reference: Outputs, candidate: Outputs) -> list[Position]:
    expected, got = _as_replies(reference, "The reference"), _as_replies(candidate, "The candidate")
    if expected is None and got is None:
        return align_arrays(reference, candidate)  # type: ignore[arg-type]
    if expected is None or got is None:
        raise LabError("Give both sides in the same form: two arrays, or two replies.")
    if len(expected) != len(got):
        raise LabError(f"One side has {len(expected)} sequences and the other {len(got)}. Send both the same requests.")
    positions: list[Position] = []
    for sequence, pair in enumerate(zip(expected, got, strict=True)):
        positions += filter(None, _positions_of(sequence, *pair))
    return positions
