"""vLLM's CPU platform, choosing what a GPU would: the Triton kernels for attention, experts and state."""

import os
import sys
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, Platform

from aria_tiny_lab.vllm_engine.cpu import HOPPER, interpreter

Vllm = Any
_LAYERS, _KERNELS = "vllm.model_executor.layers.", "vllm.model_executor.kernels.linear."
# These modules have a second implementation for CPUs, and must take the one for GPUs.
_NOT_A_CPU_FOR = (
    *(_LAYERS + name for name in ("fused_moe", "mamba", "fla", "attention.mla_attention")),
    _LAYERS + "quantization.utils.marlin_utils",
    "vllm.third_party.flash_linear_attention",
    "vllm.v1.attention.ops",
)
# And these offer their Triton kernels only to a GPU.
_A_GPU_FOR = (
    *(_LAYERS + name for name in ("fused_moe.experts.triton_moe", "fused_moe.fused_moe", "mamba")),
    _KERNELS + "scaled_mm.triton",
)
# These take a quantised layer only on NVIDIA's, or only on a recent one.
_CUDA_FOR = (_LAYERS + "fused_moe.experts.triton_moe", _KERNELS + "mixed_precision.triton_w4a16")
_HOPPER_FOR = (_LAYERS + "quantization.moe_wna16", _LAYERS + "quantization.utils.marlin_utils")
# vLLM's CPU build changes these for kernels that do not run here.
_KEPT_SETTINGS = {
    "cache_config": ("block_size", "enable_prefix_caching", "mamba_ssm_cache_dtype"),
    "scheduler_config": ("enable_chunked_prefill", "max_num_batched_tokens"),
}

interpreter.install()
# Optional CUDA kernels. Some releases fail to import beside the version of them that another release installed.
sys.modules.setdefault("humming", None)  # type: ignore[arg-type]


def _is_asked_by(modules: tuple[str, ...]) -> bool:
    """By the caller, and not by patching each module's own `current_platform`: many ask while they are imported."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(modules)


class EagerCpuPlatform(CpuPlatform):
    def is_cpu(self) -> bool:
        return not _is_asked_by(_NOT_A_CPU_FOR)

    def is_cuda_alike(self) -> bool:
        return _is_asked_by(_A_GPU_FOR)

    def is_cuda(self) -> bool:
        return _is_asked_by(_CUDA_FOR)

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability | None:
        return DeviceCapability(*HOPPER) if _is_asked_by(_HOPPER_FOR) else None

    @classmethod
    def has_device_capability(cls, capability: object, device_id: int = 0) -> bool:
        return _is_asked_by(_CUDA_FOR)

    @classmethod
    def supports_fp8(cls) -> bool:
        return _is_asked_by(_CUDA_FOR)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        """vLLM asks this of a quantised model alone, and before it checks the dtype."""
        from aria_tiny_lab.vllm_engine.cpu import quantised

        quantised.install()

    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has no CPU extension to import."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """They tune kernels for another Triton, which compiles for CPUs."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Vllm, attn_selector_config: Vllm, **_: object) -> str:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

        if attn_selector_config.use_sparse:
            raise NotImplementedError("Sparse attention has only CUDA kernels. Use a GPU.")
        backend = Backend.TRITON_MLA if attn_selector_config.use_mla else Backend.TRITON_ATTN
        if selected_backend not in (None, backend):
            raise NotImplementedError(f"A CPU can run {backend.name}, and not {selected_backend.name}. Use a GPU.")
        return backend.get_path()

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Vllm) -> None:
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Vllm) -> None:
        if vllm_config.model_config and not vllm_config.model_config.enforce_eager:
            raise NotImplementedError("The lab's CPU plugin does not implement compilation. Use a GPU.")
        vllm_config.compilation_config.custom_ops = ["none"]  # every layer takes its own plain PyTorch path
        parts = [(getattr(vllm_config, part), name) for part, names in _KEPT_SETTINGS.items() for name in names]
        settings, environment = [getattr(part, name) for part, name in parts], dict(os.environ)
        super().check_and_update_config(vllm_config)
        for (part, name), value in zip(parts, settings, strict=True):
            setattr(part, name, value)
        for name in os.environ.keys() - environment.keys() - {"LOCAL_WORLD_SIZE"}:
            del os.environ[name]  # LD_PRELOAD, and the layout of its own Mamba kernels
        os.environ.update(environment)
