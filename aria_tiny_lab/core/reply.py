"""One sequence as an engine or a server returns it: its tokens, their logprobs, and what the user received."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

Token = int | str  # an id where the server gave one, else the token's text
Known = dict[Token, float]  # the logprobs that a reply lists at one position
UNKNOWN = -1  # in place of a token that a reply does not name
BY_ID = re.compile(r"token_id:(\d+)")  # how vLLM spells a token when it is asked for ids
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # in vLLM, llama.cpp and Ollama
TEXT_FIELDS = ("content", *REASONING_FIELDS)
COMPLETED = "completed"  # the finish reason of a format that has one word for both "stop" and "tool_calls"
UNSTATED = "unstated"  # for a field that the reply does not have


class ToolCall(NamedTuple):
    """A call's id is left out, since each server makes up its own."""

    name: str
    arguments: str  # as JSON in one spelling, since servers space and order it as they like


@dataclass(frozen=True)
class Answer:
    text: str | None  # None if the reply has no field for it
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: str | None  # None if a stream broke off
    stop_reason: Any  # vLLM's: the stop string or token that ended the reply, and None for the model's own EOS
    token_ids: tuple[int, ...]  # vLLM's, if they were asked for


@dataclass
class Reply:
    """One sequence: its tokens, and at each position the logprobs known there, the token's own included."""

    tokens: list[Token]
    logprobs: list[Known]
    given: int = 0  # how many of the tokens were the prompt's, and not the model's choice
    # What only some replies say:
    names: dict[Token, str] = field(default_factory=dict, compare=False)  # the text of the ids
    prompt_ids: list[int] | None = field(default=None, compare=False)
    prompt_length: int | None = field(default=None, compare=False)
    custom_id: str | None = field(default=None, compare=False)  # the request's name in a batch
    merged: list[int] = field(default_factory=list, compare=False)  # positions that stand for several tokens
    answer: Answer | None = field(default=None, compare=False)  # what the user received
    pieces: list[str] = field(default_factory=list, compare=False)  # the text of each of its own tokens
    is_decoded: bool = field(default=False, compare=False)  # a live server generated it, one token at a time

    @property
    def holds_prompt(self) -> bool:
        """Nothing predicts a prompt's first token."""
        return bool(self.given or (self.logprobs and not self.logprobs[0]))

    @property
    def is_by_id(self) -> bool:
        listed = (token for known in self.logprobs for token in known)
        return isinstance(next(listed, UNKNOWN), int)

    @property
    def generated(self) -> range:
        """The positions whose tokens the model chose. An echo that does not say where its prompt ends has none."""
        start = (self.given or self.prompt_length or len(self.tokens)) if self.holds_prompt else 0
        return range(start, len(self.tokens))

    @property
    def spells_its_tokens(self) -> bool:
        """Whether it has both a text and the tokens' own texts to hold that to."""
        has_plain_text = self.answer and self.answer.text is not None and not self.answer.tool_calls
        return bool(has_plain_text and not any(map(BY_ID.fullmatch, self.pieces)))

    def can_be_aligned_with(self, other: "Reply") -> bool:
        """Not if one names its tokens by id alone, and the other by text alone."""
        return self.is_by_id == other.is_by_id or bool(self.names or other.names)

    def cut(self, length: int) -> "Reply":
        return replace(self, tokens=self.tokens[:length], logprobs=self.logprobs[:length])
