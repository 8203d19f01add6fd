"""Make two replies name their tokens alike: by id where both can, and else by text in one spelling."""

import math
from collections.abc import Callable
from dataclasses import replace

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.reply import UNKNOWN, Known, Reply, Token
from aria_tiny_lab.tool.prompt import SPECIAL

_WHITE_SPACE = str.maketrans("Ġ▁Ċĉ", "  \n\t")  # as byte-level BPE and SentencePiece write it in a vocabulary
PART_OF_A_CHARACTER = "\ufffd"
_ESCAPED_BYTES = ("\\x8", "\\x9", "\\xa", "\\xb", "\\xc", "\\xd", "\\xe", "\\xf")
_SPACES_FOR_A_HABIT = 5  # tokens with a leading space on one side, before their absence on the other means anything


def plain_spaces(token: Token) -> str:
    return str(token).translate(_WHITE_SPACE)


def _rename(known: Known, name: Callable[[Token], Token]) -> Known:
    """Of tokens that get the same name, the likeliest. NaN is never hidden."""
    renamed: Known = {}
    for token, logprob in known.items():
        if math.isnan(logprob) or logprob >= renamed.get(name(token), -math.inf):
            renamed[name(token)] = logprob
    return renamed


def _renamed(reply: Reply, name: Callable[[Token], Token]) -> Reply:
    tokens = [token if token == UNKNOWN else name(token) for token in reply.tokens]
    return replace(reply, tokens=tokens, logprobs=[_rename(known, name) for known in reply.logprobs])


def _listed(reply: Reply) -> set[Token]:
    return {token for known in reply.logprobs for token in known}


def _by_text(reply: Reply) -> Reply:
    if not reply.is_by_id:
        return reply
    if not _listed(reply) <= reply.names.keys():
        raise LabError(
            "One side names tokens by id alone, and the other by text alone. "
            'Ask both with "return_tokens_as_token_ids": true, or neither.'
        )
    return _renamed(reply, lambda token: reply.names.get(token, UNKNOWN))


def _words_after_a_space(reply: Reply) -> int:
    return sum(str(token).startswith(" ") and not str(token).isspace() for token in _listed(reply))


def _in_one_spelling(a: Reply, b: Reply) -> tuple[Reply, Reply]:
    a, b = (_renamed(reply, plain_spaces) for reply in (a, b))
    fewer, more = sorted(map(_words_after_a_space, (a, b)))
    if fewer == 0 and more >= _SPACES_FOR_A_HABIT:  # SentencePiece drops the space of a token that is decoded alone
        a, b = (_renamed(reply, lambda token: str(token).removeprefix(" ")) for reply in (a, b))
    return a, b


def _name_the_nameless(reply: Reply, other: Reply) -> None:
    """llama.cpp spells a special token as "", and only servers that give bytes can name a part of a character."""
    for position, (known, others) in enumerate(zip(reply.logprobs, other.logprobs, strict=False)):
        specials = [token for token in others if token not in known and SPECIAL.fullmatch(str(token))]
        names: dict[Token, Token] = {}
        if specials and "" not in others:
            names[""] = max(specials, key=others.__getitem__)
        if any(token == "" or PART_OF_A_CHARACTER in str(token) for token in others):
            parts = [token for token in known if any(escape in str(token) for escape in _ESCAPED_BYTES)]
            names |= {token: PART_OF_A_CHARACTER for token in parts if token not in others}
        reply.logprobs[position] = {names.get(token, token): logprob for token, logprob in known.items()}
        reply.tokens[position] = names.get(reply.tokens[position], reply.tokens[position])


def named_alike(a: Reply, b: Reply) -> tuple[Reply, Reply]:
    if (a.is_by_id and b.is_by_id) or not (_listed(a) and _listed(b)):
        return a, b
    a, b = _in_one_spelling(_by_text(a), _by_text(b))
    _name_the_nameless(a, b)
    _name_the_nameless(b, a)
    return a, b
