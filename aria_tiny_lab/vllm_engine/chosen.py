"""What a started vLLM chose for itself, read from its live objects. This has not run on a GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from aria_tiny_lab.tracing.inner_sites import inner_label, within_a_layer
from aria_tiny_lab.tracing.sites import Site
from aria_tiny_lab.vllm_engine.compat import Vllm

_SCALES = ("weight_scale_inv", "weight_scale", "w13_weight_scale_inv", "w13_weight_scale")
_WAY_TO_THE_INPUTS_CAST = ("quant_method", "scheme", "fp8_linear", "fallback", "quant_fp8")
_SECTIONS = ("scheduler_config", "cache_config", "parallel_config", "model_config")


def attention_backends(model: nn.Module) -> list[str]:
    """By vLLM's own names, such as FLASH_ATTN. A recurrent layer has a backend too."""
    layers: list[Vllm] = [module for module in model.modules() if hasattr(module, "get_attn_backend")]
    return sorted({layer.get_attn_backend().get_name() for layer in layers})


def model_runner(worker: Vllm) -> str:
    """vLLM has two, V1 and V2, and chooses by the model and the settings."""
    return "V2" if hasattr(worker.model_runner, "prepare_inputs") else "V1"


def switched_off(config: Vllm) -> list[str]:
    """The settings that are False in the end. vLLM turns some off with no more than a line in its log."""
    sections = [vars(getattr(config, name)) for name in _SECTIONS]
    return sorted({name for section in sections for name, value in section.items() if value is False})


def _are_powers_of_two(scales: Tensor) -> bool:
    """On Blackwell, DeepGEMM keeps only their exponents, packed into integers."""
    return not scales.is_floating_point() or bool((torch.frexp(scales.float()).mantissa == 0.5).all())


def _casts_inputs_so(module: Vllm) -> bool:
    """Whether a product's inputs get scales that are powers of two. Routed experts follow a global switch."""
    if hasattr(module, "w13_weight"):
        from vllm.utils import deep_gemm

        return bool(deep_gemm.is_deep_gemm_e8m0_used())
    holders = [module]
    for name in _WAY_TO_THE_INPUTS_CAST:
        holders += [getattr(holder, name) for holder in holders if hasattr(holder, name)]
    return any(getattr(holder, "use_ue8m0", False) for holder in holders)


def _scaled_products(block: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Those that have a scale for each block of weights, and not one for each row."""
    for path, module in block.named_modules():
        scales = next((getattr(module, name) for name in _SCALES if getattr(module, name, None) is not None), None)
        if scales is not None and scales.dim() > 1 and getattr(module, "weight_block_size", None):
            yield path, module, scales


def power_of_two_scales(model: nn.Module, blocks: list[Site]) -> dict[str, dict[str, bool]]:
    """For each block-fp8 product, whether the scales of its weights and of its inputs are powers of two.

    On Hopper and later, vLLM rounds a checkpoint's weights again to get such scales, wherever DeepGEMM runs.
    """
    found = {}
    for block in blocks:
        for path, module, scales in _scaled_products(model.get_submodule(block.module)):
            label = inner_label(block, "experts" if hasattr(module, "w13_weight") else path)
            found[within_a_layer(label)] = {"weights": _are_powers_of_two(scales), "inputs": _casts_inputs_so(module)}
    return found
