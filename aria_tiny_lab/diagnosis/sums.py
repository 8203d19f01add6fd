"""What a module would give if it kept the running total of its sums in 16 bits. Rounding is repeatable."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from aria_tiny_lab.dtypes import dtype_name

TOKENS, OUTPUTS = 16, 32  # a corner of the output is enough to recognise the error
_BLOCKS = (1, 2, 4, 8, 16, 32, 64)  # terms that a kernel may add up exactly, before it adds them to the total


def coarse_sums(terms: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The sum over the last axis, in each usual order and 16-bit dtype, with that dtype's name."""
    for dtype, block in itertools.product((torch.bfloat16, torch.float16), _BLOCKS):
        partial_sums = F.pad(terms, (0, -terms.shape[-1] % block)).unflatten(-1, (-1, block)).sum(-1).to(dtype)
        total = torch.zeros_like(partial_sums[..., 0])
        for partial_sum in partial_sums.unbind(-1):
            total += partial_sum
        yield dtype_name(dtype), total.to(terms.dtype)
