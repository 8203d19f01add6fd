"""The sharded layers that tensor parallelism is made of, under vLLM's names. Weights are [out, in]."""

import torch.nn.functional as F
from torch import Tensor, nn

from aria_tiny_lab.core.processes.group import Group
from aria_tiny_lab.incidents.aria.weights import Weights


class ColumnParallelLinear(nn.Module):
    """Each rank computes some of the outputs, each of them in full. Nothing needs adding up."""

    def __init__(self, weights: Weights, group: Group, parts: int | None = None) -> None:
        super().__init__()
        self.weight = weights[group.my_part(weights.shape[0], parts), :]

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class RowParallelLinear(nn.Module):
    """Each rank sees some of the inputs, so it computes a partial sum of every output."""

    def __init__(self, weights: Weights, group: Group, reduce_results: bool = True) -> None:
        super().__init__()
        self.name, self.group, self.reduce_results = weights.name, group, reduce_results
        self.weight = weights[:, group.my_part(weights.shape[1])]

    def forward(self, x: Tensor) -> Tensor:
        partial = F.linear(x, self.weight)
        if self.reduce_results:
            return self.group.all_reduce(partial, self.name)
        return partial  # the caller now owes the all-reduce


class MLP(nn.Module):
    def __init__(self, weights: Weights, group: Group, reduce_results: bool = True) -> None:
        super().__init__()
        self.gate_proj = ColumnParallelLinear(weights / "gate_proj", group)
        self.up_proj = ColumnParallelLinear(weights / "up_proj", group)
        self.down_proj = RowParallelLinear(weights / "down_proj", group, reduce_results)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class VocabParallelEmbedding(nn.Module):
    """Each rank holds some of the tokens, and answers zero for the others."""

    def __init__(self, weights: Weights, group: Group) -> None:
        super().__init__()
        self.name, self.group, self.mine = weights.name, group, group.my_part(weights.shape[0])
        self.weight = weights[self.mine, :]

    def forward(self, ids: Tensor) -> Tensor:
        held = (self.mine.start <= ids) & (ids < self.mine.stop)
        partial = F.embedding((ids - self.mine.start) * held, self.weight) * held[..., None]
        return self.group.all_reduce(partial, self.name)


class ParallelLMHead(ColumnParallelLinear):
    def __init__(self, weights: Weights, group: Group) -> None:
        super().__init__(weights, group)
        self.name, self.group = weights.name, group

    def forward(self, x: Tensor) -> Tensor:
        return self.group.all_gather(super().forward(x), self.name)

    def for_first_rank(self, x: Tensor) -> Tensor | None:
        """Every rank needs the logits to choose a next token, but one copy is enough to score a text."""
        return self.group.gather(super().forward(x), self.name)


class RMSNorm(nn.Module):
    """Not sharded: every rank holds the whole residual stream."""

    def __init__(self, weights: Weights, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weights[:], eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.weight
