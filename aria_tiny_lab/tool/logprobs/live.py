"""Put the same questions to two live sides: which tokens they make of a prompt, their logprobs, and what they generate.

Scoring a text runs only a server's prefill. Generating also runs its one-token steps, its cache, its sampler and the
code that turns tokens into text. The other side is then given the server's own tokens, so every position is compared
in the same context, even after a near tie at which the two would have parted.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.core.reply import UNKNOWN, UNSTATED, Reply, Token
from aria_tiny_lab.tool.findings import Finding, doubt
from aria_tiny_lab.tool.logprobs import delivery, sampler
from aria_tiny_lab.tool.logprobs.alignment import length_doubt
from aria_tiny_lab.tool.logprobs.delivery import judge_live
from aria_tiny_lab.tool.logprobs.documents import Json
from aria_tiny_lab.tool.logprobs.server import Server
from aria_tiny_lab.tool.logprobs.side import Side, Tokenised
from aria_tiny_lab.tool.logprobs.spelling import named_alike
from aria_tiny_lab.tool.prompt import Chat, is_chat, token_difference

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

NEW_TOKENS = 20  # so that decoding crosses the edge of a cache block, which holds 16 tokens by default in vLLM on a GPU
_TOOL_TOKENS = 64  # a whole call needs more
_TOOL_CHAT = [{"role": "user", "content": 'Use the tool to append the line "    pass", with its four leading spaces.'}]
_LINE = {"type": "object", "properties": {"line": {"type": "string"}}, "required": ["line"]}
_TOOL = {"name": "append", "description": "Append a line to the file.", "parameters": _LINE}
_BETWEEN_WORDS = re.compile(r"\S\s")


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


def _ids(tokens: list[Token]) -> list[int]:
    return [token for token in tokens if isinstance(token, int)]


def _for_scoring(reply: Reply, positions: list[int]) -> Reply:
    """Those positions' logprobs alone. The tokens and the answer are judged apart from them."""
    logprobs = [reply.logprobs[position] for position in positions]
    return Reply([UNKNOWN] * len(logprobs), logprobs, names=reply.names)


