import copy

import pytest
import torch
from support import small_model

from aria_tiny_lab import Report, diagnose, record
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.incidents.rms_norm.kernels import get_kernel
from aria_tiny_lab.tool.findings import UNEXPLAINED

IDS = random_tokens(200, 3, 24)
MASK = (torch.arange(24) >= torch.tensor([[0], [5], [11]])).long()
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CHANNELS = torch.linspace(0.5, 1.5, 64)


def changed(model, name, change):
    model = copy.deepcopy(model)
    model.get_submodule(name).register_forward_hook(lambda module, args, out: change(out))
    return model


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "qwen2_moe", "gpt_neox", "mamba"])
def test_an_honest_run_with_padding_and_decoding_is_noise(kind, dtype):
    small = {"qwen2_moe": dict(num_experts=6, moe_intermediate_size=32, shared_expert_intermediate_size=32)}
    model, candidate = (small_model(kind, **small.get(kind, {})) for _ in range(2))
    report = diagnose(model, record(candidate.to(dtype), IDS, attention_mask=MASK, decode_steps=3))
    assert (report.verdict, report.location, report.cause) == ("rounding noise", None, None), report
    assert "would have seen" in str(report)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("place", "change", "cause"),
    [
        ("model.layers.1.mlp", lambda out: out * 1.05, "gain"),
        ("model.layers.0.self_attn.o_proj", lambda out: out + (CHANNELS - 1).to(out) / 2, "added bias"),
        ("model.layers.1.input_layernorm", lambda out: out * CHANNELS.to(out), "per-channel"),
        ("model.layers.0.mlp", lambda out: out * (1 + out[..., :1].tanh() / 2), "per-token"),
        ("model.embed_tokens", lambda out: out * 8, "8.00 times"),
        ("model.norm", lambda out: out / 2, "0.50 times"),
        ("lm_head", lambda out: out * 0.8, "0.80 times"),
        ("model.layers.1.mlp", lambda out: out.roll(1, -1), None),
    ],
)
def test_a_logic_bug_gets_its_place_and_cause(place, change, cause, dtype):
    model = small_model(dtype=dtype)
    report = diagnose(model, record(changed(model, place, change), IDS))
    assert (report.verdict, report.location) == ("logic bug", place)
    assert cause in report.cause if cause else report.cause is None and "no known kind" in str(report)


def test_too_few_bits_is_a_precision_defect():
    model = small_model()
    report = diagnose(model, record(changed(model, "model.layers.1.mlp", lambda out: out.half().float()), IDS))
    assert (report.verdict, report.location) == ("precision defect", "model.layers.1.mlp")
    assert "too few bits" in report.cause


def test_a_wrong_residual_add_is_found_between_modules():
    model, candidate = (small_model("granite", residual_multiplier=m) for m in (0.5, 0.6))
    report = diagnose(model, record(candidate, IDS))
    assert (report.verdict, report.location) == ("logic bug", "model.layers.0")
    assert "self_attn counted 1.20 times" in report.cause


def test_an_ignored_window_depends_on_position():
    model, candidate = (small_model("mistral", sliding_window=window) for window in (8, None))
    assert "positions 0 to 7 are right" in diagnose(model, record(candidate, IDS)).cause


def test_the_reference_is_left_as_it_was_found():
    model = small_model("mixtral").train()
    state, attention = copy.deepcopy(model.state_dict()), model.config._attn_implementation
    diagnose(model, record(small_model("mixtral", torch.bfloat16), IDS))
    assert model.training and model.config._attn_implementation == attention
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_report_draws_itself_and_keeps_text_as_text():
    rows = diagnose(small_model(), record(small_model(), IDS)).rows
    report = Report([UNEXPLAINED.at("<script>$x^$\x1b")], rows=rows)
    assert "<script>" not in report._repr_html_() and "<img" in report._repr_html_() and "\x1b" not in str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("judged_on", ["cpu", "cuda"])
def test_a_gpu_run_is_judged_on_either_device(kind, dtype, judged_on):
    reference, candidate = small_model(kind).to(judged_on), small_model(kind, dtype).cuda()
    assert diagnose(reference, record(candidate, IDS, attention_mask=MASK, decode_steps=3)).verdict == "rounding noise"
    faulty = changed(candidate, "model.layers.1.mlp", lambda out: out * 1.05)
    assert diagnose(reference, record(faulty, IDS)).location == "model.layers.1.mlp"


@pytest.mark.triton
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_truncating_kernel_is_a_precision_defect(device):
    reference, candidate = (small_model(dtype=torch.bfloat16).to(device) for _ in range(2))
    norm, kernel = candidate.model.layers[0].input_layernorm, get_kernel("triton-truncate")
    norm.forward = lambda x: kernel(x, norm.weight, norm.variance_epsilon)
    report = diagnose(reference, record(candidate, IDS))
    assert (report.verdict, report.location) == ("precision defect", "model.layers.0.input_layernorm")
    assert "truncation" in report.cause
