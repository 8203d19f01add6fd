"""Quantised layers on a CPU. vLLM still reads the config, makes the parameters, and loads and shards them.

Its Triton kernels are chosen where it has them. Marlin and CUTLASS have only CUDA code, so they have stand-ins.
These are private names: each use tests for a feature, and never for a version.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _custom_ops
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.platforms.interface import PlatformEnum

from aria_tiny_lab.vllm_engine.cpu import NoStandIn, ledger, quantised_ops, stand_ins, wants_triton

Vllm = Any  # one of vLLM's objects
Product = Callable[..., Tensor | None]
_POSSIBLE = (True, None)  # a kernel's answer, with no reason against
_ONLY_16_BITS = {
    "fp8": "Fp8Config",
    "auto_gptq": "AutoGPTQConfig",
    "auto_awq": "AutoAWQConfig",
    "online.base": "OnlineQuantizationConfig",
}


def _module(name: str) -> Vllm:
    return importlib.import_module(f"vllm.model_executor.{name}")


def _replace(module: Vllm, name: str, value: object) -> None:
    """Also in the modules that have imported it by name."""
    old = getattr(module, name)
    for other in [each for path, each in sys.modules.items() if path.startswith("vllm.")]:
        if vars(other).get(name) is old:
            setattr(other, name, value)


def _stand_in_or_own(own: Product, stand_in: Product, name: str | None = None) -> Product:
    """`own` launches a Triton kernel."""
    entered = ledger.stand_in(name or own.__name__, stand_in)

    def either(*args: object, **kwargs: object) -> Tensor | None:
        if wants_triton():
            return own(*args, **kwargs)
        return entered(**inspect.signature(own).bind(*args, **kwargs).arguments)

    return either


def _packed_expert_products(
    B: Tensor, B_scale: Tensor, B_zp: Tensor | None, use_int4_w4a16: bool, block_shape: list[int], **given: Any
) -> None:
    """Each expert's codes are packed into bytes."""
    bits = 4 if use_int4_w4a16 else 8
    groups = torch.arange(given["A"].shape[1]) // block_shape[1]
    zeros = [2 ** (bits - 1)] * len(B) if B_zp is None else list(B_zp)
    matrices = [quantised_ops.packed_matrix(B[i], bits, B_scale[i], zeros[i], groups) for i in range(len(B))]
    known = inspect.signature(stand_ins.expert_products).parameters
    routing = {name: value for name, value in given.items() if name in known}
    stand_ins.expert_products(B=torch.stack(matrices), B_scale=None, **routing)


def _laid_out(parameter: Vllm) -> Tensor:
    """With the outputs first."""
    return parameter.data if parameter.output_dim == 0 else parameter.data.T


class _PackedStandIn(linear.MPLinearKernel):
    """For Marlin: integer codes packed into words, times 16-bit inputs. It takes the parameters as they were loaded."""

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Vllm) -> tuple[bool, str | None]:
        if config.weight_type.is_integer() and config.act_type.itemsize > 1:
            return _POSSIBLE
        return False, f"The lab's CPU plugin has no stand-in for {config.weight_type} times {config.act_type}"

    def _groups(self, layer: Vllm) -> Tensor:
        if getattr(self.config, "has_g_idx", False):
            return getattr(layer, self.w_gidx_name).long()
        inputs, size = self.config.partition_weight_shape[0], self.config.group_size
        return torch.arange(inputs) // (size if size > 0 else inputs)

    def process_weights_after_loading(self, layer: Vllm) -> None:
        kind = self.config.weight_type
        words, scales = (_laid_out(getattr(layer, name)) for name in (self.w_q_name, self.w_s_name))
        zeros = _laid_out(getattr(layer, self.w_zp_name)) if self.config.zero_points else kind.bias
        self.matrix = quantised_ops.packed_matrix(words, kind.size_bits, scales, zeros, self._groups(layer))

    def apply_weights(self, layer: Vllm, x: Tensor, bias: Tensor | None = None) -> Tensor:
        ledger.stood_in.add("marlin_gemm")
        return F.linear(x, self.matrix, bias)


class _TritonPacked(linear.TritonW4A16LinearKernel):
    @classmethod
    def can_implement(cls, config: Vllm) -> tuple[bool, str | None]:
        return super().can_implement(config) if wants_triton() else (False, "runs with --kernels triton")


