"""Draw a rounding or a small logic fault at random, and plant it in a small model.

The roundings here are done on the bits or by torch's own casts, and share no code with those that the diagnosis tries.
These are the families on which the thresholds were set. benchmarks/draws_held_out.py has those that were set aside.
"""

import copy
import random
import sys
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from support import small_model
from torch.overrides import TorchFunctionMode

from aria_tiny_lab import Report, diagnose, record
from aria_tiny_lab.core.models.parts import DoesNotApply, Target
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.course.faults.catalogue import record_as_engine

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
CONFIDENT = 1.0  # nats between the best token and the next
_EXPERTS = dict(num_experts=32, num_experts_per_tok=4, moe_intermediate_size=32, head_dim=32, norm_topk_prob=True)
_SETTINGS = {"qwen3_moe": _EXPERTS, "qwen3": dict(head_dim=32), "gemma2": dict(head_dim=32, query_pre_attn_scalar=32)}


def keep_bits(bits, mode, x):
    words, unit = x.float().contiguous().view(torch.int32), 1 << (23 - bits)
    if mode == "nearest":
        words = words + unit // 2 - 1 + ((words >> (23 - bits)) & 1)
    elif mode == "stochastic":
        words = words + torch.randint_like(words, unit)
    return (words & -unit).view(torch.float32).to(x.dtype)


def cast_to(dtype, x):
    return x.to(dtype).to(x.dtype)


def scaled_fp8(x):
    scale = x.float().abs().max() / 448
    return ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def int8_by_row(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-20) / 127
    return ((x.float() / scale).round() * scale).to(x.dtype)


def flushed_fp8(x):
    return cast_to(torch.float8_e4m3fn, x) * (x.abs() >= 2**-6)


def draw_rounder(draw, dtype):
    """One that is coarser than the dtype, or as fine and truncating."""
    own = {torch.float32: 15, torch.float16: 10, torch.bfloat16: 7}[dtype]
    bits = draw.randint(3, own - 1)
    rounders = {
        f"{bits} bits": partial(keep_bits, bits, "nearest"),
        f"{bits + 1} bits, truncated": partial(keep_bits, bits + 1, "truncated"),
        f"{bits} bits, stochastic": partial(keep_bits, bits, "stochastic"),
        "e4m3": partial(cast_to, torch.float8_e4m3fn),
        "e5m2": partial(cast_to, torch.float8_e5m2),
        "scaled e4m3": scaled_fp8,
        "flushed e4m3": flushed_fp8,
        "int8": int8_by_row,
    }
    if dtype != torch.bfloat16:
        rounders["bfloat16"] = partial(cast_to, torch.bfloat16)
    weights = [3 if "bits" in name and "stochastic" not in name else 1 for name in rounders]
    return draw.choices(list(rounders.items()), weights)[0]


def after(module, change):
    def hook(_, args, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)


