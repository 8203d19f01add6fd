"""What `--kernels torch` runs in place of vLLM's slowest Triton kernels. They need no vLLM to be tested.

Each has the arguments of the function that launches the kernel. A call that uses any other goes to the kernel itself.
KV caches are [blocks, block_size, kv_heads, head_dim]; queries, keys and values are [tokens, heads, head_dim].
"""

from itertools import groupby, pairwise

import torch
from torch import Tensor

from aria_tiny_lab.vllm_engine.cpu.quantised_ops import scaled_for_experts


class NeedsTheKernel(Exception):
    """Raised before anything is written."""


def write_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,  # these two are for a quantised cache
    v_scale: Tensor | None = None,
) -> None:
    if kv_cache_dtype != "auto" or key_cache.dim() != 4:
        raise NeedsTheKernel
    used = (slot_mapping >= 0).nonzero()[:, 0]
    block, offset = slot_mapping[used] // key_cache.shape[1], slot_mapping[used] % key_cache.shape[1]
    key_cache[block, offset] = key[used]
    value_cache[block, offset] = value[used]


# They choose how the kernel divides its work, or scale a quantised cache.
ATTENTION_IGNORES = (
    *("max_seqlen_q", "max_seqlen_k", "seq_threshold_3D", "num_par_softmax_segments"),
    *("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum", "k_descale", "v_descale", "q_descale"),
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    softmax_scale: float,
    causal: bool | Tensor,
    block_table: Tensor,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Paged attention, in float32 inside as fused kernels are."""
    if causal is not True or k.dtype != q.dtype:
        raise NeedsTheKernel
    starts, (block_size, kv_heads) = cu_seqlens_q.tolist(), k.shape[1:3]
    counts = [stop - start for start, stop in pairwise(starts[: len(seqused_k) + 1])]
    requests = slice(0, 0)
    for count, run in groupby(counts):  # neighbours with as many queries, as in decoding, are taken together
        requests = slice(requests.stop, requests.stop + len(list(run)))
        if not count:
            continue
        rows, lengths = slice(starts[requests.start], starts[requests.stop]), seqused_k[requests, None]
        span = int(lengths.max())  # of the keys that some query sees. Blocks before a window may be gone
        span = span if window_size[0] < 0 else min(span, count + window_size[0])
        positions = lengths + torch.arange(-span, 0)  # [requests, span]; a shorter request starts below 0
        held = positions.clamp_min(0)
        slots = block_table[requests].gather(1, held // block_size).long(), held % block_size
        keys, values = (cache[slots].transpose(1, 2).float() for cache in (k, v))  # [requests, kv_heads, span, width]
        queries = q[rows].unflatten(0, (-1, count)).transpose(1, 2).float()  # [requests, heads, count, width]
        by_kv_head = (len(queries), kv_heads, queries.shape[1] // kv_heads * count, -1)
        scores = (queries.reshape(by_kv_head) @ keys.mT).view(*queries.shape[:3], span) * softmax_scale
        back = torch.arange(span - count, span)[:, None] - torch.arange(span)  # how far back each key is
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * back
        scores.masked_fill_((back < 0) | (positions < 0)[:, None, None], -torch.inf)
        if window_size[0] >= 0:
            scores.masked_fill_(back > window_size[0], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(len(scores), -1, count, 1)], -1)
        mixed = scores.softmax(-1)[..., :span].reshape(by_kv_head) @ values
        out[rows] = mixed.view(*queries.shape[:3], -1).transpose(1, 2).flatten(0, 1)


# The first chooses the output's dtype, which C has too. The others say what the scales' shapes do.
EXPERTS_IGNORE = (
    *("compute_type", "per_channel_quant", "per_out_ch_quant"),
    *("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16"),
)


def pairs_and_experts(
    sorted_token_ids: Tensor, expert_ids: Tensor, padded_count: Tensor, block_size: int, count: int
) -> tuple[Tensor, Tensor]:
    """The (token, choice) pairs that vLLM has sorted into blocks, without the padding, and each one's expert."""
    pairs = sorted_token_ids[: int(padded_count)].long()
    places = (pairs < count).nonzero()[:, 0]
    return pairs[places], expert_ids[places // block_size]


def expert_products(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    B_scale: Tensor | None,
    topk_weights: Tensor,
    sorted_token_ids: Tensor | None,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    mul_routed_weight: bool,
    top_k: int,
    config: dict[str, int],
    B_bias: Tensor | None = None,
    A_scale: Tensor | None = None,
    block_shape: list[int] | None = None,
    use_int4_w4a16: bool = False,
) -> None:
    """Each (token, choice) pair's row of A, times its expert's matrix in B. Expert -1 is another rank's."""
    if use_int4_w4a16:
        raise NeedsTheKernel
    if B_scale is not None:
        A, B = scaled_for_experts(A, B, A_scale, B_scale, block_shape)
    out, count = C.view(-1, C.shape[-1]), len(A) * top_k
    if sorted_token_ids is None:  # a block for each pair
        pairs, experts = torch.arange(count), expert_ids.flatten()[:count]
    else:
        blocks = sorted_token_ids, expert_ids, num_tokens_post_padded
        pairs, experts = pairs_and_experts(*blocks, config["BLOCK_SIZE_M"], count)
    inputs = A.index_select(0, pairs // top_k).float()
    products = torch.empty(len(pairs), out.shape[1], dtype=torch.float32)
    runs = [(expert, len(list(run))) for expert, run in groupby(experts.tolist())]
    sizes = [size for _, size in runs]
    matrices = B.data.mT  # a plain tensor: vLLM's parameters pass every operation through Python
    for (expert, _), rows, result in zip(runs, inputs.split(sizes), products.split(sizes), strict=True):
        if expert < 0:
            result.zero_()
            continue
        torch.mm(rows, matrices[expert].float(), out=result)
        if B_bias is not None:
            result += B_bias[expert]
    if mul_routed_weight:
        products *= topk_weights.flatten().index_select(0, pairs)[:, None]
    out.index_copy_(0, pairs, products.to(out.dtype))


def lora_shrink(
    inputs: Tensor, lora_a_weights: list[Tensor], output_tensor: Tensor, token_lora_mapping: Tensor, scaling: float
) -> None:
    """Each token times its adapter's first matrix, for each slice of a fused layer. Adapter -1 is none."""
    output_tensor.zero_()
    for adapter in token_lora_mapping[token_lora_mapping >= 0].unique().tolist():
        rows = token_lora_mapping == adapter
        for out, weights in zip(output_tensor, lora_a_weights, strict=True):
            out[rows] = (scaling * inputs[rows].float() @ weights[adapter].flatten(0, -2).float().T).to(out.dtype)


def lora_expand(
    inputs: Tensor,
    lora_b_weights: list[Tensor],
    output_tensor: Tensor,
    token_lora_mapping: Tensor,
    offset_start: int = 0,
    add_inputs: bool = False,
) -> None:
    """And times its second matrix, into that slice's columns of the output."""
    for adapter in token_lora_mapping[token_lora_mapping >= 0].unique().tolist():
        rows, start = token_lora_mapping == adapter, offset_start
        for shrunk, weights in zip(inputs, lora_b_weights, strict=True):
            matrix = weights[adapter].flatten(0, -2)
            columns = slice(start, start + len(matrix))
            added = shrunk[rows, : matrix.shape[1]].to(matrix.dtype).float() @ matrix.float().T
            before = output_tensor[rows, columns] if add_inputs else 0
            output_tensor[rows, columns] = before + added.to(output_tensor.dtype)
            start = columns.stop


# They choose how the kernel divides its work, or repeat what the tensors say.
_TILING = ("block_size_n", "block_size_k", "group_size_m", "num_warps", "num_stages", "split_k")
ADAPTERS_IGNORE = (
    *(f"{half}_{name}" for half in ("shrink", "expand") for name in _TILING),
    *("expand_block_size_m", "max_lora_rank", "lora_ids", "num_active_loras"),
)


def expert_adapters(
    output: Tensor,
    qcurr_hidden_states: Tensor,
    lora_a_stacked: list[Tensor],
    lora_b_stacked: list[Tensor],
    topk_weights: Tensor,
    sorted_token_ids: Tensor | None,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor | None,
    token_lora_mapping: Tensor,
    top_k_num: int,
    adapter_enabled: Tensor,
    shrink_block_size_m: int,
    mul_routed_weight: bool = False,
    add_inputs: bool = True,
) -> None:
    """Both matrices, for each (token, choice) pair. The weights are [adapters, experts, outputs, inputs]."""
    out, count = output.view(-1, output.shape[-1]), topk_weights.numel()
    for adapter in adapter_enabled[: len(lora_a_stacked[0])].nonzero()[:, 0].tolist():
        if sorted_token_ids is None or num_tokens_post_padded is None:  # a block for each pair
            pairs = (token_lora_mapping[torch.arange(count) // top_k_num] == adapter).nonzero()[:, 0]
            experts = expert_ids[pairs]
        else:
            blocks = sorted_token_ids[adapter], expert_ids[adapter], num_tokens_post_padded[adapter]
            pairs, experts = pairs_and_experts(*blocks, shrink_block_size_m, count)
        pairs, experts = pairs[experts >= 0], experts[experts >= 0]
        inputs = qcurr_hidden_states[pairs if mul_routed_weight else pairs // top_k_num, :, None].float()
        slices = []
        for a, b in zip(lora_a_stacked, lora_b_stacked, strict=True):
            shrunk = (a[adapter, experts].float() @ inputs).to(b.dtype)
            slices.append((b[adapter, experts].float() @ shrunk.float())[..., 0])
        added = torch.cat(slices, 1)
        if mul_routed_weight:
            added *= topk_weights.flatten()[pairs, None]
        columns = slice(added.shape[1])
        before = out[pairs, columns] if add_inputs else 0
        out[pairs, columns] = before + added.to(out.dtype)
