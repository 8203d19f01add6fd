"""RMSNorm in Triton, plain and fused, with a selectable cast: compiled on a GPU, interpreted on a CPU.

The casts work on the bits, because the interpreter's own `.to(tl.bfloat16)` truncates where compiled code rounds.
The kernel calls no other jitted function (`tl.sum` is one), since those are fixed as compiled or interpreted when
Triton is imported. That lets one process do both.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from aria_tiny_lab.core.casts import Rounding

_ADD = tl.standard._sum_combine


def rms_norm_row(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total_ptr: tl.tensor,
    width: int,
    eps: float,
    BLOCK: tl.constexpr,
    FUSED: tl.constexpr,
    CAST: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if FUSED:
        x += tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)
    variance = tl.div_rn(tl.reduce(x * x, 0, _ADD), width * 1.0)
    reciprocal = tl.div_rn(1.0, tl.sqrt_rn(variance + eps))
    out = x * reciprocal * tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)

    for which in tl.static_range(2 if FUSED else 1):  # the output, then the residual
        value = x if which else out
        if CAST == "compiler":
            result = value.to(tl.bfloat16)
        else:
            bits = value.to(tl.uint32, bitcast=True)
            if CAST == "nearest-even":
                bits = tl.where(value == value, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
            result = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        tl.store((total_ptr if which else out_ptr) + at, result, inside)


def launcher(
    rounding: Rounding, interpret: bool
) -> Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]:
    kernel = InterpretedFunction(rms_norm_row) if interpret else triton.JITFunction(rms_norm_row)

    def launch(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        out, total = torch.empty_like(x), torch.empty_like(x)
        options = {"BLOCK": triton.next_power_of_2(width), "FUSED": residual is not None, "CAST": rounding.value}
        kernel[(rows,)](x, x if residual is None else residual, weight, out, total, width, eps, **options)
        return out, total

    return launch


def compile_for_amd(cast: str, architecture: str, block: int, fused: bool, waves: int) -> Any:
    """Triton's compiled kernel for an AMD GPU. Compiling needs no GPU.

    `cast` is a Rounding, or "compiler" for whatever the compiler makes of a cast to nearest even.
    """
    constants = {"BLOCK": block, "FUSED": fused, "CAST": str(cast)}
    signature = dict.fromkeys(("x_ptr", "residual_ptr", "weight_ptr", "out_ptr", "total_ptr"), "*bf16")
    signature |= {"width": "i32", "eps": "fp32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(triton.JITFunction(rms_norm_row), signature, constants)
    return triton.compile(source, target=GPUTarget("hip", architecture, 64), options={"num_warps": waves})


def amd_assembly(cast: str, architecture: str) -> list[str]:
    """The plain kernel's instructions for an AMD GPU, one element a thread."""
    listing = compile_for_amd(cast, architecture, block=64, fused=False, waves=1).asm["amdgcn"]
    return re.findall(r"^\s+((?:v|s|global|buffer|ds)_[^;\n]*?)\s*(?:;.*)?$", listing, re.MULTILINE)
