"""Faults and harmless changes that need one process. Each changes the model in place; a fault returns where it is."""

import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aria_tiny_lab.core.casts import Rounding, to_bfloat16
from aria_tiny_lab.core.models.parts import DoesNotApply, Target, is_norm
from aria_tiny_lab.course.faults.fault import LOGIC, NOISE, PRECISION, InModel, adding_to

FAULTS: list[InModel] = []
_fault = partial(adding_to, FAULTS)
_UNBIASED = "Any errors are a few ULPs at most, and show no lean toward zero or away from it."


def _after(module: nn.Module, change: Callable[[Any], Any]) -> None:
    module.register_forward_hook(lambda _, args, output: change(output))


def _replace_linear(module: nn.Module, linear: Callable[..., Tensor]) -> None:
    """Make the module's own forward pass call `linear` wherever it calls F.linear."""

    class Swap(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return (linear if func is F.linear else func)(*args, **(kwargs or {}))

    def forward(*args: Any, **kwargs: Any) -> Any:
        with Swap():
            return type(module).forward(module, *args, **kwargs)

    module.forward = forward


def _try_router(target: Target) -> Tensor | tuple[Tensor, ...]:
    """What it returns for one token."""
    gate = target.part("mlp.gate")
    return gate(torch.zeros(1, 1, gate.weight.shape[1], dtype=target.model.dtype, device=gate.weight.device))


def _norm_with_one_cast(norm: Any, cast: Callable[[Tensor], Tensor]) -> None:
    def forward(x: Tensor) -> Tensor:
        return cast(wide(x.float())).to(x.dtype)

    wide = copy.deepcopy(norm).float()
    norm.forward = forward


@_fault(
    "routed scale applied twice",
    LOGIC,
    "vllm#24119",
    tell="The error is one fixed multiple of the routed experts' output.",
)
def routed_scale_twice(target: Target) -> str:
    _after(target.part("mlp.experts"), lambda routed: routed * 2.5)
    return target.name(target.part("mlp.experts"))


@_fault(
    "top-k not renormalised",
    LOGIC,
    "torchtitan#1448",
    tell="Each token's expert weights are multiplied by a factor of its own.",
)
def skip_renormalisation(target: Target) -> str:
    gate = target.part("mlp.gate")

    def unnormalised(_: nn.Module, args: tuple[Tensor], output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        first, weights, chosen = output  # the first is logits in some releases, and probabilities in others
        logits = F.linear(args[0].flatten(0, -2).float(), gate.weight.float())
        scores = logits.sigmoid() if hasattr(gate, "e_score_correction_bias") else logits.softmax(-1)
        return first, weights * scores.gather(1, chosen).sum(-1, keepdim=True).to(weights.dtype), chosen

    if not getattr(gate, "norm_topk_prob", True) or not isinstance(_try_router(target), tuple):
        raise DoesNotApply("renormalisation in the router")
    gate.register_forward_hook(unnormalised)
    return target.name(gate)


@_fault(
    "RoPE channels paired wrongly",
    LOGIC,
    "vllm#42765",
    tell="Position 0 can attend only to itself, so it alone is right.",
)
def rope_pairs(target: Target) -> str:
    """Rotate channels 2i and 2i+1 together, where the weights expect i and i + half."""
    attention = target.part("self_attn")

    source = sys.modules[type(attention).__module__]
    right = source.apply_rotary_pos_emb

    def wrong(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        channel, rotated = torch.arange(q.shape[-1], device=q.device), cos.shape[-1]
        order = torch.cat([channel[:rotated:2], channel[1:rotated:2], channel[rotated:]])
        return right(q[..., order], k[..., order], cos, sin)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with patch.object(source, "apply_rotary_pos_emb", wrong):
            return type(attention).forward(attention, *args, **kwargs)

    attention.forward = forward
    return target.name(attention)


@_fault(
    "eps ten times too small",
    LOGIC,
    "llama.cpp#2374",
    tell="Each token is scaled a little, and the small ones most: tiny, but a different formula.",
    needs_float32=True,
)
def smaller_eps(target: Target) -> str:
    """A wrong constant is wrong in every norm."""
    called: list[nn.Module] = []
    norms = list(filter(is_norm, target.model.modules()))
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(lambda module, _: called.append(module)))
        target.model(torch.ones(1, 1, dtype=torch.long, device=target.model.device))
    for norm in norms:
        field = "eps" if hasattr(norm, "eps") else "variance_epsilon"
        setattr(norm, field, getattr(norm, field) / 10)
    return target.name(called[0])


@_fault(
    "positions restart in decoding",
    LOGIC,
    "transformers#15751",
    tell="The prefill is right, and every decoded token is wrong.",
)
def restart_positions(target: Target) -> str:
    rotary = target.model.get_decoder().rotary_emb
    rotary.forward = lambda x, position_ids: type(rotary).forward(rotary, x, position_ids - position_ids[:, :1])
    return target.name(rotary)


def large_activations(target: Target) -> None:
    """No fault by itself: both models get it, and it is fine in bfloat16 and float32."""
    for name, factor in (("v_proj", 300), ("o_proj", 3000)):
        target.part(f"self_attn.{name}").weight.data *= factor


@_fault(
    "float16 overflow",
    PRECISION,
    "vllm#13232",
    prepare=large_activations,
    tell="Values beyond 65,504 become infinite, though the formula is right.",
)
def float16_overflow(target: Target) -> str:
    _after(target.part("self_attn.o_proj"), lambda out: out.half().to(out.dtype))
    return target.name(target.part("self_attn.o_proj"))


@_fault(
    "router logits in bfloat16",
    PRECISION,
    "sglang#33764",
    tell="The router's scores keep 8 significant bits, though the formula is right.",
    needs_float32=True,
)
def bfloat16_router(target: Target) -> str:
    gate = target.part("mlp.gate")
    if _try_router(target)[0].dtype == torch.bfloat16:
        raise DoesNotApply("the router is bfloat16 already")
    _replace_linear(gate, lambda x, *weights: F.linear(x, *weights).bfloat16().to(x.dtype))
    return target.name(gate)


@_fault(
    "truncating cast",
    PRECISION,
    "aiter#5151",
    tell="Every error is under one bfloat16 step, and every one points toward zero.",
)
def truncating_norm(target: Target) -> str:
    _norm_with_one_cast(target.norm, lambda out: to_bfloat16(out, Rounding.TRUNCATE))
    return target.name(target.norm)


def _linear_in_pieces(order: Callable[[range], Any]) -> Callable[..., Tensor]:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        xs, ws = x.float().chunk(4, -1), weight.float().chunk(4, -1)
        total: Any = sum(F.linear(xs[i], ws[i]) for i in order(range(len(xs))))
        return (total if bias is None else total + bias).to(x.dtype)

    return linear


@_fault("another chunking of sums", NOISE, "vllm#48272", tell=_UNBIASED)
def other_chunking(target: Target) -> None:
    """A matrix kernel cuts its sums differently for another batch size."""
    for module in target.every(nn.Linear):
        _replace_linear(module, _linear_in_pieces(iter))


def tie_router(target: Target) -> None:
    """No fault by itself: both models get three experts whose scores lie within rounding of each other."""
    if gate := getattr(target.part("mlp"), "gate", None):
        nudge = torch.randn(3, gate.weight.shape[1], generator=torch.Generator().manual_seed(0))
        gate.weight.data[:3] = gate.weight.data[0] * (
            1 + torch.finfo(gate.weight.dtype).eps * nudge.to(gate.weight.device)
        )


@_fault(
    "another sum order at a tie",
    NOISE,
    "vllm#57365",
    prepare=tie_router,
    tell=f"{_UNBIASED} If a token changes experts, their scores were tied to within rounding.",
)
def other_sum_order(target: Target) -> None:
    for module in filter(None, (target.model.get_output_embeddings(), getattr(target.part("mlp"), "gate", None))):
        _replace_linear(module, _linear_in_pieces(reversed))


@_fault("eager attention", NOISE, tell=_UNBIASED)
def eager_attention(target: Target) -> None:
    target.model.set_attn_implementation("eager")


@_fault("norms that cast once", NOISE, tell=_UNBIASED)
def one_cast_norms(target: Target) -> None:
    for norm in filter(is_norm, target.model.modules()):
        _norm_with_one_cast(norm, lambda out: out)


@_fault("no change", NOISE)
def no_change(target: Target) -> None:
    """The control."""
