"""What `--kernels torch` runs in place of vLLM's slowest Triton kernels. They need no vLLM to be tested.

Each has the arguments of the function that launches the kernel. A call that uses any other goes to the kernel itself.
KV caches are [blocks, block_size, kv_heads, head_dim]; queries, keys and values are [tokens, heads, head_dim].
"""

from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aria_tiny_lab.vllm_engine.cpu.quantised_ops import scaled_for_experts

# Every layer of a step works out the same indices from the same numbers, so the last few answers are kept.
_REMEMBERED = 8


class NeedsTheKernel(Exception):
    """Raised before anything is written."""


@lru_cache(_REMEMBERED)
def _places_to_write(slot_mapping: tuple[int, ...], block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens that have a slot, each one's block, and its place in that block."""
    slots = torch.tensor(slot_mapping, dtype=torch.long)
    used = (slots >= 0).nonzero()[:, 0]
    return used, slots[used] // block_size, slots[used] % block_size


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
    used, block, offset = _places_to_write(tuple(slot_mapping.tolist()), key_cache.shape[1])
    key_cache.index_put_((block, offset), key.index_select(0, used))
    value_cache.index_put_((block, offset), value.index_select(0, used))


# They choose how the kernel divides its work, or scale a quantised cache.
ATTENTION_IGNORES = (
    *("max_seqlen_q", "max_seqlen_k", "seq_threshold_3D", "num_par_softmax_segments"),
    *("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum", "k_descale", "v_descale", "q_descale"),
)


class _Span(NamedTuple):
    """The last positions of some requests: as many as any of their queries can see."""

    blocks: Tensor  # of the cache, which hold those positions
    places: Tensor  # of each request's positions, among the slots of those blocks
    hidden: Tensor  # [requests, 1, queries, span]: the keys that a query may not see

    def read(self, cache: Tensor) -> Tensor:
        """[requests, kv_heads, span, head_dim], in float32."""
        slots = cache.index_select(0, self.blocks).flatten(0, 1)
        by_request = self.hidden.shape[0], -1, *cache.shape[2:]
        return slots.index_select(0, self.places).view(by_request).transpose(1, 2).float()


def _distances(count: int, span: int) -> Tensor:
    """[queries, span]: how far back each key is."""
    return torch.arange(span - count, span)[:, None] - torch.arange(span)


@lru_cache(_REMEMBERED)
def _span_of(
    count: int, lengths: tuple[int, ...], block_table: tuple[tuple[int, ...], ...], block_size: int, window: int
) -> _Span:
    """For requests that each have `count` queries. A negative window is no window."""
    span = max(lengths) if window < 0 else min(max(lengths), count + window)  # blocks before a window may be gone
    positions = torch.tensor(lengths)[:, None] + torch.arange(-span, 0)  # a shorter request starts below 0
    held = positions.clamp_min(0)
    blocks, which = torch.tensor(block_table).gather(1, held // block_size).unique(return_inverse=True)
    back = _distances(count, span)
    hidden = (back < 0) | (positions < 0)[:, None, None]
    if window >= 0:
        hidden |= back > window
    return _Span(blocks, (which * block_size + held % block_size).flatten(), hidden)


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
    starts, heads, (block_size, kv_heads) = cu_seqlens_q.tolist(), q.shape[1], k.shape[1:3]
    lengths, tables = tuple(seqused_k.tolist()), tuple(map(tuple, block_table.tolist()))
    counts = [stop - start for start, stop in pairwise(starts[: len(lengths) + 1])]
    requests = slice(0, 0)
    for count, run in groupby(counts):  # neighbours with as many queries, as in decoding, are taken together
        requests = slice(requests.stop, requests.stop + len(list(run)))
        if not count:
            continue
        rows = slice(starts[requests.start], starts[requests.stop])
        seen = _span_of(count, lengths[requests], tables[requests], block_size, window_size[0])
        size, _, _, span = seen.hidden.shape
        by_head, by_kv_head = (size, heads, count, -1), (size, kv_heads, heads // kv_heads * count, -1)
        queries = q[rows].view(size, count, heads, -1).transpose(1, 2).float()
        scores = (queries.reshape(by_kv_head) @ seen.read(k).mT).view(by_head) * softmax_scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * _distances(count, span)
        scores.masked_fill_(seen.hidden, -torch.inf)
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            with_sinks = torch.cat([scores, sinks.float()[:, None, None].expand(size, -1, count, 1)], -1)
            weights = with_sinks.softmax(-1)[..., :span]
        mixed = weights.reshape(by_kv_head) @ seen.read(v)
        out[rows] = mixed.view(by_head).transpose(1, 2).flatten(0, 1)


# The first chooses the output's dtype, which C has too. The others say what the scales' shapes do.
EXPERTS_IGNORE = (
    *("compute_type", "per_channel_quant", "per_out_ch_quant"),
    *("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16"),
)


def pairs_and_experts(
    sorted_token_ids: Tensor, expert_ids: Tensor, padded_count: Tensor, block_size: int, count: int
) -> tuple[list[int], list[int]]:
    """The (token, choice) pairs that vLLM has sorted into blocks, without the padding, and each one's expert."""
    padded, owners = sorted_token_ids.tolist(), expert_ids.tolist()
    places = [place for place in range(int(padded_count)) if padded[place] < count]
    return [padded[place] for place in places], [owners[place // block_size] for place in places]


def _indices(numbers: list[int]) -> Tensor:
    return torch.from_numpy(np.array(numbers, np.int64))  # several times quicker than torch.tensor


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
    out, count = C.view(-1, C.shape[-1]), A.shape[0] * top_k
    if sorted_token_ids is None:  # a block for each pair
        pairs, experts = list(range(count)), expert_ids.flatten().tolist()[:count]
    else:
        blocks = sorted_token_ids, expert_ids, num_tokens_post_padded
        pairs, experts = pairs_and_experts(*blocks, config["BLOCK_SIZE_M"], count)
    inputs = A.index_select(0, _indices([pair // top_k for pair in pairs])).float()
    products = torch.empty(len(pairs), out.shape[1], dtype=torch.float32)
    runs = [(expert, len(list(run))) for expert, run in groupby(experts)]
    sizes = [size for _, size in runs]
    matrices = B.data.mT  # a plain tensor: vLLM's parameters pass every operation through Python
    parts = zip(runs, inputs.split_with_sizes(sizes), products.split_with_sizes(sizes), strict=True)
    for (expert, _), rows, result in parts:
        if expert < 0:
            result.zero_()
            continue
        torch.mm(rows, matrices[expert].float(), out=result)
        if B_bias is not None:
            result += B_bias[expert]
    order = _indices(pairs)
    if mul_routed_weight:
        products *= topk_weights.reshape(-1, 1).index_select(0, order)
    out.index_copy_(0, order, products.to(out.dtype))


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
            pairs, experts = map(_indices, pairs_and_experts(*blocks, shrink_block_size_m, count))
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
