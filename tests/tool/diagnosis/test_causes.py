"""Each kind of fault gets its place and its name, from a transformers model's trace and from an engine's."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from support import small_model

from aria_tiny_lab import diagnose, record
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.course.faults.catalogue import record_as_engine
from aria_tiny_lab.incidents.rms_norm.norm_arithmetic import Accumulation, Arithmetic

IDS = random_tokens(200, 2, 24)
both_recorders = pytest.mark.parametrize("recorder", [record, lambda model, ids: record_as_engine(model, ids, 0)])
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def pair(kind="llama", dtype=torch.float32, **settings):
    model = small_model(kind, dtype, **settings).requires_grad_(False)
    return model, copy.deepcopy(model)


def test_a_fault_in_the_prefill_leads_and_one_in_decoding_is_named_too():
    model, candidate = pair()
    candidate.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out * (2 if out.shape[1] == 1 else 1))
    only_decoding = diagnose(model, record(candidate, IDS, decode_steps=3))
    assert only_decoding.location == "model.layers.0.mlp" and "the prefill is right" in only_decoding.cause
    candidate.model.layers[1].mlp.register_forward_hook(lambda _, args, out: out * 1.1)
    both = diagnose(model, record(candidate, IDS, decode_steps=3))
    assert both.location == "model.layers.1.mlp" and "prefill is right" not in str(both)
    assert "another fault, only in decoding, at model.layers.0.mlp" in str(both)


@pytest.mark.parametrize(
    ("share", "is_norm_seen", "verdict"),
    [(0.75, True, "rounding noise"), (0.75, False, "inconclusive"), (1, True, "logic bug"), (1, False, "logic bug")],
)
def test_an_mlp_that_returns_two_parts_is_judged_by_what_follows(share, is_norm_seen, verdict):
    model, candidate = pair()
    layer = candidate.model.layers[0]
    layer.mlp.shared_expert = torch.nn.Identity()
    layer.mlp.register_forward_hook(lambda _, args, out: (out * 0.25, out * share))
    norm = layer.post_attention_layernorm if is_norm_seen else layer.post_attention_layernorm.forward

    def join_the_parts(hidden, **others):
        hidden = hidden + layer.self_attn(layer.input_layernorm(hidden), **others)[0]
        return hidden + sum(layer.mlp(norm(hidden)))

    layer.forward = join_the_parts
    assert diagnose(model, record_as_engine(candidate, IDS, 0)).verdict == verdict


@both_recorders
def test_code_between_two_modules_is_not_blamed_on_the_next(recorder):
    model, candidate = (small_model("granite", embedding_multiplier=factor) for factor in (2.0, 3.0))
    report = diagnose(model, recorder(candidate, IDS))
    assert (report.verdict, report.location) == ("logic bug", "model")
    assert "in the code between model.embed_tokens and" in str(report) and "1.50 times" in report.cause


@both_dtypes
@pytest.mark.parametrize("block", [1, 8])
def test_a_product_summed_in_bfloat16_is_a_precision_defect(dtype, block):
    model, candidate = pair(dtype=dtype, intermediate_size=8192)
    down = candidate.model.layers[1].mlp.down_proj

    def coarse(x):
        total = torch.zeros(*x.shape[:-1], len(down.weight), dtype=torch.bfloat16)
        for terms, weights in zip(x.float().split(block, -1), down.weight.float().split(block, -1), strict=True):
            total += F.linear(terms, weights).bfloat16()
        return total.to(x.dtype)

    down.forward = coarse
    report = diagnose(model, record(candidate, IDS))
    assert (report.verdict, report.location) == ("precision defect", "model.layers.1.mlp.down_proj"), report


@both_recorders
def test_a_norm_that_sums_in_bfloat16_is_a_precision_defect(recorder):
    model, candidate = pair(dtype=torch.bfloat16, hidden_size=4096, head_dim=16, num_hidden_layers=1)
    norm, coarse = candidate.model.norm, Arithmetic(accumulation=Accumulation.SEQUENCE)
    norm.forward = lambda x: coarse(x, norm.weight, norm.variance_epsilon)
    report = diagnose(model, recorder(candidate, IDS))
    assert (report.verdict, report.location, report.cause_kind) == ("precision defect", "model.norm", "coarse sum")


@pytest.mark.parametrize("rank", [1, 4, 16])
@pytest.mark.parametrize("size", [0.0035, 0.035])
def test_a_wrong_lora_scale_is_a_logic_bug_that_names_its_tensor(size, rank):
    model, candidate = pair()
    weight, generator = candidate.model.layers[1].self_attn.v_proj.weight, torch.Generator().manual_seed(rank)
    delta = torch.randn(len(weight), rank, generator=generator) @ (torch.rand(rank, 64, generator=generator) - 0.5)
    weight += size * weight.norm() / delta.norm() * delta
    report = diagnose(model, record(candidate, IDS))
    assert (report.verdict, report.cause_kind) == ("logic bug", "other weights")
    assert "model.layers.1.self_attn.v_proj.weight" in report.cause and "not as rounding would" in report.cause


def levels(weight, top):
    scale = weight.abs().amax(1, keepdim=True) / top
    return (weight / scale).round() * scale


@pytest.mark.parametrize(
    ("change", "verdict", "how"),
    [
        (lambda w: w.bfloat16(), "precision defect", "as rounding them would"),
        (lambda w: w.half(), "precision defect", "as rounding them would"),
        (lambda w: levels(w, 127), "precision defect", "as rounding them would"),
        (lambda w: levels(w, 7), "precision defect", "as rounding them would"),
        (lambda w: (w * 700).to(torch.float8_e4m3fn).float() / 700, "precision defect", "as rounding them would"),
        (lambda w: w * 1.02, "logic bug", "is 1.02 times the reference's"),
        (lambda w: w * 0, "logic bug", "is zero"),
        (lambda w: w.roll(1, 0), "logic bug", "not as rounding would"),
    ],
)
def test_when_a_weight_differs_the_cause_says_which_and_how(change, verdict, how):
    model, candidate = pair()
    weight = candidate.model.layers[0].mlp.up_proj.weight
    weight.copy_(change(weight))
    report = diagnose(model, record(candidate, IDS))
    assert report.verdict == verdict and "layers.0.mlp.up_proj.weight" in report.cause and how in report.cause


@both_recorders
@both_dtypes
@pytest.mark.parametrize("factor", [0.25, 1.4, 4])
def test_a_wrong_softmax_scale_is_named_with_its_factor(recorder, dtype, factor):
    model, candidate = pair(dtype=dtype)
    candidate.model.layers[1].self_attn.scaling *= factor
    if recorder is not record:  # an engine's attention kernel is seen through its row-parallel layer
        projection = candidate.model.layers[1].self_attn.o_proj
        projection.__class__, projection.reduce_results = type("RowParallelLinear", (torch.nn.Linear,), {}), True
    report = diagnose(model, recorder(candidate, IDS))
    assert (report.location, report.cause_kind) == ("model.layers.1.self_attn", "softmax scale"), report
    assert report.cause_numbers["factor"] == pytest.approx(factor, rel=0.02)


@both_dtypes
def test_a_wrong_gqa_repeat_is_named(dtype, monkeypatch):
    model, candidate = pair(dtype=dtype)
    candidate.set_attn_implementation("eager")
    with monkeypatch.context() as patch:
        patch.setattr(
            sys.modules[type(model).__module__], "repeat_kv", lambda heads, times: heads.repeat(1, times, 1, 1)
        )
        trace = record(candidate, IDS)
    report = diagnose(model, trace)
    assert (report.location, report.cause_kind) == ("model.layers.0.self_attn", "KV repeat")


@both_dtypes
def test_a_dropped_bias_is_named(dtype):
    model, candidate = pair("qwen2", dtype)
    candidate.model.layers[1].self_attn.k_proj.bias = None
    cause = diagnose(model, record(candidate, IDS)).cause
    assert cause.startswith("an added bias that cancels model.layers.1.self_attn.k_proj.bias") and "dropped" in cause


@both_recorders
@both_dtypes
def test_the_embedding_used_as_the_head_is_named(recorder, dtype):
    model, candidate = pair(dtype=dtype)
    candidate.lm_head.weight = candidate.model.embed_tokens.weight
    report = diagnose(model, recorder(candidate, IDS))
    assert (report.location, report.cause_kind) == ("lm_head", "tied head")


def test_a_tied_head_that_loses_its_bias_is_not_blamed_on_the_tie():
    model, candidate = pair()
    for each in (model, candidate):
        each.lm_head.weight = each.model.embed_tokens.weight
    model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, model.lm_head.out_features))
    report = diagnose(model, record(candidate, IDS))
    assert (report.location, report.cause_kind) == ("lm_head", "dropped bias")


@both_recorders
def test_a_misloaded_embedding_is_a_fault_and_not_another_model(recorder):
    model, candidate = pair()
    candidate.model.embed_tokens.weight.copy_(model.model.embed_tokens.weight.roll(7, 0))
    report = diagnose(model, recorder(candidate, IDS))
    assert (report.verdict, report.location) == ("logic bug", "model.embed_tokens")
    assert "model.embed_tokens.weight" in report.cause
