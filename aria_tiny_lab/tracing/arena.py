"""Room for a trace's large tensors. Most of what a copy costs is its page faults, and huge pages have far fewer."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_LARGE, _BLOCK = 2**19, 2**26  # bytes


class Arena:
    """A block is freed when the last tensor in it is."""

    def __init__(self) -> None:
        self.block: mmap.mmap | bytes = b""
        self.used = 0

    def copy(self, tensor: Tensor) -> Tensor:
        """A contiguous copy in main memory."""
        if tensor.nbytes < _LARGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if self.used + tensor.nbytes > len(self.block):
            self.block, self.used = mmap.mmap(-1, max(tensor.nbytes, _BLOCK), mmap.MAP_PRIVATE), 0
            with suppress(OSError):  # a kernel with no huge pages
                self.block.madvise(mmap.MADV_HUGEPAGE)
        room = torch.frombuffer(self.block, dtype=tensor.dtype, count=tensor.numel(), offset=self.used)
        self.used += -(-tensor.nbytes // 64) * 64
        return room.view(tensor.shape).copy_(tensor.detach())
