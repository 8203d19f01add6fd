"""A quicker all-reduce for small tensors, such as those of decoding, on a CPU.

gloo's own all-reduce passes pieces round a ring, in 2 x (ranks - 1) rounds of messages. Where ranks share cores, every
round waits for every rank to get its turn. Here each rank sends its tensor to the first rank, which sends back the
sum. That takes two rounds at any size. The messages are gloo's own, and every rank still gets the same bits.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Above this many values, the time goes into moving them, and a ring shares that work better.
SMALL = 2**19
_gloos_own = dist.all_reduce


def _wait_for(messages: Iterable[Any]) -> None:
    for message in messages:
        message.wait()


def _add_up(tensor: Tensor, group: Any) -> None:
    """The first rank's part. It adds in the order of the ranks, whichever message arrives first."""
    parts = {rank: torch.empty_like(tensor) for rank in range(1, dist.get_world_size(group))}
    _wait_for([dist.irecv(part, group=group, group_src=rank) for rank, part in parts.items()])
    for part in parts.values():
        tensor += part
    _wait_for([dist.isend(tensor, group=group, group_dst=rank) for rank in parts])


def _hand_in(tensor: Tensor, group: Any) -> None:
    """Every other rank's part. The sum can take the tensor's place, since it comes only after the tensor has gone."""
    _wait_for([dist.isend(tensor, group=group, group_dst=0), dist.irecv(tensor, group=group, group_src=0)])


def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    """As `torch.distributed.all_reduce`, which takes every call but a small sum on a CPU."""
    is_small_sum = op == dist.ReduceOp.SUM and tensor.numel() <= SMALL
    if not (is_small_sum and tensor.is_cpu and tensor.is_contiguous() and not async_op):
        return _gloos_own(tensor, op, group, async_op)
    if dist.get_rank(group) == 0:
        _add_up(tensor, group)
    else:
        _hand_in(tensor, group)
    return None
