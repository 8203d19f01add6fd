"""Tensor parallelism for a transformers model through one generic layer, and the faults that it makes possible.

Every rank calls `shard`, which gives a correct model. Each fault then spoils one layer of it and returns where.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aria_tiny_lab.core.models.parts import DoesNotApply, Target
from aria_tiny_lab.core.processes.group import Group
from aria_tiny_lab.course.faults.fault import LOGIC, NOISE, InModel, adding_to

FAULTS: list[InModel] = []
_fault = partial(adding_to, FAULTS, parallel=True)


class ShardedLinear(nn.Module):
    """A rank's part of a linear layer: some of its outputs (a column split), or some of its inputs (a row split)."""

    def __init__(self, whole: nn.Linear, group: Group, name: str, row: bool) -> None:
        super().__init__()
        self.whole, self.group, self.name, self.reduce_results = whole.weight.data, group, name, row
        mine = group.my_part(whole.in_features if row else whole.out_features)
        self.weight = self.whole[:, mine] if row else self.whole[mine]
        self.bias = whole.bias if row or whole.bias is None else whole.bias.data[mine]
        self.adds_bias = not row or group.rank == 0

    def forward(self, x: Tensor) -> Tensor:
        out = F.linear(x, self.weight, self.bias if self.adds_bias else None)
        return self.group.all_reduce(out, self.name) if self.reduce_results else out


def _split(block: nn.Module, target: Target, group: Group) -> None:
    """Attention and MLPs alike: columns for every linear layer but the last, and rows for that."""
    names = [name for name, child in block.named_children() if isinstance(child, nn.Linear)]
    for name in names:
        setattr(
            block, name, ShardedLinear(getattr(block, name), group, f"{target.name(block)}.{name}", name == names[-1])
        )


def _reduce_output(block: nn.Module, target: Target, group: Group) -> None:
    name = target.name(block)
    block.register_forward_hook(lambda _, args, out: group.all_reduce(out, name))


def _split_experts(block: Any, target: Target, group: Group) -> None:
    experts = block.experts
    mine = group.my_part(experts.down_proj.shape[-1])
    experts.gate_up_proj.data = torch.cat([half[:, mine] for half in experts.gate_up_proj.data.chunk(2, 1)], 1)
    experts.down_proj.data = experts.down_proj.data[..., mine].contiguous()
    if hasattr(block, "shared_experts"):
        _split(block.shared_experts, target, group)
        block.shared_experts.down_proj.reduce_results = False
    _reduce_output(block, target, group)


def _full_width_norms(attention: Any) -> list[Any]:
    norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    return [norm for norm in norms if norm is not None and len(norm.weight) > attention.head_dim]


def _gather_for(norm: Any, name: str, group: Group) -> None:
    norm.forward = lambda x: type(norm).forward(norm, group.all_gather(x, name))[..., group.my_part(len(norm.weight))]


def shard(target: Target, group: Group) -> None:
    for layer in target.layers:
        _split(layer.self_attn, target, group)
        for norm in _full_width_norms(layer.self_attn):
            _gather_for(norm, target.name(norm), group)
        (_split_experts if hasattr(layer.mlp, "experts") else _split)(layer.mlp, target, group)
    head = target.model.lm_head
    vocabulary = head.out_features
    head.weight = nn.Parameter(F.pad(head.weight.data, (0, 0, 0, -vocabulary % (64 * group.size))))
    head.out_features = len(head.weight)
    target.model.lm_head = head = ShardedLinear(head, group, "lm_head", row=False)
    head.kept = vocabulary
    head.register_forward_hook(lambda _, args, out: group.all_gather(out, "lm_head")[..., : head.kept])


@_fault("shared experts reduced twice", LOGIC, "vllm#49366")
def shared_reduced_twice(target: Target) -> str:
    target.part("mlp.shared_experts").down_proj.reduce_results = True
    return target.name(target.part("mlp"))


@_fault("shared experts never reduced", LOGIC, "vllm#39181")
def shared_never_reduced(target: Target) -> str:
    block, shared = target.part("mlp"), target.part("mlp.shared_experts")
    block._forward_hooks.clear()
    _reduce_output(block.experts, target, shared.down_proj.group)
    return target.name(block)


@_fault("block reduced twice", LOGIC, "sglang#37199")
def block_reduced_twice(target: Target) -> str:
    _reduce_output(target.part("mlp"), target, target.model.lm_head.group)
    return target.name(target.part("mlp"))


@_fault("bias added on every rank", LOGIC, "torchtitan#4245")
def bias_on_every_rank(target: Target) -> str:
    if (projection := target.part("self_attn.o_proj")).bias is None:
        raise DoesNotApply("a bias")
    projection.adds_bias = True
    return target.name(target.part("self_attn"))


@_fault("gate/up cut contiguously", LOGIC, "vllm#3775")
def contiguous_gate_up(target: Target) -> str:
    block = target.part("mlp")
    mlp: Any = getattr(block, "shared_experts", block)
    if not hasattr(mlp, "gate_proj"):
        raise DoesNotApply("a gated MLP")
    fused = torch.cat([mlp.gate_proj.whole, mlp.up_proj.whole])
    mlp.gate_proj.weight, mlp.up_proj.weight = fused[mlp.gate_proj.group.my_part(len(fused))].chunk(2)
    return target.name(block)


@_fault("Q/K norm per shard", LOGIC, "exllamav3#141")
def norm_per_shard(target: Target) -> str:
    if not (norms := _full_width_norms(target.part("self_attn"))):
        raise DoesNotApply("a full-width Q/K norm")
    for norm in norms:
        del norm.forward
        norm.weight.data = norm.weight.data[target.model.lm_head.group.my_part(len(norm.weight))]
    return target.name(target.part("self_attn"))


@_fault("vocabulary padding in the softmax", LOGIC, "Megatron-LM#2370")
def vocabulary_padding(target: Target) -> str:
    target.model.lm_head.kept = None
    return "lm_head"


def skipped_collective(target: Target) -> None:
    projection = target.part("self_attn.o_proj")
    projection.reduce_results = projection.group.rank != 1


@_fault("partial sums rounded on each rank", NOISE, "pytorch#144359")
def sharding_alone(target: Target) -> None:
    """Every sharded model does that."""


@_fault("ranks summed in another order", NOISE, "vllm#57042")
def rotated_ranks(target: Target) -> None:
    def reduce(layer: Any, args: Any, part: Tensor) -> Tensor:
        first, *rest = layer.group.all_gather(part[..., None], layer.name).roll(1, -1).unbind(-1)
        return sum(rest, first)

    for layer in target.every(ShardedLinear):
        if layer.reduce_results:
            layer.reduce_results = False
            layer.register_forward_hook(reduce)
