"""16-bit matrix products at float32's speed, for CPUs that have no instructions for them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FEW_ROWS = 32  # up to here MKL is twice as fast with the weight on the left


class Float32Products(TorchFunctionMode):
    """Inside it, a 16-bit F.linear on a CPU is summed in float32 and rounded once, just as a 16-bit kernel does.

    With `keep` it holds on to a float32 copy of each weight that it meets, so weights must not change while it lives.
    """

    def __init__(self, keep: bool = True) -> None:
        super().__init__()
        self.keep = keep
        self.wide: dict[tuple[int, torch.Size], tuple[Tensor, Tensor]] = {}

    def _widened(self, weight: Tensor) -> Tensor:
        if not self.keep:
            return weight.float()
        if (key := (weight.data_ptr(), weight.shape)) not in self.wide:
            self.wide[key] = weight, weight.float()  # holding the original keeps its address from being reused
        return self.wide[key][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or not (args[0].is_cpu and args[1].dtype.itemsize == 2):
            return func(*args, **(kwargs or {}))
        x, weight, bias = args[0], self._widened(args[1]), args[2] if args[2:] else None
        rows = x.reshape(-1, x.shape[-1]).float()
        out = (weight @ rows.T).T.contiguous() if len(rows) <= _FEW_ROWS else rows @ weight.T
        return (out if bias is None else out + bias).to(args[1].dtype).view(*x.shape[:-1], len(weight))
