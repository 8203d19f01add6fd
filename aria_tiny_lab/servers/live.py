"""Put the same questions to two live sides: first which tokens they make of a prompt, then their logprobs."""

import re
from dataclasses import dataclass, field

from aria_tiny_lab.diagnosis.findings import Finding
from aria_tiny_lab.diagnosis.prompt import Chat, is_chat, token_difference
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.progress import progress
from aria_tiny_lab.servers.pairing import length_doubt
from aria_tiny_lab.servers.replies import Reply
from aria_tiny_lab.servers.side import Side, Tokenised

Pair = tuple[Reply, Reply]
# What tokenizers split in different ways: digits, runs of white space, contractions and other scripts.
AWKWARD_TEXT = "In 2024, 1234567 pears cost $8.90; they'd DON'T.\n\n    if x:\n\treturn  naïve café, 日本語 🙂"
_QUESTION = {"role": "user", "content": "What is the capital of France?"}  # the answer is short, so it has to stop
SHORT_CHAT = "a chat"
CHATS: dict[str, Chat] = {
    SHORT_CHAT: [_QUESTION],
    "a chat with a system message": [{"role": "system", "content": "Answer briefly."}, _QUESTION],
    "a chat of several turns": [
        _QUESTION,
        {"role": "assistant", "content": "It is Paris."},
        {"role": "user", "content": "And of Spain?"},
    ],
}
_CHAT_NEEDS_IDS = (
    "A chat is scored as the tokens that its template gives. That needs a side that has a chat template and tells "
    "those tokens, and two sides that take token ids. Give a plain text instead."
)
_WORD_END = re.compile(r"\S(?=\s|$)")


@dataclass
class PromptCheck:
    faults: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    same: list[str] = field(default_factory=list)  # the prompts of which both made the same tokens
    same_length: list[str] = field(default_factory=list)  # of which only the number of tokens is known, and the same
    unknown: list[str] = field(default_factory=list)
    ids: dict[str, list[int]] = field(default_factory=dict)  # of each prompt: the reference's, else the candidate's

    def add(self, what: str, prompt: str | Chat, expected: Tokenised | None, got: Tokenised | None) -> None:
        self.ids[what] = next((side.ids for side in (expected, got) if side and side.ids), [])
        if not expected or not got:
            self.unknown.append(what)
            return
        names = got.names | expected.names
        sides = [expected.tokens, got.tokens]
        if bool(expected.ids) != bool(got.ids) and all(sides):
            sides = [[names.get(token, token) for token in tokens] for tokens in sides]
        # As text, the same token has several spellings, so only another length shows a difference.
        is_comparable = all(sides) and {type(token) for tokens in sides for token in tokens} in ({int}, {str})
        can_differ = bool(expected.ids and got.ids) or expected.length != got.length
        cause = token_difference(sides[0], sides[1], names, what, is_chat(prompt)) if is_comparable else None
        if cause and not cause.is_fault:
            self.doubts.append(str(cause.sentence))
        elif cause and can_differ:
            self.faults.append(cause)
        elif doubt := length_doubt(expected.length, got.length, what):
            self.doubts.append(doubt)
        elif is_comparable and not cause:
            self.same.append(what)
        else:
            self.same_length.append(what)


def check_prompts(a: Side, b: Side, texts: dict[str, str | Chat]) -> PromptCheck:
    """`texts` are by name. Built-in chats and an awkward text are tried as well."""
    check = PromptCheck()
    prompts: dict[str, str | Chat] = {**texts, "a text of digits, spaces and other scripts": AWKWARD_TEXT, **CHATS}
    # The first text is asked last, so that a server's cache still holds it when it is scored.
    made = {what: (a.tokenise(prompt), b.tokenise(prompt)) for what, prompt in reversed(prompts.items())}
    for what, prompt in prompts.items():
        check.add(what, prompt, *made[what])
    return check


def _same_length(a: Reply, b: Reply) -> Pair:
    """Some ways of asking also give the position after the prompt."""
    if len(a.tokens) == a.given or len(b.tokens) == b.given:
        return a.cut(a.given), b.cut(b.given)
    return a, b


def _score_whole(a: Side, b: Side, prompt: str | list[int]) -> Pair | None:
    reference = a.score(prompt)
    candidate = reference and b.score(prompt)
    return _same_length(reference, candidate) if reference and candidate else None


def word_prefixes(text: str) -> list[str]:
    return [text[: word.end()] for word in _WORD_END.finditer(text)]


def _score_by_words(a: Side, b: Side, text: str) -> Pair:
    prefixes = word_prefixes(text)
    return a.after_each(prefixes), b.after_each(prefixes)


def score_both(a: Side, b: Side, texts: list[str | Chat], ids: list[list[int]]) -> tuple[list[Pair], list[str]]:
    """Each text in the best way that both can follow, and notes on that. Its `ids` are empty if neither gave them."""
    pairs, notes = [], []
    for text, tokens in zip(progress(texts, "Scoring", unit="text"), ids, strict=True):
        pair = _score_whole(a, b, tokens) if tokens else None
        if not pair:
            if not isinstance(text, str):
                raise LabError(_CHAT_NEEDS_IDS)
            pair = _score_whole(a, b, text)
            if not pair:
                pair = _score_by_words(a, b, text)
                notes = ["A side takes no token ids and scores no prompt, so both were asked after each word."]
        pairs.append(pair)
    return pairs, [*a.notes, *b.notes, *notes]
