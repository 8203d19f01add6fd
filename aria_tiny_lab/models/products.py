"""bfloat16 matrix products at float32's speed, for CPUs that have no instructions for them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Float32Products(TorchFunctionMode):
    """Inside it, a bfloat16 F.linear on a CPU is summed in float32 and rounded once, just as a bfloat16 kernel does.

    It keeps a float32 copy of each weight that it meets, so weights must not change while it lives.
    """

    def __init__(self) -> None:
        super().__init__()
        self.wide: dict[tuple[int, torch.Size], tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or not (args[0].is_cpu and args[1].dtype == torch.bfloat16):
            return func(*args, **(kwargs or {}))
        x, weight, bias = args[0], args[1], args[2] if args[2:] else None
        if (key := (weight.data_ptr(), weight.shape)) not in self.wide:
            self.wide[key] = weight, weight.float()  # holding the original keeps its address from being reused
        return F.linear(x.float(), self.wide[key][1], None if bias is None else bias.float()).bfloat16()
