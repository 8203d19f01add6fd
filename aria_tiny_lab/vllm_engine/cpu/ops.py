"""Plain PyTorch versions of the compiled ops that the CUDA wheel lacks on a CPU. They need no vLLM to be tested.

KV caches are [blocks, kv_heads, block_size, head_dim]; queries, keys and values are [tokens, heads, head_dim].
"""

from collections.abc import Callable

import torch
from torch import Tensor


def slot_mapping(starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int) -> None:
    """Where in the cache each token of each request goes."""
    request = torch.repeat_interleave(starts.diff().long())
    at = positions[: len(request)]
    slots[: len(request)] = block_table[request, at // block_size].long() * block_size + at % block_size


def write_kv(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: object, **__: object) -> None:
    used = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[used] // keys.shape[2], slots[used] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[used], value[used]


def attention(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    block_table: Tensor,
    alibi_slopes: Tensor | None = None,
    sliding_window: int = -1,
    softcap: float = 0,
    s_aux: Tensor | None = None,
    dynamic_causal: Tensor | None = None,
    **_: object,
) -> None:
    """Paged attention, in float32 inside as fused kernels are. `s_aux` holds each head's attention sink."""
    if not causal or dynamic_causal is not None:
        raise NotImplementedError("The lab's CPU plugin implements only causal attention.")
    starts, (kv_heads, block_size) = query_start_loc.tolist(), key_cache.shape[1:3]
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(starts[request], starts[request + 1])
        blocks = block_table[request, : -(-length // block_size)].long()
        q = query[rows].transpose(0, 1).float()
        k, v = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float().repeat_interleave(len(q) // kv_heads, 0)
            for cache in (key_cache, value_cache)
        )
        back = torch.arange(length - q.shape[1], length)[:, None] - torch.arange(length)  # how far back each key is
        scores = q @ k.mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * back
        scores.masked_fill_((back < 0) | (back >= (sliding_window if sliding_window > 0 else length)), -torch.inf)
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, q.shape[1], 1)], -1)
        output[rows] = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


def top_k(score: Callable[[Tensor], Tensor]) -> Callable[..., None]:
    """A router's op. The bias steers the choice and stays out of the weights."""

    def op(
        weights: Tensor, ids: Tensor, _: Tensor, logits: Tensor, renormalize: bool = False, bias: Tensor | None = None
    ) -> None:
        scores = score(logits.float())
        chosen = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
        picked = scores.gather(1, chosen)
        ids.copy_(chosen)
        weights.copy_(picked / picked.sum(-1, keepdim=True) if renormalize else picked)

    return op
