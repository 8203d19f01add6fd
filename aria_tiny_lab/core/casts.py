"""Casts from float32 to bfloat16, done on the bits so that every device gives the same answer.

A bfloat16 is the upper half of a float32. A cast only has to decide what the lower half does to the upper.
"""

from enum import StrEnum

import numpy as np
import torch
from torch import Tensor


class Rounding(StrEnum):
    NEAREST_EVEN = "nearest-even"
    TRUNCATE = "truncate"


def to_bfloat16(x: Tensor, rounding: Rounding = Rounding.NEAREST_EVEN) -> Tensor:
    x = x.float()
    bits = x.view(torch.int32)
    if rounding == Rounding.NEAREST_EVEN:
        bits = bits + 0x7FFF + ((bits >> 16) & 1)  # carries into the upper half past the midpoint, or on an odd tie
    upper = (bits >> 16).to(torch.int16).view(torch.bfloat16)
    return upper.masked_fill(x.isnan(), torch.nan)  # a NaN with its payload in the lower half would become infinite


def ulp(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The distance between neighbouring values of `dtype` at the magnitude of `x`."""
    info = torch.finfo(dtype)
    magnitude = x.to(torch.promote_types(x.dtype, torch.float32)).abs().clamp_min(info.tiny)
    return magnitude / torch.frexp(magnitude).mantissa * (info.eps / 2)


def mantissa_bits(values: Tensor) -> int:
    """How many of float32's 23 any of the values uses."""
    words = values.float().cpu().contiguous().view(torch.int32).numpy()
    used = int(np.bitwise_or.reduce(words, axis=None)) | 1 << 23
    return 24 - (used & -used).bit_length()
