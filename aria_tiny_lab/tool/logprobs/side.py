"""What `compare` asks of a live side, which is a server or a model."""

from dataclasses import dataclass, field
from typing import Protocol

from aria_tiny_lab.core.reply import Reply, Token
from aria_tiny_lab.tool.prompt import Chat

TOP = 20  # logprobs that are asked for at each position


@dataclass(frozen=True)
class Tokenised:
    """What a side makes of a prompt. Some servers say only how many tokens."""

    length: int
    tokens: list[Token] = field(default_factory=list)
    names: dict[Token, str] = field(default_factory=dict)  # the text of the ids

    @property
    def ids(self) -> list[int]:
        """Empty if the tokens are not given as ids."""
        return [token for token in self.tokens if isinstance(token, int)]


@dataclass(frozen=True)
class Readback:
    """What a model's own tokenizer and EOS make of the tokens that a server generated."""

    spellings: list[str]  # the texts that they may rightly be given as; none if the model has no tokenizer
    echoes: list[str]  # the same, with the prompt in front
    first_eos: int | None  # its position among them
    could_end: bool  # the last one is a special token, or an EOS is among the best choices after it


class Side(Protocol):
    name: str
    model: str
    notes: list[str]  # on how it had to be asked
    bits_per_weight: float | None  # if a server says
    has_routers: bool  # only a model's config can show that

    def tokenise(self, prompt: str | Chat) -> Tokenised | None:
        """None if it does not say."""

    def score(self, prompt: str | list[int], start: int = 1) -> Reply | None:
        """The logprobs at each position, or at least from `start` on. None if it cannot score a prompt of that kind."""

    def ids_of_pieces(self, prompt: list[int], pieces: list[str]) -> list[int]:
        """The ids of generated tokens that are known only by their text. Empty if it cannot tell them all."""

    def read_back(self, prompt: list[int], generated: list[int]) -> Readback | None:
        """None from a server."""

    def after_each(self, prefixes: list[str]) -> Reply:
        """The logprobs of the token that follows each text, as the positions of one sequence."""

    def random_ids(self, rows: int) -> list[list[int]]:
        """Prompts for a side that cannot read text. Empty if it can."""
