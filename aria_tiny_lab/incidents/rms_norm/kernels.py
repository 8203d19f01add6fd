"""One rms_norm interface, plain and fused-add, over emulated, interpreted and real kernels.

A kernel that is asked for by name never falls back to another.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from aria_tiny_lab.core.casts import Rounding
from aria_tiny_lab.core.devices import gpu_count, rocm_architecture
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.versions import has_aiter
from aria_tiny_lab.incidents.rms_norm.machine_code import vllm_norm
from aria_tiny_lab.incidents.rms_norm.machine_code.aiter_norm import AiterNorm
from aria_tiny_lab.incidents.rms_norm.norm_arithmetic import NATIVE, TRANSFORMERS, Accumulation, Arithmetic, Plain

MI300 = Arithmetic(Rounding.TRUNCATE, normalises_rounded_sum=False)

# Rival hypotheses about what AITER does on an MI300.
RIVALS = {
    "bfloat16 sum, in sequence": Arithmetic(accumulation=Accumulation.SEQUENCE),
    "bfloat16 sum, in a tree": Arithmetic(accumulation=Accumulation.TREE),
    "rounded variance": Arithmetic(rounds_variance=True),
    "rounded reciprocal": Arithmetic(rounds_reciprocal=True),
    "truncating cast": MI300,
}

Fused = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
Launch = Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]  # plain when it gets no residual

PUBLISHED_WIDTH = 1024  # tiny-mixtral's


@dataclass(frozen=True)
class Kernel:
    """Takes bfloat16 tensors of shape [..., width] on any device, leaves them unchanged, and answers there."""

    name: str
    about: str
    plain: Plain
    fused: Fused
    real: bool = False  # is it a kernel's own code, and not our account of its arithmetic?
    device: str | None = None  # where it must run; None is wherever the tensors are
    interpreted: bool = False  # does that code run on a software machine, and not on a GPU?
    native: str = "native"  # the kernel that its drift is measured against

    @property
    def origin(self) -> str:
        if self.interpreted:
            return "interpreted"
        return "real" if self.real else "emulated"

    @property
    def label(self) -> str:
        """The word for a figure that this kernel gave: measured, interpreted or emulated."""
        return "measured" if self.origin == "real" else self.origin

    def prepare(self, width: int) -> None:
        """Fetch and compile now whatever this width needs, or raise the LabError that a call would."""
        row = torch.ones(1, width, dtype=torch.bfloat16)
        self(row, row[0], 1e-5)

    def __call__(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.plain(self._rows(x), self._rows(weight)[0], eps)
        return out.to(x.device).view(x.shape)

    def fused_add(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Returns norm(x + residual) and x + residual."""
        out, total = self.fused(self._rows(x), self._rows(residual), self._rows(weight)[0], eps)
        return out.to(x.device).view(x.shape), total.to(x.device).view(x.shape)

    def _rows(self, x: Tensor) -> Tensor:
        if x.dtype != torch.bfloat16:
            raise LabError(f"The {self.name} kernel takes bfloat16 tensors, not {x.dtype}.")
        return x.detach().to(self.device or x.device).reshape(-1, x.shape[-1]).contiguous()


def emulate(name: str, hypothesis: Arithmetic, about: str = "") -> Kernel:
    return Kernel(name, about or name, hypothesis, hypothesis.fused_add)


def _reference() -> Kernel:
    def plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x.float() * NATIVE.reciprocal_rms(x.float(), eps) * weight.float()

    def fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x.float() + residual.float()
        return plain(total, weight, eps), total

    return Kernel("reference", "float32 throughout, with no cast at the end", plain, fused)


def _aiter() -> Kernel:
    if not (rocm_architecture() and has_aiter()):
        raise LabError(
            "The aiter kernel needs a ROCm GPU and AITER (build it from github.com/ROCm/aiter). "
            "With no GPU, aiter-gfx942 interprets its machine code."
        )
    from aiter import rms_norm, rmsnorm2d_fwd_with_add

    def fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, total = torch.empty_like(x), torch.empty_like(residual)
        rmsnorm2d_fwd_with_add(out, x, residual, total, weight, eps)
        return out, total

    return Kernel("aiter", "AITER's own kernel", rms_norm, fused, real=True, device="cuda")


def _vllm() -> Kernel:
    if not (gpu_count() and find_spec("vllm")):
        raise LabError("The vllm kernel needs a CUDA or ROCm GPU and vLLM. With no GPU, vllm-gfx942 interprets it.")
    from vllm import _custom_ops as ops

    def plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        ops.rms_norm(out, x, weight, eps)
        return out

    def fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, total = x.clone(), residual.clone()  # vLLM's kernel works in place
        ops.fused_add_rms_norm(out, total, weight, eps)
        return out, total

    return Kernel("vllm", "vLLM's own compiled kernel", plain, fused, real=True, device="cuda")


def _without_residual(launch: Launch) -> Plain:
    return lambda x, weight, eps: launch(x, None, weight, eps)[0]


def _require_triton(name: str) -> None:
    if not find_spec("triton"):
        raise LabError(f"The {name} kernel needs Triton, which comes with torch on Linux (make book LIGHT=0).")