def intercept(module, names, replacement):
    """Inside the module, `replacement(function, *args)` runs in place of each torch function with one of the names."""

    class Swap(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") in names:
                return replacement(partial(func, **kwargs or {}), *args)
            return func(*args, **kwargs or {})

    own = module.forward

    def forward(*args, **kwargs):
        with Swap():
            return own(*args, **kwargs)

    module.forward = forward


def replace_function(module, name, replacement):
    """While the module runs, `replacement(function, *args)` stands in for that function of its source file."""
    source, own = sys.modules[type(module).__module__], module.forward

    def forward(*args, **kwargs):
        with patch.object(source, name, partial(replacement, getattr(source, name))):
            return own(*args, **kwargs)

    module.forward = forward


def before_attention(target, change):
    """`change` takes and returns the queries, keys and values."""

    def attend(own, module, q, k, v, *rest, **more):
        return own(module, *change(q, k, v), *rest, **more)

    target.model.set_attn_implementation("eager")
    replace_function(target.part("self_attn"), "eager_attention_forward", attend)


def around_softmax(target, replacement):
    target.model.set_attn_implementation("eager")
    intercept(target.part("self_attn"), ["softmax"], replacement)


def some_module(target, draw):
    return target.part(draw.choice(["self_attn", "self_attn.v_proj", "self_attn.o_proj", "mlp", "input_layernorm"]))


def some_linear(target, draw):
    return target.part(draw.choice(["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]))


def rounded_output(target, draw, rounder):
    after(some_module(target, draw), rounder)


def rounded_operands(target, draw, rounder):
    intercept(some_linear(target, draw), ["linear"], lambda own, x, w, *bias: own(rounder(x), rounder(w), *bias))


def rounded_keys_and_values(target, draw, rounder):
    before_attention(target, lambda q, k, v: (q, rounder(k), rounder(v)))


def rounded_probabilities(target, draw, rounder):
    around_softmax(target, lambda own, *args: rounder(own(*args)))


def rounded_angles(target, draw, rounder):
    intercept(target.model.model.rotary_emb, ["cos", "sin"], lambda own, angles: own(rounder(angles)))


def rounded_activation(target, draw, rounder):
    after(target.part("mlp.act_fn"), rounder)


def rounded_variance(target, draw, rounder):
    intercept(target.norm, ["mean"], lambda own, *args: rounder(own(*args)))


def coarse_running_total(target, draw, rounder):
    block = draw.choice([1, 4, 16])

    def linear(own, x, weight, *bias):
        total = torch.zeros(*x.shape[:-1], len(weight), dtype=torch.bfloat16)
        for terms, weights in zip(x.float().split(block, -1), weight.float().split(block, -1), strict=True):
            total += F.linear(terms, weights).bfloat16()
        return (total + (0 if bias[0] is None else bias[0])).to(x.dtype)

    intercept(some_linear(target, draw), ["linear"], linear)


def log_uniform(draw, least, most):
    return least * (most / least) ** draw.random()


def signed(draw, least, most):
    return draw.choice([-1, 1]) * log_uniform(draw, least, most)


def gain(target, draw):
    factor = 1 + signed(draw, 0.002, 0.1)
    after(some_module(target, draw), lambda out: out * factor)


def wrong_eps(target, draw):
    name = "eps" if hasattr(target.norm, "eps") else "variance_epsilon"
    setattr(target.norm, name, getattr(target.norm, name) * draw.choice([0.1, 10, 1000]))


def wrong_softmax_scale(target, draw):
    target.part("self_attn").scaling *= 1 + signed(draw, 0.01, 0.3)


def wrong_activation(target, draw):
    target.part("mlp.act_fn").forward = draw.choice([F.gelu, F.mish, F.hardswish])


def wrong_rope_base(target, draw):
    frequencies = target.model.model.rotary_emb.inv_freq
    frequencies *= log_uniform(draw, 1.01, 10) ** -torch.linspace(0, 1, len(frequencies))


def in_last_token(change, out):
    if out.shape[1] > 1:
        out = out.clone()
        out[0, -1] = change(out[0, -1])
    return out


def single_entry(target, draw):
    channel, size = draw.randrange(32), signed(draw, 0.1, 3)

    def spoil(row):
        row[channel] += size * row.std()
        return row

    after(draw.choice([some_module(target, draw), target.model.lm_head]), partial(in_last_token, spoil))


def one_token(target, draw):
    factor = 1 + signed(draw, 0.03, 1)
    after(some_module(target, draw), partial(in_last_token, lambda row: row * factor))


def on_the_nearest_ties(target, change):
    """`change` takes and returns the weights and the experts of the two tokens whose choice was the narrowest."""
    gate = target.part("mlp.gate")

    def route(_, args, outputs):
        first, weights, experts = (each.clone() for each in outputs)
        scores = F.linear(args[0].flatten(0, -2), gate.weight)
        best = scores.topk(experts.shape[-1] + 1).values
        tied = (best[:, -2] - best[:, -1]).argsort()[:2]
        weights[tied], experts[tied] = change(weights[tied], experts[tied], scores[tied])
        return first, weights, experts

    gate.register_forward_hook(route)


def worst_experts_on_a_tie(target, draw):
    on_the_nearest_ties(target, lambda weights, experts, scores: (weights, (-scores).topk(experts.shape[-1]).indices))


class Families(NamedTuple):
    models: tuple[str, ...]
    roundings: tuple
    bugs: tuple


TUNING = Families(
    ("llama", "mixtral", "qwen2"),
    (
        rounded_output,
        rounded_operands,
        rounded_keys_and_values,
        rounded_probabilities,
        rounded_angles,
        rounded_activation,
        rounded_variance,
        coarse_running_total,
    ),
    (
        gain,
        wrong_eps,
        wrong_softmax_scale,
        wrong_activation,
        wrong_rope_base,
        single_entry,
        one_token,
        worst_experts_on_a_tie,
    ),
)


@cache
def reference_model(kind):
    """Its head is steep enough for some first choices to be confident."""
    model = small_model(
        kind, hidden_size=128, intermediate_size=192, tie_word_embeddings=False, **_SETTINGS.get(kind, {})
    )
    model.requires_grad_(False).lm_head.weight.mul_(4)
    return model


def in_dtype(model, dtype):
    """As `from_pretrained` would load it, which leaves RoPE's frequencies in float32."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


class Outcome(NamedTuple):
    about: str
    is_rounding: bool
    changes_a_confident_choice: bool
    changes_experts: bool  # at a tie, the last bit can do that, and then change any choice
    report: Report


def _logits_and_experts(model, ids):
    chosen = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".gate"):
                hooks.enter_context(module.register_forward_hook(lambda _, args, out: chosen.append(out[-1].sort()[0])))
        return model(ids).logits.float(), chosen


def _what_it_changes(sound, spoilt, trace):
    logits, experts = _logits_and_experts(sound, trace.input_ids)
    best = logits.topk(2)
    is_confident = best.values[..., 0] - best.values[..., 1] > CONFIDENT
    other_choice = is_confident & (trace.output("logits").argmax(-1) != best.indices[..., 0])
    return bool(other_choice.any()), not all(map(torch.equal, experts, _logits_and_experts(spoilt, trace.input_ids)[1]))


def run_draw(seed, families=TUNING):
    """Even seeds plant a rounding, and odd ones a logic fault."""
    draw, is_rounding = random.Random(seed), seed % 2 == 0
    plant, dtype = draw.choice(families.roundings if is_rounding else families.bugs), draw.choice(DTYPES)
    name, rounder = draw_rounder(draw, dtype) if is_rounding else ("", None)
    while True:
        kind = draw.choice(families.models)
        target = Target(in_dtype(reference_model(kind), dtype), draw.randrange(2))
        try:
            plant(target, draw, rounder) if is_rounding else plant(target, draw)
            break
        except DoesNotApply:
            continue
    ids, steps = random_tokens(200, *draw.choice([(1, 48), (2, 24), (3, 32)]), seed), draw.choice([0, 0, 2])
    as_engine = draw.random() < 1 / 3
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        trace = (
            record_as_engine(target.model, ids, steps) if as_engine else record(target.model, ids, decode_steps=steps)
        )
    about = f"seed {seed}: {plant.__name__} {name}, {kind}, {dtype}{', as an engine' * as_engine}"
    changes = _what_it_changes(in_dtype(reference_model(kind), dtype), target.model, trace)
    return Outcome(about, is_rounding, *changes, diagnose(reference_model(kind), trace))
