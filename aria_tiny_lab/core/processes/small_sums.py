"""A quicker all-reduce for the small tensors of decoding, on a CPU.

gloo's own all-reduce passes pieces round a ring, in 2 x (ranks - 1) rounds. Where ranks share cores, every round waits
for every rank to get its turn. A gather to the first rank and a broadcast from it take two rounds at any size. Both
are gloo's real collectives, and every rank still gets the same bits.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Above this many values, the time goes into moving them, and a ring shares that work better.
SMALL = 2**15
_gloos_own = dist.all_reduce


def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    """As `torch.distributed.all_reduce`, which takes every call but a small sum on a CPU."""
    is_small_sum = op == dist.ReduceOp.SUM and tensor.numel() <= SMALL
    if not (is_small_sum and tensor.is_cpu and tensor.is_contiguous() and not async_op):
        return _gloos_own(tensor, op, group, async_op)
    parts = None
    if dist.get_rank(group) == 0:
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    first = dist.get_global_rank(group or dist.group.WORLD, 0)  # type: ignore[arg-type]
    dist.gather(tensor, parts, first, group)
    if parts:
        tensor.copy_(functools.reduce(torch.add, parts))
    dist.broadcast(tensor, first, group)
    return None
