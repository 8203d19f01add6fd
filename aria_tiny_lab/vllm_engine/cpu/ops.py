"""Stand-ins, in plain PyTorch, for the CUDA-only ops between vLLM's Triton kernels. They need no vLLM to be tested.

Each has the name and the arguments of vLLM's op, and writes its result into one of them, as that op does.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from aria_tiny_lab.vllm_engine.cpu import NoStandIn


def _gated(activation: Callable[[Tensor], Tensor], out: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(activation(gate) * up)


def _silu_and_mul_with_clamp(out: Tensor, x: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0) -> None:
    gate, up = x.chunk(2, -1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up + beta))


def _swigluoai_and_mul(out: Tensor, x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    _silu_and_mul_with_clamp(out, torch.cat([x[..., ::2], x[..., 1::2]], -1), limit, alpha, beta=1.0)


ACTIVATIONS: dict[str, Callable[..., None]] = {
    "silu_and_mul": partial(_gated, F.silu),
    "gelu_and_mul": partial(_gated, F.gelu),
    "gelu_tanh_and_mul": partial(_gated, partial(F.gelu, approximate="tanh")),
    "silu_and_mul_with_clamp": _silu_and_mul_with_clamp,
    "swigluoai_and_mul": _swigluoai_and_mul,
}


def _rotated(x: Tensor, cos_sin: Tensor, is_neox: bool) -> Tensor:
    """Each row of `cos_sin` has its cosines, then its sines. Channels past them are left as they are."""
    x, width = x.clone(), cos_sin.shape[-1]
    cos, sin = cos_sin[:, None].chunk(2, -1)
    first, second = x[..., :width].chunk(2, -1) if is_neox else (x[..., :width:2], x[..., 1:width:2])
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return x


def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    position_ids: Tensor | None,
) -> None:
    """A norm over each head of the queries and the keys, and then RoPE if there are positions."""
    queries, keys, _ = qkv.view(len(qkv), -1, head_dim).split([num_heads_q, num_heads_k, num_heads_v], 1)
    for heads, weight in ((queries, q_weight), (keys, k_weight)):
        normed = F.rms_norm(heads.float(), [head_dim], weight.float(), eps)
        if cos_sin_cache is not None:
            normed = _rotated(normed, cos_sin_cache[position_ids].float(), is_neox)
        heads.copy_(normed)


def top_k(score: Callable[[Tensor], Tensor]) -> Callable[..., None]:
    """A router's op. The bias steers the choice and stays out of the weights."""

    def op(
        topk_weights: Tensor,
        topk_ids: Tensor,
        token_expert_indices: Tensor,
        gating_output: Tensor,
        renormalize: bool = False,
        e_score_correction_bias: Tensor | None = None,
        routed_scaling_factor: float = 1.0,
        is_padding: Tensor | None = None,  # an eager step has no padding
    ) -> None:
        scores = steered = score(gating_output.float())
        if e_score_correction_bias is not None:
            steered = scores + e_score_correction_bias
        chosen = steered.topk(topk_ids.shape[1]).indices
        weights = scores.gather(1, chosen)
        if renormalize:
            weights /= weights.sum(-1, keepdim=True)
        topk_ids.copy_(chosen)
        topk_weights.copy_(routed_scaling_factor * weights)

    return op


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    expert_map: Tensor | None = None,
    scatter_idx: Tensor | None = None,
) -> None:
    """Group the (token, choice) pairs by expert, each group padded to whole blocks."""
    if scatter_idx is not None:
        raise NotImplementedError("The lab's stand-in for moe_align_block_size gives no scatter_idx.")
    experts = topk_ids.flatten().long()
    if expert_map is not None:
        experts = expert_map[experts].long()
    pairs_of = defaultdict(list)
    for pair, expert in enumerate(experts.tolist()):
        if expert >= 0:
            pairs_of[expert].append(pair)
    padded, owners = [], []
    for expert, pairs in sorted(pairs_of.items()):
        blocks = math.ceil(len(pairs) / block_size)
        padded += pairs + [len(experts)] * (blocks * block_size - len(pairs))
        owners += [expert] * blocks
    sorted_token_ids.fill_(len(experts))[: len(padded)] = torch.tensor(padded)
    experts_ids.fill_(-1)[: len(owners)] = torch.tensor(owners)
    num_tokens_post_pad.fill_(len(padded))


