"""vLLM's native rms_norm, built for gfx942 from its source archive and launched as `layernorm_kernels.cu` does.

Two things in it are stand-ins of ours, because pip has no ROCm: hipCUB's sum over a block, and HIP's bfloat16 type.
"""

import math
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from aria_tiny_lab.incidents.rms_norm.machine_code import downloads
from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import Program, read_program
from aria_tiny_lab.incidents.rms_norm.machine_code.compiler import assembly_of
from aria_tiny_lab.incidents.rms_norm.machine_code.interpreter import Grid, launch
from aria_tiny_lab.incidents.rms_norm.machine_code.memory import Memory
from aria_tiny_lab.incidents.rms_norm.machine_code.tensors import (
    float32,
    int32,
    int64,
    pointer_to,
    shape_of,
    unwritten_like,
)

_FLAGS = ("--offload-arch=gfx942", "-DUSE_ROCM", "-DNDEBUG")
_WIDEST_LOAD = 8  # bfloat16 values that a thread reads at once
_MANY_ROWS = 256  # from here on, vLLM uses smaller blocks

# `VEC` is how many values a thread reads at once. The fused kernel's 0 means one at a time.
_PLAIN = "template __global__ void vllm::rms_norm_kernel<B, VEC, 2, true>(B*, const B*, N, N, N, N, N, const B*, TAIL);"
_FUSED = "template __global__ void vllm::fused_add_rms_norm_kernel<B, VEC, true>(B*, N, B*, const B*, TAIL);"
_SOURCE = "\n".join(
    [
        "#include <hip/hip_runtime.h>",
        "#include <torch/all.h>",
        '#include "type_convert.cuh"',
        '#include "cub_helpers.h"',
        '#include "quantization/vectorization_utils.cuh"',
        f'#include "{downloads.VLLM_KERNELS}"',
        "using B = c10::BFloat16;",
        "using N = int64_t;",
        "#define TAIL float, int, int",
        *(_PLAIN.replace("VEC", size) for size in "1248"),
        *(_FUSED.replace("VEC", size) for size in "08"),
    ]
)


def _includes() -> list[Path]:
    source = downloads.vllm_source()
    return [source / "libtorch_stable", source, Path(torch.__file__).parent / "include"]


@cache
def _program(kernel: str, vector_size: int) -> Program:
    listing = assembly_of("vllm-gfx942", _SOURCE, _FLAGS, _includes, [downloads.VLLM.key, str(torch.__version__)])
    return read_program(listing, f"{kernel}IN3c108BFloat16ELi{vector_size}E")  # as C++ spells the instance's name


def _most_threads(rows: int) -> int:
    return 1024 if rows < _MANY_ROWS else 256


def plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = shape_of(x, None, weight)
    memory, out = Memory(), unwritten_like(x)
    arguments = [
        pointer_to(out, memory),
        pointer_to(x, memory),
        int64(width),  # the input's stride
        *[int64(0)] * 4,  # strides and sizes of axes that a matrix does not have
        pointer_to(weight, memory),
        float32(eps),
        int32(rows),
        int32(width),
    ]
    vector_size = math.gcd(_WIDEST_LOAD, width)
    grid = Grid(blocks=rows, threads=min(width // vector_size, _most_threads(rows)))
    launch(_program("15rms_norm_kernel", vector_size), memory, arguments, grid)
    return out


def fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = shape_of(x, residual, weight)
    memory, out, total = Memory(), x.clone(), residual.clone()  # the kernel works in place
    arguments = [
        pointer_to(out, memory),
        int64(width),  # the input's stride
        pointer_to(total, memory),
        pointer_to(weight, memory),
        float32(eps),
        int32(rows),
        int32(width),
    ]
    vector_size = _WIDEST_LOAD if width % _WIDEST_LOAD == 0 else 0
    grid = Grid(blocks=rows, threads=min(width, _most_threads(rows)))
    launch(_program("fused_add_rms_norm_kernel", vector_size), memory, arguments, grid)
    return out, total
