"""One value of the reference beside the candidate's."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from aria_tiny_lab.tracing.rows import Key


class Choice(NamedTuple):
    """One call of top-k, as in a router."""

    serial: int
    scores: Tensor  # [batch, tokens, options]
    k: int


@dataclass
class Point:
    """One comparison. Tensors are [batch, tokens, width]."""

    key: Key
    place: str  # the module whose code made this value
    what: str
    reference: Tensor
    candidate: Tensor
    present: Tensor | None = None  # [batch, tokens]: which tokens the candidate computed, if not all
    branches: dict[str, Tensor] = field(default_factory=dict)  # values that may have been added up to give it
    choices: list[Choice] = field(default_factory=list)  # those that it depends on
    module_input: Tensor | None = None  # set when the value is a module's output
    is_norm: bool = False
    forced: bool = True
    between: tuple[str, str] | None = None  # two modules, if the value was made by the code between them

    @property
    def norm_input(self) -> Tensor | None:
        return self.module_input if self.is_norm else None
