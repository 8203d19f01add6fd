"""Which saved reply goes with which, and whether the two had the same prompt."""

import re

from aria_tiny_lab.diagnosis.findings import Finding
from aria_tiny_lab.diagnosis.prompt import BOS_KINDS, token_difference
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.servers.replies import UNKNOWN, Reply, Token
from aria_tiny_lab.servers.spelling import named_alike

_NUMBERED = re.compile(r"(\D*)(\d{1,9})")
_SAME_REQUESTS = "Send both the same requests."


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
