"""One value of the reference beside the candidate's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from aria_tiny_lab.core.traces.rows import Key
from aria_tiny_lab.tool.diagnosis import thresholds as t


@dataclass(frozen=True, eq=False)
class Choice:
    """One call of top-k, as in a router."""

    serial: int
    scores: Tensor  # [batch, tokens, options]
    chosen: Tensor  # [batch, tokens, k]

    @cached_property
    def _worst_chosen(self) -> Tensor:
        return self.scores.gather(-1, self.chosen).amin(-1).double()

    @cached_property
    def overturned_by(self) -> Tensor:
        """For each token, how far the best option that was passed over lies above the worst that was chosen."""
        return self.scores.scatter(-1, self.chosen, -torch.inf).amax(-1) - self._worst_chosen

    @cached_property
    def narrow_margin(self) -> Tensor:
        """For each token, the most that rounding to bfloat16 could overturn, in the scores or in logits before them."""
        at_the_cut = self.scores.topk(self.chosen.shape[-1]).values.abs()
        return torch.maximum(t.NARROW_AT_THE_CUT * at_the_cut[..., -1], t.NARROW_OF_THE_BEST * at_the_cut[..., 0])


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
    factors: list[float] = field(default_factory=list)  # the constants that the code multiplied by on the way to it
    module_input: Tensor | None = None  # set when the value is a module's output
    is_norm: bool = False
    is_logits: bool = False
    forced: bool = True
    between: tuple[str, str] | None = None  # two modules, if the value was made by the code between them
    made: Tensor | None = None  # the tensor that the reference's own code made,
    arrange: Callable[[Tensor], Tensor] | None = None  # and how `reference` is had from it

    @property
    def norm_input(self) -> Tensor | None:
        return self.module_input if self.is_norm else None