@dataclass
class Generation:
    """`server` generates, and `other` scores. The pairs and findings are kept as the requests are made."""

    server: Server
    other: Side
    server_is_candidate: bool
    pairs: list[Pair] = field(default_factory=list)  # each has the reference first
    findings: list[Finding] = field(default_factory=list)
    tool_call_was_compared: bool = False

    def _in_order(self, generated: Reply, other: Reply) -> Pair:
        return (other, generated) if self.server_is_candidate else (generated, other)

    def _keep(self, generated: Reply, scored: Reply) -> None:
        self.pairs.append(self._in_order(replace(generated, is_decoded=True), scored))

    def _new_ids(self, prompt: list[int], reply: Reply) -> list[int]:
        """The ids of the reply's first tokens, as far as they are known. None are, without the prompt's."""
        if not prompt:
            return []
        if reply.is_by_id:  # llama.cpp lists only the last of a character's tokens
            return _ids(reply.tokens[: min(reply.merged, default=len(reply.tokens))])
        return self.other.ids_of_pieces(prompt, reply.pieces)

    def _score_by_id(self, prompt: list[int], reply: Reply) -> bool:
        """False if a side does not work with ids."""
        new = self._new_ids(prompt, reply)
        scored = self.other.score(prompt + new[:-1], start=len(prompt)) if new else None
        if scored is None:
            return False
        known = min(len(new), len(scored.tokens) - len(prompt))  # some servers score nothing after the prompt
        after_the_prompt = list(range(len(prompt), len(prompt) + known))
        self._keep(_for_scoring(reply, list(range(known))), _for_scoring(scored, after_the_prompt))
        return True

    def _score_by_words(self, prompt: str, reply: Reply) -> None:
        """A text may be split into other tokens than were generated, so only prefixes of the right length are used."""
        prefixes = {}
        for position, piece in enumerate(reply.pieces):
            prefix = prompt + "".join(reply.pieces[:position])
            if position == 0 or _BETWEEN_WORDS.match(prefix[-1] + piece):
                prefixes[position] = prefix
        start = self.other.tokenise(prompt)
        while start and prefixes:
            last = max(prefixes)
            tokenised = self.other.tokenise(prefixes[last])
            if tokenised and tokenised.length == start.length + last:
                break
            del prefixes[last]
        if prefixes:
            scored = self.other.after_each(list(prefixes.values()))
            self._keep(_for_scoring(reply, list(prefixes)), _for_scoring(scored, list(range(1, len(prefixes) + 1))))

    def _against_a_server(self, reply: Reply, theirs: Reply | None, what: str) -> Iterator[Finding]:
        """Two sound servers may part at a near tie, which leaves no doubt here, since the tokens are scored anyway."""
        if theirs and reply.can_be_aligned_with(theirs):
            findings = delivery.judge_answers(*named_alike(*self._in_order(reply, theirs)), what)
            yield from (finding for finding in findings if finding.is_fault)

    def _judge_answer(
        self, prompt: str | list[int] | Chat, ids: list[int], reply: Reply, what: str
    ) -> Iterator[Finding]:
        if worse := sampler.not_first_choices(reply):
            yield sampler.wrong_token(reply, worse[0], what)
        if isinstance(self.other, Server):
            yield from self._against_a_server(reply, self.other.generate(prompt, NEW_TOKENS), what)
        if reply.answer and reply.answer.finish_reason not in ("stop", "length", UNSTATED):
            yield doubt("not compared", f"The finish reason of {what} is {reply.answer.finish_reason!r}.")
        new = self._new_ids(ids, reply)
        if len(new) == len(reply.tokens) and (read := self.other.read_back(ids, new)):
            yield from judge_live(reply, read, what)
        elif reply.spells_its_tokens and not delivery.is_spelt_by_its_tokens(reply):
            yield delivery.misspelt(reply, "".join(reply.pieces), what)

    def continue_text(self, text: str, ids: list[int], what: str) -> None:
        """The end of the text is left off, so that the reply has something to say, and fits where the text did."""
        ids = ids[: max(len(ids) - NEW_TOKENS, (len(ids) + 1) // 2)]
        reply = self.server.generate(ids, NEW_TOKENS) if ids else None
        if reply and self._score_by_id(ids, reply):
            self.findings += self._judge_answer(ids, ids, reply, what)
            return
        prefixes = word_prefixes(text)
        opening = prefixes[max(len(prefixes) - NEW_TOKENS, len(prefixes) // 2)] if prefixes else ""
        if opening and (reply := self.server.generate(opening, NEW_TOKENS)):
            tokenised = self.other.tokenise(opening)
            ids = tokenised.ids if tokenised and reply.prompt_length in (None, tokenised.length) else []
            if not self._score_by_id(ids, reply):
                self._score_by_words(opening, reply)
            self.findings += self._judge_answer(opening, ids, reply, what)

    def answer_chat(self, chat: Chat, ids: list[int], what: str, is_checked: bool) -> None:
        """`ids` are one side's tokens of the chat. The reply is scored only if the other's are known to match."""
        if reply := self.server.generate(chat, NEW_TOKENS):
            if is_checked:
                self._score_by_id(ids, reply)
            self.findings += self._judge_answer(chat, ids, reply, what)

    def call_a_tool(self) -> None:
        """Only a second server has a parser to compare with."""
        if not isinstance(self.other, Server):
            return
        tools: Json = {"tools": [{"type": "function", "function": _TOOL}]}
        ours = self.server.generate(_TOOL_CHAT, _TOOL_TOKENS, tools)
        theirs = ours and self.other.generate(_TOOL_CHAT, _TOOL_TOKENS, tools)
        if ours and theirs and ours.answer and ours.can_be_aligned_with(theirs):
            self.findings += self._against_a_server(ours, theirs, "the reply to a chat with a tool")
            a, b = named_alike(ours, theirs)
            self.tool_call_was_compared = a.tokens == b.tokens and bool(ours.answer.tool_calls)
