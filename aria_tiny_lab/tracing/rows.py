"""What a trace is made of. A row is one token at one site, tagged with its request, position, step and rank.

A flat batch, a chunked prefill and a hit in the prefix cache are all just rows, present or absent.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

REQUEST, POSITION, STEP, RANK = range(4)  # the columns of a table of tags
EVERY_REQUEST = -1  # the request of a row that the whole batch shares, such as a rotary angle


class Key(NamedTuple):
    """One value of one call at a site. Calls under a label are numbered within each step."""

    label: str
    call: int
    part: str  # "in", or "out0"; further ones are "in1" and "out1"


LOGITS = Key("logits", 0, "out0")


def input_part(index: int) -> str:
    return f"in{index or ''}"


@dataclass(frozen=True)
class Request:
    """Its tokens are a row of the trace's `input_ids`."""

    prompt_length: int
    workload: str = ""
    sampled: list[int] = field(default_factory=list)  # what an engine chose greedily; the last was never fed back
    allowed_tokens: list[int] | None = None  # those that it could choose from, if not all
    reused_blocks: int = 0  # cache blocks and state slots that it took over from another request
    adapter: str | None = None  # one of the trace's `adapters`
    has_image: bool = False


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
