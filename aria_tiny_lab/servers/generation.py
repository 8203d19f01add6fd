"""Have a live server generate, and score its tokens on the other side.

Scoring a text runs only a server's prefill. Generating also runs its one-token steps, its cache, its sampler and the
code that turns tokens into text. The other side is then given the server's own tokens, so every position is compared
in the same context, even after a near tie at which the two would have parted.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from aria_tiny_lab.diagnosis.findings import Finding, doubt
from aria_tiny_lab.diagnosis.prompt import Chat
from aria_tiny_lab.servers import delivery, readback, sampler
from aria_tiny_lab.servers.answers import UNSTATED
from aria_tiny_lab.servers.documents import Json
from aria_tiny_lab.servers.live import Pair, word_prefixes
from aria_tiny_lab.servers.replies import UNKNOWN, Reply, Token
from aria_tiny_lab.servers.server import Server
from aria_tiny_lab.servers.side import Side
from aria_tiny_lab.servers.spelling import named_alike

NEW_TOKENS = 20  # so that decoding crosses the edge of a cache block, which holds 16 tokens by default in vLLM on a GPU
_TOOL_TOKENS = 64  # a whole call needs more
_TOOL_CHAT = [{"role": "user", "content": 'Use the tool to append the line "    pass", with its four leading spaces.'}]
_LINE = {"type": "object", "properties": {"line": {"type": "string"}}, "required": ["line"]}
_TOOL = {"name": "append", "description": "Append a line to the file.", "parameters": _LINE}
_BETWEEN_WORDS = re.compile(r"\S\s")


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
            yield from readback.judge_live(reply, read, what)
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
