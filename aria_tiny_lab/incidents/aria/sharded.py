"""Aria's text model, sharded over a group. Activations are [batch, tokens, hidden] and whole on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aria_tiny_lab.core.processes.group import Group
from aria_tiny_lab.incidents.aria.layers import (
    MLP,
    ColumnParallelLinear,
    ParallelLMHead,
    RMSNorm,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from aria_tiny_lab.incidents.aria.weights import Weights

KVCache = dict[nn.Module, tuple[Tensor, Tensor]]  # attention layer: this rank's keys and values so far


@dataclass(frozen=True)
class Shape:
    layers: int
    kv_heads: int
    head_dim: int
    top_k: int
    eps: float
    rope_theta: float


class Attention(nn.Module):
    """Each rank takes whole heads. With more ranks than KV heads, neighbours hold copies of the same KV head."""

    def __init__(self, weights: Weights, group: Group, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = ColumnParallelLinear(weights / "q_proj", group)
        self.k_proj = ColumnParallelLinear(weights / "k_proj", group, parts=shape.kv_heads)
        self.v_proj = ColumnParallelLinear(weights / "v_proj", group, parts=shape.kv_heads)
        self.o_proj = RowParallelLinear(weights / "o_proj", group)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], visible: Tensor, cache: KVCache) -> Tensor:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (p(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for p in projections)
        q, k = rotate(q, *rope), rotate(k, *rope)  # [batch, heads, tokens, head_dim]
        if self in cache:
            k, v = torch.cat([cache[self][0], k], 2), torch.cat([cache[self][1], v], 2)
        cache[self] = k, v
        heads = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return self.o_proj(heads.transpose(1, 2).flatten(2))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class RoutedExperts(nn.Module):
    """Every rank holds a slice of every expert, so the result is a partial sum."""

    def __init__(self, weights: Weights, group: Group) -> None:
        super().__init__()
        width = (weights / "fc2").shape[1]
        mine = group.my_part(width)
        gate = (weights / "fc1")[:, :, mine]  # fc1 is [experts, hidden, gate | up]
        up = (weights / "fc1")[:, :, width + mine.start : width + mine.stop]
        self.gate_up = torch.cat([gate, up], -1).unbind()
        self.down = (weights / "fc2")[:, mine, :].unbind()

    def forward(self, x: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        """`chosen` and `scores` are [batch, tokens, top k]. Sorting the choices puts each expert's tokens together."""
        experts, order = chosen.flatten().sort(stable=True)
        counts = experts.bincount(minlength=len(self.down)).tolist()
        rows = x.flatten(0, 1).index_select(0, order // chosen.shape[-1])  # a token's row, once for each of its choices
        gate, up = by_expert(rows, self.gate_up, counts).chunk(2, -1)
        results = by_expert(F.silu(gate) * up, self.down, counts)
        places = order.argsort().view(-1, chosen.shape[-1])  # for each token, the rows that hold its results
        # This looks those rows up, multiplies each by its score, and adds them.
        mixed = F.embedding_bag(places, results.float(), per_sample_weights=scores.flatten(0, 1), mode="sum")
        return mixed.view_as(x).to(x.dtype)


def by_expert(rows: Tensor, matrices: Sequence[Tensor], counts: list[int]) -> Tensor:
    """The first `counts[0]` rows times the first matrix, the next `counts[1]` times the second, and so on."""
    parts = zip(rows.split(counts), matrices, counts, strict=True)
    return torch.cat([part.mm(matrix) for part, matrix, count in parts if count])


class MoE(nn.Module):
    def __init__(self, weights: Weights, group: Group, shape: Shape) -> None:
        super().__init__()
        self.name, self.group, self.top_k = weights.name, group, shape.top_k
        self.router = (weights / "router")[:]
        self.experts = RoutedExperts(weights / "experts", group)
        # As released: reduce_results keeps its default.
        self.shared_experts = MLP(weights / "shared_experts", group)

    def forward(self, x: Tensor) -> Tensor:
        logits, chosen = F.linear(x, self.router).topk(self.top_k)
        routed = self.experts(x, chosen, logits.float().softmax(-1))
        shared = self.shared_experts(x)
        return self.group.all_reduce(routed + shared, self.name)


class DecoderLayer(nn.Module):
    def __init__(self, weights: Weights, group: Group, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(weights / "input_layernorm", shape.eps)
        self.self_attn = Attention(weights / "self_attn", group, shape)
        self.post_attention_layernorm = RMSNorm(weights / "post_attention_layernorm", shape.eps)
        self.mlp = MoE(weights / "mlp", group, shape)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], visible: Tensor, cache: KVCache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, visible, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Aria(nn.Module):
    def __init__(self, weights: Weights, group: Group, shape: Shape) -> None:
        super().__init__()
        text = weights / "language_model" / "model"
        self.embed_tokens = VocabParallelEmbedding(text / "embed_tokens", group)
        self.layers = nn.ModuleList(DecoderLayer(text / "layers" / i, group, shape) for i in range(shape.layers))
        self.norm = RMSNorm(text / "norm", shape.eps)
        self.lm_head = ParallelLMHead(weights / "language_model" / "lm_head", group)
        self.frequencies = 1 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2) / shape.head_dim)

    def forward(self, ids: Tensor, real: Tensor, cache: KVCache) -> Tensor:
        """Final hidden states for the new `ids`. `real` is [batch, cached + new tokens], False on padding."""
        x, new = self.embed_tokens(ids), ids.shape[1]
        angles = (real.cumsum(1) - 1)[:, None, -new:, None] * self.frequencies.to(x.device)
        rope = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        key = torch.arange(real.shape[1], device=x.device)
        query = key[-new:, None]
        visible = (key <= query) & real[:, None, None, :] | (key == query)  # padding sees itself, to stay finite
        for layer in self.layers:
            x = layer(x, rope, visible, cache)
        return self.norm(x)
