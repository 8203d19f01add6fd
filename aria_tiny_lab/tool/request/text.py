"""Stage 4: is the text what the tokens spell, and does it end at the first stop?"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aria_tiny_lab.core.reply import UNSTATED, Answer
from aria_tiny_lab.tool.findings import Finding, doubt, logic_bug
from aria_tiny_lab.tool.logprobs.delivery import contrast
from aria_tiny_lab.tool.logprobs.spelling import PART_OF_A_CHARACTER
from aria_tiny_lab.tool.request.reading import Request

_CONTEXT = 8  # tokens of the prompt that are decoded too, since a token's spelling can depend on the one before


@dataclass(frozen=True)
class Spelling:
    """What should become of some generated tokens, under a request's settings."""

    tokenizer: Any
    request: Request
    prompt: list[int]
    tokens: list[int]
    stop_ids: set[int]

    def _decode(self, ids: list[int], specials: bool) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not specials, clean_up_tokenization_spaces=False))

    def text(self, count: int, specials: bool = False) -> str:
        """Of the first `count` tokens, as they continue the prompt."""
        specials = specials or not self.request.skip_special_tokens
        context = self.prompt[-_CONTEXT:]
        before, whole = (self._decode(ids, specials) for ids in (context, context + self.tokens[:count]))
        if before.endswith(PART_OF_A_CHARACTER) or not whole.startswith(before):
            return self._decode(self.tokens[:count], specials)
        return whole[len(before) :]

    def _matches(self, count: int, specials: bool) -> list[tuple[int, int]]:
        """Where each stop string first lies in the text of that many tokens. None counts within `min_tokens`."""
        text, unchecked = self.text(count, specials), len(self.text(self.request.min_tokens, specials))
        starts = [(text.find(stop, max(unchecked - len(stop) + 1, 0)), stop) for stop in self.request.stop_strings]
        return [(start, start + len(stop)) for start, stop in starts if start >= 0]

    @cached_property
    def stop_token(self) -> int | None:
        """The position of the first token that ends a reply."""
        return next((at for at, token in enumerate(self.tokens) if token in self.stop_ids), None)

    def stop_string(self, specials: bool = False) -> int | None:
        """How many tokens it takes to complete the first stop string."""
        before = len(self.tokens) if self.stop_token is None else self.stop_token
        if not self._matches(before, specials):
            return None
        return next(count for count in range(before + 1) if self._matches(count, specials))

    def right_texts(self, specials: bool = False) -> list[str]:
        """If two stop strings overlap, either the one that starts first or the one that ends first may cut the text."""
        keeps_the_stop = self.request.include_stop_str_in_output
        if (count := self.stop_string(specials)) is not None:
            matches = self._matches(count, specials)
            first = min(matches), min(matches, key=lambda match: match[1])
            return [self.text(count, specials)[: end if keeps_the_stop else start] for start, end in first]
        count = len(self.tokens) if self.stop_token is None else self.stop_token + keeps_the_stop
        alone = self._decode(self.tokens[:count], specials or not self.request.skip_special_tokens)
        # SentencePiece drops the space before a text's first word, and so may a server at the start of a chat's answer.
        return [self.text(count, specials), *([alone] if self.request.messages else [])]


def same_text(expected: str, got: str) -> bool:
    """Servers differ in how they mark bytes that are no whole character."""
    return expected.replace(PART_OF_A_CHARACTER, "") == got.replace(PART_OF_A_CHARACTER, "")


def judge_stop(spelling: Spelling, answer: Answer, context: int | None, what: str) -> Finding | None:
    """`context` is the most tokens that the server takes, if it is known."""
    count, limit, reason = len(spelling.tokens), spelling.request.token_limit, answer.finish_reason
    has_stop = spelling.stop_token is not None or spelling.stop_string() is not None
    if spelling.stop_token is not None and spelling.stop_token < count - 1:
        return logic_bug(
            "stop", f"generated token {spelling.stop_token} of {what} is a stop token, and the reply goes on."
        )
    if limit and count > limit:
        return logic_bug("stop", f"{what} has {count} tokens, and the request allows {limit}.")
    if reason in (None, UNSTATED):
        return doubt("not judged", f"The reply does not say why {what} ended, as when a stream breaks off.")
    if reason != "length":
        has_special_stop = bool(spelling.request.tools) and spelling.stop_string(specials=True) is not None
        if has_stop or has_special_stop or (reason == "tool_calls" and count == limit):
            return None
        return logic_bug("stop", f"{what} ends after {count} tokens with the reason {reason!r}, and holds no stop.")
    if has_stop:
        return logic_bug("stop", f"{what} holds a stop, and the server says that it ran out of tokens.")
    if count == limit or (context and len(spelling.prompt) + count >= context) or limit is None:
        return None
    sentence = f"{what} is said to have run out of tokens after {count}, and the request allows {limit}."
    return (
        logic_bug("stop", sentence) if context else doubt("not judged", f"The server's context may be full: {sentence}")
    )


def judge_text(spelling: Spelling, text: str, what: str) -> Finding | None:
    """With tools, a server keeps the special tokens for its parser."""
    right = spelling.right_texts() + (spelling.right_texts(specials=True) if spelling.request.tools else [])
    is_echo = spelling.request.echo
    if any(same_text(each, text[len(text) - len(each) :] if is_echo else text) for each in right):
        return None
    whole = spelling.text(len(spelling.tokens))
    if spelling.stop_string() is not None and whole.startswith(text):
        return logic_bug(
            "stop", f"the text of {what} does not end at its first stop string. It has {contrast(right[0], text)}."
        )
    return logic_bug("text", f"the text of {what} is not what its tokens spell. It has {contrast(right[0], text)}.")
