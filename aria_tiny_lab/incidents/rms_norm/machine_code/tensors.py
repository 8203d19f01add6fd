"""What the three launchers share: checking a call, and handing torch's tensors to the interpreter."""

import struct

import torch
from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.incidents.rms_norm.machine_code.memory import Memory

WIDEST = 8192  # above this, later releases of AITER switch to another kernel than the one that is built here
_MOST_ELEMENTS = 2**30  # the kernels count bytes in signed 32-bit integers


def require_width(width: int) -> None:
    if not 1 <= width <= WIDEST:
        raise LabError(
            f"The interpreted kernels take widths from 1 to {WIDEST}, not {width}. "
            "The truncate and native kernels emulate them at any width."
        )


def shape_of(x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[int, int]:
    """The rows and the width of a call. A kernel is given only pointers, so it could not notice a wrong shape."""
    rows, width = x.shape
    require_width(width)
    if weight.shape != (width,) or (residual is not None and residual.shape != x.shape):
        raise LabError(f"For an input of shape {list(x.shape)}, the weight must be [{width}] and the residual like it.")
    if x.numel() >= _MOST_ELEMENTS:
        raise LabError(f"The interpreted kernels take fewer than {_MOST_ELEMENTS:,} values in one call.")
    return rows, width


def pointer_to(tensor: Tensor, memory: Memory) -> bytes:
    """Put a contiguous bfloat16 tensor into the GPU's memory. What the kernel stores there appears in the tensor."""
    return int64(memory.add(tensor.view(torch.int16).numpy()))


def unwritten_like(x: Tensor) -> Tensor:
    """An output full of NaNs, so that an element which the kernel misses cannot pass for a result."""
    return torch.full_like(x, torch.nan)


def int32(value: int) -> bytes:
    return struct.pack("<i", value)


def int64(value: int) -> bytes:
    return struct.pack("<q", value)


def float32(value: float) -> bytes:
    return struct.pack("<f", value)


NULL = int64(0)
