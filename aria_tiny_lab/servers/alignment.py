"""Line up two runs' logprobs, and measure each position that had the same context in both."""

import math
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from statistics import median_low

from numpy.typing import ArrayLike

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.servers import replies
from aria_tiny_lab.servers.arrays import align_arrays
from aria_tiny_lab.servers.pairing import first_difference, length_doubt, pairs_of, prompt_fault
from aria_tiny_lab.servers.positions import Alignment, measure
from aria_tiny_lab.servers.replies import Known, Reply, Token

Outputs = ArrayLike | PathLike | dict | Sequence[dict | Reply]
_TRAINED_STEP = 2**-4  # bfloat16's at logits from 8 to 16, which is where trained models put their first choices
# Why positions are left out.
_NO_VALUE = "have null or -9999 for a logprob, which is how a server writes NaN"
_CUT_SHORT = "are missing on one side, whose reply is cut short or has no logprobs"
_PARTED = "come after the two texts part (score the same text on both sides)"
_MERGED = "come from or after a character whose several tokens one side gives as one"
_NOTHING_IN_COMMON = "list no token that can be compared"


def _as_replies(outputs: Outputs, side: str) -> list[Reply] | None:
    """None for an array."""
    if isinstance(outputs, str | PathLike):
        return replies.load(outputs)
    items: list = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if items and all(isinstance(item, Reply) for item in items):
        return items
    if items and all(isinstance(item, dict) for item in items):
        return replies.parse_all(items, side)
    return None


def _is_unusable(token: Token, logprob: float) -> bool:
    """The server had no value for it, or it is part of a character, and all of those decode alike."""
    return logprob == -math.inf or token == "" or "\ufffd" in str(token)


def _comparable(reference: Known, candidate: Known) -> list[Known]:
    sides = reference, candidate
    unusable = {token for side in sides for token, logprob in side.items() if _is_unusable(token, logprob)}
    return [{token: logprob for token, logprob in side.items() if token not in unusable} for side in sides]


def _lacks_a_value(known: Known, other: Known) -> bool:
    """Whether one side has no value where the other has one: a null or -9999, which is how servers write NaN."""
    has_nothing = not any(map(math.isfinite, known.values())) and not any(map(math.isnan, known.values()))
    return has_nothing or any(known[token] == -math.inf < other.get(token, -math.inf) for token in known)


def _shared_length(reference: Reply, candidate: Reply) -> tuple[int, str]:
    """How many positions both sides predicted from the same context, and why no more."""
    limits = [(min(len(reference.tokens), len(candidate.tokens)), _CUT_SHORT)]
    limits += [(at, _MERGED) for at in set(reference.merged) ^ set(candidate.merged)]
    parting = first_difference(reference, candidate)
    if parting is not None:
        limits.insert(0, (parting + 1, _PARTED))
    return min(limits, key=lambda limit: limit[0])


def _add_sequence(alignment: Alignment, sequence: int, reference: Reply, candidate: Reply) -> None:
    longer = max(len(reference.tokens), len(candidate.tokens))
    if not longer:  # a choice that has no logprobs on either side had at least one position
        alignment.handed_in += 1
        alignment.left_out[_NO_VALUE] += 1
    shared, reason = _shared_length(reference, candidate)
    if shared < longer:
        alignment.handed_in += longer - shared
        alignment.left_out[reason] += longer - shared
    lists = list(zip(reference.logprobs[:shared], candidate.logprobs, strict=False))
    usual_surplus = median_low([len(ours) - len(theirs) for ours, theirs in lists] or [0])
    for position, sides in enumerate(lists):
        if position == 0 and not any(sides):  # nothing predicts a prompt's first token
            continue
        alignment.handed_in += 1
        expected, got = _comparable(*sides)
        if any(map(math.isnan, expected.values())):
            raise LabError("The reference's logprobs hold NaN, so nothing can be judged against them.")
        # In a list keyed by text, a token that decodes like another overwrites it and shortens the list.
        sure = len(expected) - len(got) == usual_surplus or reference.is_by_id
        measured = measure(sequence, position, expected, got, _TRAINED_STEP, sure) if expected and got else None
        if measured:
            is_decoded = position > 0 and (reference.is_decoded or candidate.is_decoded)
            alignment.positions.append(replace(measured, is_decoded=is_decoded))
        if _lacks_a_value(*sides) or _lacks_a_value(*reversed(sides)):
            alignment.left_out[_NO_VALUE] += 1
        elif not measured:
            alignment.left_out[_NOTHING_IN_COMMON] += 1


def align(reference: Outputs, candidate: Outputs) -> Alignment:
    expected, got = _as_replies(reference, "The reference"), _as_replies(candidate, "The candidate")
    if expected is None and got is None:
        return align_arrays(reference, candidate)  # type: ignore[arg-type]
    if expected is None or got is None:
        raise LabError("Give both sides in the same form: two arrays, or two replies.")
    alignment = Alignment(pairs=pairs_of(expected, got))
    for sequence, (ours, theirs) in enumerate(alignment.pairs):
        if cause := prompt_fault(ours, theirs, sequence):
            return Alignment(prompt_fault=cause)
        doubt = length_doubt(ours.prompt_length, theirs.prompt_length, f"sequence {sequence}'s prompt")
        alignment.prompt_doubt = alignment.prompt_doubt or doubt
        alignment.names |= ours.names | theirs.names
        _add_sequence(alignment, sequence, ours, theirs)
    return alignment
