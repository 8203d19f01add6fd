"""One small fault for each kind of cause that no catalogued fault has."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import small_model

from aria_tiny_lab import diagnose, record
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.course.faults.catalogue import record_as_engine
from aria_tiny_lab.tool.diagnosis.vision import IMAGE, wrong_image_tokens
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs

IDS = random_tokens(200, 2, 24)
MLP = "model.layers.0.mlp"


def pair(kind="llama", **settings):
    model = small_model(kind, **settings).requires_grad_(False)
    return model, copy.deepcopy(model)


def factors(*shape):
    return 1.1 + torch.rand(shape, generator=torch.Generator().manual_seed(0))


def by_token(values):
    return factors(*values.shape[:-1], 1)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("token scale", lambda out: out * by_token(out)),
        ("channel scale", lambda out: out * factors(64)),
        ("token shift", lambda out: out + by_token(out)),
        ("shard scale", lambda out: out * factors(*out.shape[:-1], 4).repeat_interleave(16, -1)),
    ],
)
def test_a_formula_is_named(kind, change):
    model, candidate = pair()
    candidate.get_submodule(MLP).register_forward_hook(lambda _, args, out: change(out))
    report = diagnose(model, record(candidate, IDS))
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", MLP, kind)


def test_a_scale_on_one_branch_is_named():
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32)
    model, candidate = pair("qwen2_moe", **experts)
    candidate.get_submodule(MLP).shared_expert_gate.weight.neg_()
    report = diagnose(model, record_as_engine(candidate, IDS, 0))
    assert (report.location, report.cause_kind) == (MLP, "branch scale"), report


def test_other_experts_are_named():
    model, candidate = pair("mixtral", num_local_experts=4)

    def with_the_next_experts(_, args, out):
        logits, weights, chosen = out
        return logits, weights, (chosen + 1) % 4

    candidate.get_submodule(MLP).gate.register_forward_hook(with_the_next_experts)
    assert diagnose(model, record(candidate, IDS)).cause_kind == "other choice"


@pytest.mark.parametrize(("kind", "padded", "causal"), [("not causal", 0, False), ("padding", 6, True)])
def test_a_wrong_mask_is_named(kind, padded, causal):
    model, candidate = pair()
    visible = torch.ones(1, 1, 24, 24, dtype=torch.bool)
    visible = visible.tril() if causal else visible
    candidate.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, given: (args, given | {"attention_mask": visible}), with_kwargs=True
    )
    mask = torch.ones_like(IDS)
    mask[0, :padded] = 0
    assert diagnose(model, record(candidate, IDS, attention_mask=mask)).cause_kind == kind


def test_padding_that_is_left_in_the_vocabulary_is_named():
    model, candidate = pair()
    candidate.lm_head.register_forward_hook(lambda _, args, out: F.pad(out, (0, 8)))
    report = diagnose(model, record(candidate, IDS))
    assert (report.cause_kind, report.cause_numbers) == ("vocabulary padding", {"columns": 8})


@pytest.mark.parametrize(("kind", "scale"), [("underflow", 2.0**-18), ("overflow", 2.0**14)])
def test_squares_outside_float16s_range_are_named(kind, scale):
    model, _ = pair(rms_norm_eps=1e-14)
    model.model.embed_tokens.weight.mul_(scale)
    candidate = copy.deepcopy(model)
    norm = candidate.model.layers[0].input_layernorm
    norm.forward = lambda x: norm.weight * x * (x.square().half().float().mean(-1, keepdim=True) + 1e-14).rsqrt()
    report = diagnose(model, record(candidate, IDS))
    assert (report.verdict, report.cause_kind) == ("precision defect", kind), report


def raised(logits, positions, rank, by):
    """The token of that rank, at those positions."""
    changed = logits.clone()
    changed[positions, logits[positions].argsort(-1, descending=True)[:, rank]] += by
    return changed


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("most positions", lambda logits: logits + factors(*logits.shape)),
        ("some positions", lambda logits: logits.index_add(0, torch.tensor([9, 40]), 0.2 * factors(2, 300))),
        ("confident choice", lambda logits: raised(logits, [9], 1, 12)),
        ("some tokens", lambda logits: logits + 0.5 * (torch.arange(300) == 7)),
    ],
)
def test_a_pattern_in_the_outputs_is_named(kind, change):
    logits = 2 * torch.randn(64, 300, generator=torch.Generator().manual_seed(0))
    logits[:, 7] = 5
    logits[9, 0] = 12
    assert compare_logprobs(logits, change(logits), "float32").cause_kind == kind


def test_a_single_wrong_logit_is_named_where_router_flips_excuse_a_whole_position():
    logits = 2 * torch.randn(64, 300, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert compare_logprobs(logits, raised(logits, [20], 5, 1.5), "bfloat16", moe=True).cause_kind == "single entries"


def test_other_tokens_for_an_image_are_named():
    request = SimpleNamespace(has_image=True, prompt_length=4)
    from_transformers = {f"{IMAGE}input_ids": torch.tensor([[1, 9, 9, 9, 2]])}
    trace = SimpleNamespace(requests=[request], input_ids=torch.tensor([[1, 9, 9, 2]]), attachments=from_transformers)
    found = wrong_image_tokens(trace)
    assert (found.kind, found.numbers) == ("image tokens", {"first": 3})