def _triton(name: str, rounding: Rounding) -> Kernel:
    _require_triton(name)
    from aria_tiny_lab.incidents.rms_norm.triton_kernel import launcher

    device = "cuda" if gpu_count() else "cpu"
    on_cpu = device == "cpu"
    launch = launcher(rounding, interpret=on_cpu)
    about = f"our Triton kernel, {rounding} cast, " + ("in Triton's interpreter" if on_cpu else "compiled")
    return Kernel(name, about, _without_residual(launch), launch, real=True, device=device, interpreted=on_cpu)


def from_machine_code(name: str, about: str, launch: Launch) -> Kernel:
    """A kernel that runs in our interpreter. Its drift is measured against vLLM's, which runs there too."""
    plain = _without_residual(launch)
    return Kernel(name, about, plain, launch, real=True, device="cpu", interpreted=True, native="vllm-gfx942")


@cache  # so that its assembly is read once
def _aiter_machine_code(name: str, about: str) -> Kernel:
    return from_machine_code(name, f"AITER's source, compiled for {about}", AiterNorm(name))


def _vllm_machine_code() -> Kernel:
    about = "vLLM 0.24.0's native kernel, compiled for an MI300"
    return Kernel("vllm-gfx942", about, vllm_norm.plain, vllm_norm.fused, real=True, device="cpu", interpreted=True)


def _triton_machine_code(name: str, rounding: Rounding) -> Kernel:
    _require_triton(name)
    from aria_tiny_lab.incidents.rms_norm.machine_code.triton_norm import run

    return from_machine_code(name, f"our Triton kernel, {rounding} cast, compiled for an MI300", partial(run, rounding))


_MAKERS: dict[str, Callable[[], Kernel]] = {
    "reference": _reference,
    "native": lambda: emulate("native", NATIVE, "float32 inside, one cast to nearest even"),
    "transformers": lambda: emulate("transformers", TRANSFORMERS, "two casts to nearest even"),
    "truncate": lambda: emulate("truncate", MI300, "AITER on an MI300: one truncating cast"),
    "aiter": _aiter,
    "aiter-gfx942": lambda: _aiter_machine_code("aiter-gfx942", "an MI300"),
    "aiter-gfx942-nearest": lambda: _aiter_machine_code("aiter-gfx942-nearest", "an MI300, told to round to nearest"),
    "aiter-gfx950": lambda: _aiter_machine_code("aiter-gfx950", "an MI350"),
    "vllm": _vllm,
    "vllm-gfx942": _vllm_machine_code,
    "triton": lambda: _triton("triton", Rounding.NEAREST_EVEN),
    "triton-truncate": lambda: _triton("triton-truncate", Rounding.TRUNCATE),
    "triton-gfx942": lambda: _triton_machine_code("triton-gfx942", Rounding.NEAREST_EVEN),
    "triton-truncate-gfx942": lambda: _triton_machine_code("triton-truncate-gfx942", Rounding.TRUNCATE),
}
KERNELS = tuple(_MAKERS)
MACHINE_CODE = tuple(name for name in KERNELS if "-gfx" in name)  # those that are compiled at their first call


def get_kernel(name: str) -> Kernel:
    """That kernel and no other. One that is built from source fetches and compiles at its first call."""
    if not isinstance(name, str) or name not in _MAKERS:
        raise LabError(f"Unknown kernel {name!r}. Use one of {', '.join(KERNELS)}.")
    try:
        return _MAKERS[name]()
    except (ImportError, OSError, RuntimeError) as error:
        raise LabError(f"The {name} kernel is installed but does not load: {one_line(error)}") from error


def find_kernel(name: str) -> Kernel | None:
    """The kernel if this machine can run it, for callers that say which one they used."""
    try:
        kernel = get_kernel(name)
        if name in MACHINE_CODE:
            kernel.prepare(PUBLISHED_WIDTH)
    except LabError:
        if name not in _MAKERS:
            raise
        return None
    return kernel


def interpreted_aiter(width: int = PUBLISHED_WIDTH) -> Kernel:
    """`aiter-gfx942`, with it and its native side built. A light set-up is never made to fetch a compiler unasked."""
    if not find_spec("triton"):
        raise LabError("This is a light set-up, with no Triton, so no compiler is fetched. LIGHT=0 changes that.")
    kernel = get_kernel("aiter-gfx942")
    kernel.prepare(width)
    get_kernel(kernel.native).prepare(width)
    return kernel


def interpreted_or_emulated(width: int = PUBLISHED_WIDTH) -> Kernel:
    """AITER's machine code if it can be built here. Otherwise the emulation, whose `about` then says why."""
    try:
        return interpreted_aiter(width)
    except LabError as error:
        about = f"an emulation of AITER on an MI300, which stands in for aiter-gfx942. {error}"
        return replace(get_kernel("truncate"), about=about.rstrip(".").replace(str(Path.home()), "~"))


def default_kernel(width: int = PUBLISHED_WIDTH) -> Kernel:
    """The nearest thing to AITER here: itself on an AMD GPU, else its machine code, else the emulation."""
    return find_kernel("aiter") or interpreted_or_emulated(width)
