"""One rms_norm interface, plain and fused-add, over emulated and real kernels. Nothing falls back silently."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from aria_tiny_lab.devices import gpu_count, rocm_architecture
from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.kernels.casts import Rounding
from aria_tiny_lab.kernels.norm_arithmetic import NATIVE, TRANSFORMERS, Accumulation, Arithmetic, Plain
from aria_tiny_lab.versions import has_aiter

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


@dataclass(frozen=True)
class Kernel:
    """Takes bfloat16 tensors of shape [..., width] on any device, leaves them unchanged, and answers there."""

    name: str
    about: str
    plain: Plain
    fused: Fused
    real: bool = False
    device: str | None = None  # where it must run; None is wherever the tensors are

    @property
    def origin(self) -> str:
        return "real" if self.real else "emulated"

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
            "The truncate kernel emulates it anywhere."
        )
    from aiter import rms_norm, rmsnorm2d_fwd_with_add

    def fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, total = torch.empty_like(x), torch.empty_like(residual)
        rmsnorm2d_fwd_with_add(out, x, residual, total, weight, eps)
        return out, total

    return Kernel("aiter", "AITER's own kernel", rms_norm, fused, real=True, device="cuda")


def _vllm() -> Kernel:
    if not (gpu_count() and find_spec("vllm")):
        raise LabError("The vllm kernel needs a CUDA or ROCm GPU and vLLM. The native kernel emulates it anywhere.")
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


def _triton(name: str, rounding: Rounding) -> Kernel:
    if not find_spec("triton"):
        raise LabError(f"The {name} kernel needs Triton, which comes with torch on Linux (make book LIGHT=0).")
    from aria_tiny_lab.incidents.rms_norm.triton_kernel import launcher

    device = "cuda" if gpu_count() else "cpu"
    launch = launcher(rounding, interpret=device == "cpu")
    about = f"our Triton kernel, {rounding} cast, " + ("in Triton's interpreter" if device == "cpu" else "compiled")
    return Kernel(name, about, lambda x, w, eps: launch(x, None, w, eps)[0], launch, real=True, device=device)


_MAKERS: dict[str, Callable[[], Kernel]] = {
    "reference": _reference,
    "native": lambda: emulate("native", NATIVE, "float32 inside, one cast to nearest even"),
    "transformers": lambda: emulate("transformers", TRANSFORMERS, "two casts to nearest even"),
    "truncate": lambda: emulate("truncate", MI300, "AITER on an MI300: one truncating cast"),
    "aiter": _aiter,
    "vllm": _vllm,
    "triton": lambda: _triton("triton", Rounding.NEAREST_EVEN),
    "triton-truncate": lambda: _triton("triton-truncate", Rounding.TRUNCATE),
}
KERNELS = tuple(_MAKERS)


def get_kernel(name: str) -> Kernel:
    if name not in _MAKERS:
        raise LabError(f"Unknown kernel {name!r}. Use one of {', '.join(KERNELS)}.")
    try:
        return _MAKERS[name]()
    except (ImportError, OSError, RuntimeError) as error:
        raise LabError(f"The {name} kernel is installed but does not load: {one_line(error)}") from error


def find_kernel(name: str) -> Kernel | None:
    """The kernel if this machine can run it, for callers that say which one they used."""
    try:
        return get_kernel(name)
    except LabError:
        if name not in _MAKERS:
            raise
        return None
