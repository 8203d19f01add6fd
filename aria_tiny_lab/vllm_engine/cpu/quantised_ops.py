"""Stand-ins, in plain PyTorch, for the casts and products of quantised layers. They need no vLLM to be tested.

The casts have the names and arguments of vLLM's CUDA ops, and write into their first argument as those do.
None shares code with the reference, so a mistake here shows as a fault.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aria_tiny_lab.vllm_engine.cpu import NoStandIn

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_LEAST_FP8_SCALE = 1 / (_FP8_MAX * 512)  # vLLM's, for a token of zeros
_INT8 = torch.iinfo(torch.int8)


def static_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor, group_shape: tuple[int, int] | None = None) -> None:
    if group_shape is not None and scale.numel() > 1:
        raise NoStandIn("a cast with static scales in groups")
    out[: len(x)] = (x.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(out.dtype)


def dynamic_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    scale.copy_((x.abs().max().float() / _FP8_MAX).clamp_min(torch.finfo(torch.float32).tiny))
    static_scaled_fp8_quant(out, x, scale)


def dynamic_per_token_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor, scale_ub: Tensor | None) -> None:
    largest = x.abs().amax(-1, keepdim=True).float()
    if scale_ub is not None:
        largest = largest.clamp_max(scale_ub)
    scale[: len(x)] = (largest / _FP8_MAX).clamp_min(_LEAST_FP8_SCALE)
    static_scaled_fp8_quant(out, x, scale[: len(x)])


def static_scaled_int8_quant(out: Tensor, x: Tensor, scale: Tensor, azp: Tensor | None) -> None:
    """`azp` is the zero point."""
    codes = (x.float() / scale).nan_to_num(0).round()
    if azp is not None:
        codes += azp
    out.copy_(codes.clamp(_INT8.min, _INT8.max))


def dynamic_scaled_int8_quant(out: Tensor, x: Tensor, scale: Tensor, azp: Tensor | None) -> None:
    tokens = x.flatten(0, -2).float()
    if azp is None:
        scale.copy_(tokens.abs().amax(-1, keepdim=True) / _INT8.max)
    else:
        low, high = tokens.aminmax(dim=-1, keepdim=True)
        scale.copy_((high - low) / (_INT8.max - _INT8.min))
        azp.copy_((_INT8.min - low / scale).nan_to_num(0).round())
    static_scaled_int8_quant(out.view(tokens.shape), tokens, scale, azp)


def silu_and_mul_per_block_quant(
    out: Tensor, x: Tensor, scales: Tensor, group_size: int, scale_ub: Tensor | None, is_scale_transposed: bool
) -> None:
    """`scales` is [tokens, groups] in either layout."""
    gate, up = x.float().chunk(2, -1)
    groups = (F.silu(gate) * up).view(-1, group_size)
    flat_scales = torch.empty(len(groups), 1)
    dynamic_per_token_scaled_fp8_quant(out.view(groups.shape), groups, flat_scales, scale_ub)
    scales.copy_(flat_scales.view(scales.shape))


CASTS: tuple[Callable[..., None], ...] = (
    silu_and_mul_per_block_quant,
    static_scaled_fp8_quant,
    dynamic_scaled_fp8_quant,
    dynamic_per_token_scaled_fp8_quant,
    static_scaled_int8_quant,
    dynamic_scaled_int8_quant,
)


def scaled_product(
    input: Tensor,
    weight: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
) -> Tensor:
    """Of codes: [tokens, inputs] and [inputs, outputs]. A scale is one number, or one for each token or output.

    `azp` has each token's zero point, and `azp_adj` each output's sum of codes.
    """
    product = input.float() @ weight.float()
    if azp_adj is not None:
        product -= azp_adj if azp is None else azp * azp_adj
    product = product * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (product if bias is None else product + bias).to(out_dtype)


def times_block_scales(codes: Tensor, scales: Tensor, height: int, width: int) -> Tensor:
    rows, columns = codes.shape[-2:]
    return codes.float() * scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]


def block_scaled_product(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int], output_dtype: torch.dtype = torch.float16
) -> Tensor:
    """Of codes: [tokens, inputs] in groups, and [outputs, inputs] in blocks."""
    height, width = block_size
    return (times_block_scales(A, As, 1, width) @ times_block_scales(B, Bs, height, width).T).to(output_dtype)


def scaled_for_experts(
    inputs: Tensor, weights: Tensor, input_scales: Tensor | None, scales: Tensor, block: list[int] | None
) -> tuple[Tensor, Tensor]:
    """The values of [tokens, inputs] and of [experts, outputs, inputs]. The first may be values already."""
    if block and input_scales is not None:
        return times_block_scales(inputs, input_scales, 1, block[1]), times_block_scales(weights, scales, *block)
    if input_scales is not None:
        inputs = inputs.float() * input_scales.reshape(-1, 1)
    return inputs, weights.float() * scales.reshape(len(weights), -1, 1)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, the lowest bits first."""
    shifts = torch.arange(0, torch.iinfo(words.dtype).bits, bits, dtype=torch.int32)
    return ((words[..., None].int() >> shifts) % 2**bits).flatten(-2)


def packed_matrix(words: Tensor, bits: int, scales: Tensor, zeros: Tensor | int, groups: Tensor) -> Tensor:
    """[outputs, inputs], in the scales' dtype. `groups` has each input's group.

    `words` is [outputs, packed inputs], `scales` [outputs, groups], and `zeros` [packed outputs, groups] or a number.
    """
    if isinstance(zeros, Tensor):
        zeros = _unpacked(zeros.T, bits).T[:, groups]
    return (_unpacked(words, bits)[:, : len(groups)] - zeros).to(scales.dtype) * scales[:, groups]
