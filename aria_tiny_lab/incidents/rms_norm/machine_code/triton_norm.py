"""Our own Triton kernel, compiled by Triton for gfx942 and launched as Triton's driver does."""

from functools import cache

import triton
from torch import Tensor

from aria_tiny_lab.core.casts import Rounding
from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import Program, read_program
from aria_tiny_lab.incidents.rms_norm.machine_code.interpreter import Grid, launch
from aria_tiny_lab.incidents.rms_norm.machine_code.memory import Memory
from aria_tiny_lab.incidents.rms_norm.machine_code.tensors import (
    NULL,
    float32,
    int32,
    pointer_to,
    shape_of,
    unwritten_like,
)
from aria_tiny_lab.incidents.rms_norm.machine_code.waves import LANES
from aria_tiny_lab.incidents.rms_norm.triton_kernel import compile_for_amd

_WAVES = 4  # in a block, which is Triton's default


@cache
def _compiled(rounding: Rounding, block: int, fused: bool) -> tuple[Program, int]:
    """The kernel, and the bytes of shared memory that it must be launched with."""
    compiled = compile_for_amd(rounding, "gfx942", block, fused, _WAVES)
    return read_program(compiled.asm["amdgcn"], "rms_norm_row"), compiled.metadata.shared


def run(rounding: Rounding, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = shape_of(x, residual, weight)
    program, shared_bytes = _compiled(rounding, triton.next_power_of_2(width), residual is not None)
    memory, out, total = Memory(), unwritten_like(x), unwritten_like(x)
    tensors = (x, x if residual is None else residual, weight, out, total)
    arguments = [*(pointer_to(each, memory) for each in tensors), int32(width), float32(eps)]
    arguments += [NULL, NULL]  # Triton adds two pointers to scratch memory, which this kernel does not use
    launch(program, memory, arguments, Grid(rows, _WAVES * LANES, shared_bytes))
    return out, total