class _Fp8WeightsStandIn(linear.MarlinFP8ScaledMMLinearKernel):
    """For Marlin: fp8 weights times 16-bit inputs."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return _POSSIBLE

    def process_weights_after_loading(self, layer: Vllm) -> None:
        if layer.weight_block_size:
            matrix = quantised_ops.times_block_scales(layer.weight, layer.weight_scale_inv, *layer.weight_block_size)
        else:
            matrix = (layer.weight.float() * layer.weight_scale.reshape(1, -1)).T
        self.matrix = matrix.to(layer.orig_dtype)

    def apply_weights(self, layer: Vllm, x: Tensor, bias: Tensor | None = None) -> Tensor:
        ledger.stood_in.add("marlin_gemm")
        return F.linear(x, self.matrix, bias)


def _marlin_takes_experts(layer: Vllm, group_size: int, *_: object, **__: object) -> bool:
    """It never does, so they go to Triton's kernel. That would misread groups in activation order."""
    if group_size < 0 or getattr(get_current_vllm_config().quant_config, "desc_act", False):
        raise NoStandIn("packed experts without ordered groups")
    return False


def _choose_kernels() -> None:
    cutlass = linear.CutlassFP8ScaledMMLinearKernel
    cutlass.is_supported = classmethod(lambda *_, **__: _POSSIBLE)
    chosen = {
        "_POSSIBLE_INT8_KERNELS": [linear.TritonInt8ScaledMMLinearKernel],
        "_POSSIBLE_FP8_KERNELS": [cutlass],
        "_POSSIBLE_FP8_BLOCK_KERNELS": [linear.TritonFp8BlockScaledMMKernel],
        "_POSSIBLE_WFP8A16_KERNELS": [_Fp8WeightsStandIn],
        "_POSSIBLE_KERNELS": [_TritonPacked, _PackedStandIn],
    }
    for table, kernels in chosen.items():
        getattr(linear, table)[PlatformEnum.CPU] = kernels
    # As on a recent GPU, each token then has a scale of its own.
    _replace(_module("layers.quantization.utils.w8a8_utils"), "cutlass_fp8_supported", lambda: True)
    marlin = _module("layers.quantization.utils.marlin_utils")
    _replace(marlin, "check_moe_marlin_supports_layer", _marlin_takes_experts)
    oracle = _module("layers.fused_moe.oracle.fp8")
    backends = sorted(oracle.Fp8MoeBackend, key=lambda backend: backend.name != "TRITON")
    oracle._get_priority_backends = lambda *_, **__: list(backends)  # vLLM strikes some out, and they must be there


def _install_stand_ins() -> None:
    for cast in quantised_ops.CASTS:
        setattr(torch.ops._C, cast.__name__, ledger.stand_in(cast.__name__, cast))
    scaled = _module("layers.quantization.compressed_tensors.triton_scaled_mm")
    # vLLM itself gives this kernel the shapes that CUTLASS refuses.
    _custom_ops.cutlass_scaled_mm = _stand_in_or_own(
        scaled.triton_scaled_mm, quantised_ops.scaled_product, "cutlass_scaled_mm"
    )
    _replace(scaled, "triton_scaled_mm", _stand_in_or_own(scaled.triton_scaled_mm, quantised_ops.scaled_product))
    blocks = _module("layers.quantization.utils.fp8_utils")
    product = _stand_in_or_own(blocks.w8a8_triton_block_scaled_mm, quantised_ops.block_scaled_product)
    _replace(blocks, "w8a8_triton_block_scaled_mm", product)
    experts, name = _module("layers.fused_moe.fused_moe"), "invoke_fused_moe_wna16_triton_kernel"
    _replace(experts, name, _stand_in_or_own(getattr(experts, name), _packed_expert_products))


def _allow_float32() -> None:
    """Only the CUDA kernels need 16 bits, and float32 lets a check see far smaller faults."""
    for module, name in _ONLY_16_BITS.items():
        config = getattr(_module(f"layers.quantization.{module}"), name)
        config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.float16, torch.bfloat16])


@functools.cache
def install() -> None:
    _choose_kernels()
    _install_stand_ins()
    _allow_float32()
