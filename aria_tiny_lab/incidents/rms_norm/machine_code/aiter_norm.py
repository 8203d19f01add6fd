"""AITER's rms_norm, which is Composable Kernel's `rmsnorm2d`, built from AITER's wheel and launched as AITER does.

The kernel is a C++ template. An *instance* of it fixes how a row is shared out among threads, and AITER's *dispatcher*
is a long chain of `if`s that picks an instance by the width. We read that chain, and compile what it picks.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.incidents.rms_norm.machine_code import downloads
from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import Program, read_program
from aria_tiny_lab.incidents.rms_norm.machine_code.compiler import assembly_of
from aria_tiny_lab.incidents.rms_norm.machine_code.interpreter import Grid, Watcher, launch
from aria_tiny_lab.incidents.rms_norm.machine_code.memory import Memory
from aria_tiny_lab.incidents.rms_norm.machine_code.tensors import (
    NULL,
    float32,
    int32,
    pointer_to,
    require_width,
    shape_of,
    unwritten_like,
)

# Those of aiter/jit/core.py that affect the code, less two: only AMD's fork of LLVM has -amdgpu-coerce-illegal-types,
# and -amdgpu-early-inline-all changes when functions are inlined, which the last flag here demands anyway.
_AITER_FLAGS = (
    "-D__HIP_PLATFORM_HCC__=1",
    "-fgpu-flush-denormals-to-zero",
    "-fno-offload-uniform-block",
    "-mllvm=--amdgpu-kernarg-preload-count=16",
    "-mllvm=--lsr-drop-solution=1",
    "-mllvm=-enable-post-misched=0",
    "-mllvm=-amdgpu-function-calls=false",
)

# The only wheel of AITER that pip can get is older than the incident. Under HIP 7 it leaves the cast to the compiler,
# which rounds to nearest. composable_kernel#3215 then confined that to gfx950, and gave gfx942 back Composable Kernel's
# own cast. This flag makes the same choice.
_OWN_CAST = "-DCK_TILE_USE_LLVM_BUILTIN_BF16=0"
_TRUNCATE, _NEAREST = "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=2", "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=0"
BUILDS = {
    "aiter-gfx942": ("--offload-arch=gfx942", _OWN_CAST, _TRUNCATE),
    "aiter-gfx942-nearest": ("--offload-arch=gfx942", _OWN_CAST, _NEAREST),
    "aiter-gfx950": ("--offload-arch=gfx950", _TRUNCATE),  # AITER asks for truncation here too, and is not heard
}

_BFLOAT16_BRANCH = 't.prec_i == "bf16" && t.prec_o == "bf16"'
_WIDTH_LIMIT = re.compile(r"if \(a\.n <= (\d+)\)")
_CHOICE = re.compile(
    r"\(a\.n % (\d+) == 0\) && \(t\.fused_add == ([01])\) && \(t\.fused_quant == 0\) && "
    r"\(t\.use_model_sensitive_rmsnorm == 0\) \)\s+r=rmsnorm2d_fwd_<traits_<(.*?)>>"
)
_NO_STRIDE = -1


@dataclass(frozen=True)
class Instance:
    """The template's arguments: five types, and then five numbers that lay the threads out over the rows."""

    arguments: tuple[str, ...]

    def grid(self, rows: int) -> Grid:
        row_repeats, _, threads_down, threads_across, _ = map(int, self.arguments[5:10])
        rows_per_block = row_repeats * threads_down
        return Grid(blocks=-(-rows // rows_per_block), threads=threads_down * threads_across)

    @property
    def source(self) -> str:
        return f"template float rmsnorm2d_fwd_<traits_<{', '.join(self.arguments)}>>(const S&, A);"


def pick_instance(dispatcher: str, width: int, fused: bool) -> Instance:
    """Follow the dispatcher's C++: the first limit that the width is under, then the first divisor that fits."""
    branch = dispatcher.partition(_BFLOAT16_BRANCH)[2].partition("t.prec_i ==")[0]
    _, *parts = _WIDTH_LIMIT.split(branch)
    for limit, choices in zip(parts[0::2], parts[1::2], strict=True):
        if width > int(limit):
            continue
        for divisor, fused_add, arguments in _CHOICE.findall(choices):
            if width % int(divisor) == 0 and int(fused_add) == fused:
                return Instance(tuple(each.strip() for each in arguments.split(",")))
    raise LabError(f"AITER's dispatcher has no one-pass kernel for a width of {width}.")


@cache
def instance_for(width: int, fused: bool) -> Instance:
    require_width(width)
    return pick_instance((downloads.aiter_source() / downloads.DISPATCHER).read_text("utf-8"), width, fused)


def _includes() -> list[Path]:
    root = downloads.aiter_source()
    return [root, root / downloads.CK_HEADERS, root / downloads.CK_NORM]


def listing(build: str, width: int) -> str:
    """The assembly of the plain and the fused kernel for a width. The first call compiles it, in about ten seconds."""
    instances = [instance_for(width, fused).source for fused in (False, True)]
    source = "\n".join([f'#include "{downloads.INSTANCE_HEADER}"', *instances])
    return assembly_of(build, source, (*BUILDS[build], *_AITER_FLAGS), _includes, [downloads.AITER.key])


class AiterNorm:
    """One of `BUILDS`. `edit` may rewrite the assembly's text before it runs, and `watch` sees every instruction."""

    def __init__(self, build: str, edit: Callable[[str], str] = str, watch: Watcher | None = None) -> None:
        self.build, self.edit, self.watch = build, edit, watch
        self._programs: dict[Instance, Program] = {}

    def program(self, width: int, fused: bool) -> Program:
        instance = instance_for(width, fused)
        if instance not in self._programs:
            text = self.edit(listing(self.build, width))
            self._programs[instance] = read_program(text, f"FusedAddEnumE{int(fused)}")
        return self._programs[instance]

    def __call__(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The arguments are one struct, filled as in AITER's `rmsnorm_ck_kernels.cu`."""
        rows, width = shape_of(x, residual, weight)
        fused = residual is not None
        memory, out, total = Memory(), unwritten_like(x), unwritten_like(x)
        residual_stride = width if fused else _NO_STRIDE
        fields = [
            pointer_to(x, memory),
            NULL if residual is None else pointer_to(residual, memory),
            NULL,  # a scale for quantisation
            pointer_to(weight, memory),
            pointer_to(out, memory),
            pointer_to(total, memory) if fused else NULL,
            NULL * 3,  # outputs that vLLM does not ask for
            float32(eps),
            *map(int32, (rows, width)),
            *map(int32, (width, residual_stride)),  # the inputs' strides
            *map(int32, (width, residual_stride)),  # the outputs'
            int32(0),  # padding
        ]
        grid = instance_for(width, fused).grid(rows)
        launch(self.program(width, fused), memory, [b"".join(fields)], grid, self.watch)
        return out, total
