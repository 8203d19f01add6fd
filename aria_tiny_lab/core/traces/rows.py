"""What a trace is made of. A row is one token at one site, tagged with its request, position, step and rank.

A flat batch, a chunked prefill and a hit in the prefix cache are all just rows, present or absent. An engine says
which token each row is. In a transformers module, only the shapes can tell which axis holds the tokens.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Size, Tensor

REQUEST, POSITION, STEP, RANK = range(4)  # the columns of a table of tags
EVERY_REQUEST = -1  # the request of a row that the whole batch shares, such as a rotary angle

FLAT = 0  # [batch * tokens, ...]
_AXES = (1, 2, FLAT)  # [batch, tokens, ...] is the usual one, and then [batch, heads, tokens, ...]


class Key(NamedTuple):
    """One value of one call at a site. Calls under a label are numbered within each step."""

    label: str
    call: int
    part: str  # "in", or "out0"; further ones are "in1" and "out1"


LOGITS = Key("logits", 0, "out0")


def input_part(index: int) -> str:
    return f"in{index or ''}"


def copy_of(tensor: Tensor) -> Tensor:
    """In main memory. Models, engines and collectives overwrite their tensors in place."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def tags_of(requests: Tensor, positions: Tensor, step: int | Tensor, rank: int = 0) -> Tensor:
    """[rows, 4], from arguments that broadcast together."""
    columns = torch.broadcast_tensors(requests, positions, torch.as_tensor(step), torch.as_tensor(rank))
    return torch.stack(columns, -1).flatten(0, -2).int()


def tags_of_batch(batch: int, step_lengths: list[int], shared: bool = False) -> Tensor:
    """For a rectangle whose columns ran in these steps. `shared` is for one row of it that serves every request."""
    requests = torch.tensor([EVERY_REQUEST]) if shared else torch.arange(batch)
    steps = torch.repeat_interleave(torch.tensor(step_lengths))
    return tags_of(requests[:, None], torch.arange(len(steps)), steps)


@lru_cache(maxsize=4)  # nearly all of a trace's values share one table of tags
def _rows_by_place(tags: Tensor, batch: int, tokens: int) -> tuple[int, Tensor | None]:
    """The rectangle's height, and the row for each of its places, or -1. None if the rows are in that order already."""
    requests = tags[:, REQUEST].long()
    if requests[0] == EVERY_REQUEST:
        batch, requests = 1, torch.zeros_like(requests)
    places = requests * tokens + tags[:, POSITION]
    if torch.equal(places, torch.arange(batch * tokens)):
        return batch, None
    # An engine may compute a token again, and then the last row stands.
    return batch, torch.full((batch * tokens,), -1).scatter_reduce(0, places, torch.arange(len(places)), "amax")


@dataclass(frozen=True, eq=False)
class Rows:
    """One rank's rows of one value."""

    values: Tensor  # [rows, ...]
    tags: Tensor  # [rows, 4]
    token_axis: int = 1  # where the module itself has its tokens: 2 for [batch, heads, tokens, head_dim]

    def as_batch(self, batch: int, tokens: int) -> tuple[Tensor, Tensor | None]:
        """Each request put back together, [batch, tokens, ...], and which of those places have a row (None: all)."""
        batch, latest = _rows_by_place(self.tags, batch, tokens)
        values, present = self.values, None
        if latest is not None:
            values = values[latest]
            values[latest < 0] = 0
            present = (latest >= 0).view(batch, tokens)
        return values.unflatten(0, (batch, tokens)).movedim(1, self.token_axis), present


def _fits(shape: Size, axis: int, batch: int, tokens: int) -> bool:
    if len(shape) <= axis + 1:
        return False
    if axis == FLAT:
        return shape[0] == batch * tokens
    return shape[0] in (1, batch) and shape[axis] == tokens


def token_axis(shapes: list[Size], batch: int, step_lengths: list[int]) -> int | None:
    """The axis that has each step's number of tokens while the others stay the same, if there is one."""
    for axis in _AXES:
        other_axes = {(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}
        steps = zip(shapes, step_lengths, strict=True)
        if len(other_axes) == 1 and all(_fits(shape, axis, batch, tokens) for shape, tokens in steps):
            return axis
    return None


def tokens_second(tensor: Tensor, axis: int, batch: int) -> Tensor:
    """[batch, tokens, ...]"""
    return tensor.unflatten(0, (batch, -1)) if axis == FLAT else tensor.movedim(axis, 1)


def by_token(tensor: Tensor, batch: int, tokens: int) -> Tensor | None:
    """[batch, tokens, width], or None for a tensor that has no row for each token."""
    axis = token_axis([tensor.shape], batch, [tokens])
    return None if axis is None else tokens_second(tensor, axis, batch).flatten(2)
