"""Roundings and logic faults, in other architectures, that were set aside before the thresholds were set."""

from collections.abc import Callable
from functools import partial
from random import Random

import torch
import torch.nn.functional as F
from draws import (
    Families,
    after,
    around_softmax,
    before_attention,
    in_last_token,
    intercept,
    log_uniform,
    on_the_nearest_ties,
    replace_function,
    signed,
    some_linear,
    some_module,
)
from torch import Tensor

from aria_tiny_lab.core.models.parts import Target

Rounder = Callable[[Tensor], Tensor]


def rounded_queries(target: Target, draw: Random, rounder: Rounder) -> None:
    before_attention(target, lambda q, k, v: (rounder(q), k, v))


def rounded_keys_before_rope(target: Target, draw: Random, rounder: Rounder) -> None:
    attention = target.part("self_attn")
    replace_function(attention, "apply_rotary_pos_emb", lambda own, q, k, *rest: own(q, rounder(k), *rest))


def rounded_scores(target: Target, draw: Random, rounder: Rounder) -> None:
    def softmax(own: Callable, scores: Tensor) -> Tensor:
        is_masked = scores < -1e4
        return own(torch.where(is_masked, scores, rounder(scores.masked_fill(is_masked, 0))))

    around_softmax(target, softmax)


def rounded_weight(target: Target, draw: Random, rounder: Rounder) -> None:
    intercept(some_linear(target, draw), ["linear"], lambda own, x, w, *bias: own(x, rounder(w), *bias))


def rounded_frequencies(target: Target, draw: Random, rounder: Rounder) -> None:
    frequencies = target.model.model.rotary_emb.inv_freq
    frequencies.copy_(rounder(frequencies))


def rounded_residual(target: Target, draw: Random, rounder: Rounder) -> None:
    after(target.layer, rounder)


def rounded_inputs_of_experts(target: Target, draw: Random, rounder: Rounder) -> None:
    target.model.set_experts_implementation("eager")
    intercept(target.part("mlp.experts"), ["linear"], lambda own, x, *rest: own(rounder(x), *rest))


def rounded_reciprocal(target: Target, draw: Random, rounder: Rounder) -> None:
    intercept(target.norm, ["rsqrt"], lambda own, variance: rounder(own(variance)))


def rounded_logits(target: Target, draw: Random, rounder: Rounder) -> None:
    after(target.model.lm_head, rounder)


def every_product_of_the_mlp(target: Target, draw: Random, rounder: Rounder) -> None:
    target.part("mlp.down_proj")
    intercept(target.part("mlp"), ["linear", "mul"], lambda own, *args: rounder(own(*args)))


def rounded_partial_sums(target: Target, draw: Random, rounder: Rounder) -> None:
    parts = draw.choice([2, 4])

    def linear(own: Callable, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pairs = zip(x.float().chunk(parts, -1), weight.float().chunk(parts, -1), strict=True)
        return sum((rounder(F.linear(*pair)) for pair in pairs), 0 if bias is None else bias).to(x.dtype)

    intercept(some_linear(target, draw), ["linear"], linear)


def approximate_activation(target: Target, draw: Random) -> None:
    slope, own = 1 + signed(draw, 0.005, 0.1), target.part("mlp.act_fn").forward
    target.part("mlp.act_fn").forward = lambda x: own(x * slope) / slope


def centred_norm(target: Target, draw: Random) -> None:
    intercept(target.norm, ["pow"], lambda own, x, power: own(x - x.mean(-1, keepdim=True), power))


def capped_scores(target: Target, draw: Random) -> None:
    cap = log_uniform(draw, 5, 50)
    around_softmax(target, lambda own, x: own(torch.where(x < -1e4, x, (x / cap).tanh() * cap)))


def leaking_mask(target: Target, draw: Random) -> None:
    depth = log_uniform(draw, 3, 9)
    around_softmax(target, lambda own, scores: own(scores.clamp_min(-depth)))


def window_too_short(target: Target, draw: Random) -> None:
    def softmax(own: Callable, scores: Tensor) -> Tensor:
        scores = scores.clone()
        scores[..., 20:, 0] = -1e4
        return own(scores)

    around_softmax(target, softmax)


def slow_channels_not_rotated(target: Target, draw: Random) -> None:
    target.model.model.rotary_emb.inv_freq[-draw.randint(1, 6) :] = 0


def clamped_output(target: Target, draw: Random) -> None:
    sigmas = log_uniform(draw, 2, 3.5)
    after(some_module(target, draw), lambda out: out.clamp(-sigmas * out.std(), sigmas * out.std()))


def one_channel(target: Target, draw: Random) -> None:
    channel, factor = draw.randrange(32), 1 + signed(draw, 0.05, 1)
    after(
        some_module(target, draw),
        lambda out: out * torch.where(torch.arange(out.shape[-1]) == channel, factor, 1).to(out),
    )


def best_two_logits_swapped(target: Target, draw: Random) -> None:
    def swap(row: Tensor) -> Tensor:
        best = row.topk(2)
        return row.scatter(0, best.indices, best.values.flip(0))

    after(target.model.lm_head, partial(in_last_token, swap))


def token_mixed_with_the_one_before(target: Target, draw: Random) -> None:
    share = log_uniform(draw, 0.02, 1)

    def mix(out: Tensor) -> Tensor:
        return in_last_token(lambda row: row + share * (out[0, -2] - row), out)

    after(some_module(target, draw), mix)


def no_weight_on_a_tie(target: Target, draw: Random) -> None:
    factor = draw.choice([0, 0.5, 1.25])
    on_the_nearest_ties(target, lambda weights, experts, scores: (weights * factor, experts))


HELD_OUT = Families(
    ("mistral", "qwen3", "gemma2", "granite", "qwen3_moe"),
    (
        rounded_queries,
        rounded_keys_before_rope,
        rounded_scores,
        rounded_weight,
        rounded_frequencies,
        rounded_residual,
        rounded_inputs_of_experts,
        rounded_reciprocal,
        rounded_logits,
        every_product_of_the_mlp,
        rounded_partial_sums,
    ),
    (
        approximate_activation,
        centred_norm,
        capped_scores,
        leaking_mask,
        window_too_short,
        slow_channels_not_rotated,
        clamped_output,
        one_channel,
        best_two_logits_swapped,
        token_mixed_with_the_one_before,
        no_weight_on_a_tie,
    ),
)
