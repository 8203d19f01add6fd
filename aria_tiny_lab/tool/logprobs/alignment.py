"""Pair two runs' sequences, and measure each position that had the same context in both."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from statistics import median_low

from numpy.typing import ArrayLike

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.reply import UNKNOWN, Known, Reply, Token
from aria_tiny_lab.tool.findings import Finding
from aria_tiny_lab.tool.logprobs.arrays import align_arrays
from aria_tiny_lab.tool.logprobs.positions import Alignment, measure
from aria_tiny_lab.tool.logprobs.replies import load, parse_all
from aria_tiny_lab.tool.logprobs.spelling import named_alike
from aria_tiny_lab.tool.prompt import BOS_KINDS, token_difference

_NUMBERED = re.compile(r"(\D*)(\d{1,9})")
_SAME_REQUESTS = "Send both the same requests."

Outputs = ArrayLike | PathLike | dict | Sequence[dict | Reply]
_TRAINED_STEP = 2**-4  # bfloat16's at logits from 8 to 16, which is where trained models put their first choices
# Why positions are left out.
_NO_VALUE = "have null or -9999 for a logprob, which is how a server writes NaN"
_CUT_SHORT = "are missing on one side, whose reply is cut short or has no logprobs"
_PARTED = "come after the two texts part (score the same text on both sides)"
_MERGED = "come from or after a character whose several tokens one side gives as one"
_NOTHING_IN_COMMON = "list no token that can be compared"


def _require_both_or_neither_to_echo(reference: list[Reply], candidate: list[Reply]) -> None:
    for side, replies, others in (("reference", reference, candidate), ("candidate", candidate, reference)):
        echoed = any(reply.holds_prompt and len(reply.tokens) > 1 and any(reply.logprobs) for reply in others)
        if echoed and not any(reply.holds_prompt for reply in replies):
            raise LabError(
                f"The {side} has no logprobs of its prompt, and the other side has. If both were asked alike, that "
                "server ignored `echo` and `prompt_logprobs`, as llama.cpp does. Compare the live servers, which "
                "works round it, or ask both without them."
            )


def _by_number(replies: list[Reply]) -> list[Reply]:
    """A batch is answered in any order. Names such as request-1 and request-2 give the order in which it was asked."""
    names = [_NUMBERED.fullmatch(reply.custom_id or "") for reply in replies]
    if not all(names) or len({name[1] for name in names if name}) > 1:
        return replies
    numbers = [int(name[2]) for name in names if name]
    return [replies[at] for at in sorted(range(len(replies)), key=numbers.__getitem__)]


def _in_order(reference: list[Reply], candidate: list[Reply]) -> tuple[list[Reply], list[Reply]]:
    reference, candidate = _by_number(reference), _by_number(candidate)
    if not all(reply.custom_id for reply in reference + candidate):
        return reference, candidate
    order = {reply.custom_id: at for at, reply in enumerate(reference)}
    if unpaired := order.keys() ^ {reply.custom_id for reply in candidate}:
        raise LabError(f"Only one side answers the request {min(map(str, unpaired))!r}. {_SAME_REQUESTS}")
    return reference, sorted(candidate, key=lambda reply: order[reply.custom_id])


def pairs_of(reference: list[Reply], candidate: list[Reply]) -> list[tuple[Reply, Reply]]:
    _require_both_or_neither_to_echo(reference, candidate)
    reference, candidate = _in_order(reference, candidate)
    if len(reference) != len(candidate):
        raise LabError(f"One side has {len(reference)} sequences and the other {len(candidate)}. {_SAME_REQUESTS}")
    return [named_alike(*pair) for pair in zip(reference, candidate, strict=True)]


def first_difference(a: Reply, b: Reply) -> int | None:
    """The first position at which both replies name their token, and the two differ."""
    pairs = enumerate(zip(a.tokens, b.tokens, strict=False))
    return next((at for at, pair in pairs if pair[0] != pair[1] and UNKNOWN not in pair), None)


def _starts_twice(reply: Reply) -> bool:
    return len(reply.tokens) > 1 and reply.tokens[0] == reply.tokens[1] != UNKNOWN


def _echoes_differ(a: Reply, b: Reply) -> bool:
    """An echo may not say where its prompt ends. Then the model may have chosen any token but the first."""
    prompt = min(filter(None, (a.given, a.prompt_length, b.given, b.prompt_length)), default=1)
    if _starts_twice(a) != _starts_twice(b):
        prompt = max(prompt, 2)
    pairs = zip(a.tokens[:prompt], b.tokens, strict=False)
    return any(ours != theirs and UNKNOWN not in (ours, theirs) for ours, theirs in pairs)


def _without_unknowns(a: list[Token], b: list[Token]) -> tuple[list[Token], list[Token]]:
    """`prompt_logprobs` does not name the first token. If one side has a token more after it, guess that it is that."""
    if UNKNOWN not in (a[0], b[0]):
        return a, b
    longer = max(a, b, key=len)
    first = max((a[0], b[0]), key=lambda token: token != UNKNOWN)
    if first == UNKNOWN and len(longer) > 1:
        first = longer[1]
    return [first, *a[1:]], [first, *b[1:]]


def prompt_fault(a: Reply, b: Reply, sequence: int) -> Finding | None:
    """A BOS more or fewer is a server's doing. Any other difference may lie in the requests, and is an error."""
    expected: list[Token]
    got: list[Token]
    if a.prompt_ids and b.prompt_ids:
        expected, got = list(a.prompt_ids), list(b.prompt_ids)
    elif a.holds_prompt and b.holds_prompt and _echoes_differ(a, b):
        expected, got = _without_unknowns(*(reply.tokens[: reply.given or reply.prompt_length] for reply in (a, b)))
    else:
        return None
    cause = token_difference(expected, got, a.names | b.names, f"sequence {sequence}")
    if cause and cause.kind not in BOS_KINDS:
        raise LabError(
            f"The two sides scored different texts: {cause.sentence} "
            "If both had the same request, their tokenizers or chat templates differ."
        )
    return cause


def length_doubt(expected: int | None, got: int | None, what: str) -> str | None:
    """For sides that say only how many tokens they made of a prompt. Servers may also count differently."""
    if not expected or not got or expected == got:
        return None
    likely = "a doubled or missing BOS" if abs(expected - got) == 1 else "another chat template, tokenizer or request"
    return f"The candidate made {got} tokens of {what} and the reference {expected}, as with {likely}."


def _as_replies(outputs: Outputs, side: str) -> list[Reply] | None:
    """None for an array."""
    if isinstance(outputs, str | PathLike):
        return load(outputs)
    items: list = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if items and all(isinstance(item, Reply) for item in items):
        return items
    if items and all(isinstance(item, dict) for item in items):
        return parse_all(items, side)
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