def moe_lora_align_block_size(
    topk_ids: Tensor,
    token_lora_mapping: Tensor,
    num_experts: int,
    block_size: int,
    max_loras: int,
    max_num_tokens_padded: int,
    max_num_m_blocks: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    adapter_enabled: Tensor,
    lora_ids: Tensor,
    expert_map: Tensor | None = None,
) -> None:
    """The same for each adapter that has weights for the experts, with only that adapter's tokens."""
    experts = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    for adapter in range(max_loras):
        is_its_own = (token_lora_mapping[: len(experts), None] == adapter) & bool(adapter_enabled[adapter])
        results = (each.view(max_loras, -1)[adapter] for each in (sorted_token_ids, experts_ids, num_tokens_post_pad))
        moe_align_block_size(torch.where(is_its_own, experts, -1), num_experts, block_size, *results)


def moe_sum(input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None) -> None:
    if topk_ids is not None and expert_map is not None:
        is_local = expert_map[topk_ids.long()] >= 0
        input = torch.where(is_local[..., None], input, 0)
    output.copy_(input.sum(1))


def _require_plain_cache(kv_cache_dtype: str) -> None:
    if kv_cache_dtype != "auto":
        raise NoStandIn("a quantised latent cache")


def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str, scale: Tensor, **_: object
) -> None:
    """The latent cache is [blocks, block_size, latent + rotary width]."""
    _require_plain_cache(kv_cache_dtype)
    used, block_size = (slot_mapping >= 0).nonzero()[:, 0], kv_cache.shape[1]
    slots = slot_mapping[used]
    kv_cache[slots // block_size, slots % block_size] = torch.cat([kv_c[used], k_pe[used]], -1)


def gather_and_maybe_dequant_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    token_to_seq: Tensor,
    num_tokens: int,
    kv_cache_dtype: str,
    scale: Tensor,
    seq_starts: Tensor | None = None,
) -> None:
    """Copy each request's context out of the latent cache, one request after another."""
    _require_plain_cache(kv_cache_dtype)
    requests, block_size = token_to_seq[:num_tokens].long(), src_cache.shape[1]
    positions = torch.arange(num_tokens) - cu_seq_lens[requests]
    if seq_starts is not None:
        positions += seq_starts[requests]
    dst[:num_tokens] = src_cache[block_table[requests, positions // block_size].long(), positions % block_size]


def flash_attn_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, softmax_scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Attention without a cache. Returns [tokens, heads, width], and each softmax's log-sum, [heads, tokens]."""
    outputs, log_sums = [], []
    for rows, columns in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        queries = q[slice(*rows)].transpose(0, 1).float()
        keys, values = (each[slice(*columns)].transpose(0, 1).float() for each in (k, v))
        scores = queries @ keys.mT * softmax_scale
        if causal:
            later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1 + keys.shape[1] - queries.shape[1])
            scores.masked_fill_(later, -torch.inf)
        outputs.append((scores.softmax(-1) @ values).transpose(0, 1))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(q.dtype), torch.cat(log_sums, 1)


def selective_scan_fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None,
    ssm_states: Tensor,
    *_: object,
) -> None:
    """Mamba's recurrence over each prompt. Tokens are on the last axis, and the result replaces the gate `z`."""
    if cache_indices.dim() > 1:
        raise NoStandIn("a scan that caches every block's state")
    steps = delta.float() if delta_bias is None else delta.float() + delta_bias[:, None]
    if delta_softplus:
        steps = F.softplus(steps)
    for request, tokens in enumerate(pairwise(query_start_loc.tolist())):
        state = ssm_states[cache_indices[request]].float()
        if has_initial_state is None or not has_initial_state[request]:
            state = torch.zeros_like(state)
        for token in range(*tokens):
            step, x = steps[:, token, None], u[:, token].float()
            state = torch.exp(step * A) * state + step * x[:, None] * B[0, :, token].float()
            z[:, token] = (state @ C[0, :, token].float() + D * x) * F.silu(z[:, token].float())
        ssm_states[cache_indices[request]] = state.to(ssm_states.dtype)
