"""Choose the norm's kernels in a live vLLM, through its own dispatch. These run in the ranks, by `LiveEngine.apply`."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.incidents.rms_norm.kernels import get_kernel
from aria_tiny_lab.vllm_engine.compat import choose_kernel

_VLLMS_OWN = {"aiter": "aiter", "vllm": "vllm_c"}  # our names for them, and vLLM's
_calls: Counter[str] = Counter()


def _counted(name: str) -> dict[str, Callable[..., object]]:
    """The kernel for each of vLLM's two ops. It requires the very signatures of its own definitions."""
    kernel = get_kernel(name)

    def plain(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
        assert weight is not None
        _calls[f"plain {name}"] += 1
        return kernel(x, weight, epsilon)

    def fused(
        x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        assert weight is not None
        _calls[f"fused {name}"] += 1
        return kernel.fused_add(x, x_residual, weight, epsilon)

    return {"rms_norm": plain, "fused_add_rms_norm": fused}


def set_norms(model: Model, plain: str, fused: str) -> None:
    _calls.clear()
    for op, name in (("rms_norm", plain), ("fused_add_rms_norm", fused)):
        if name in _VLLMS_OWN:
            choose_kernel(op, _VLLMS_OWN[name])
        else:
            choose_kernel(op, f"lab_{name}".replace("-", "_"), _counted(name)[op])


def norm_calls(model: Model) -> dict[str, int]:
    """How often vLLM has dispatched to each of our kernels since `set_norms`."""
    return dict(_calls)
