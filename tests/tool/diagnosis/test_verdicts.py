"""A verdict is earned: no wrong entry, tie, patch or graph passes unjudged, and a rounding is named by repeating it."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from draws import (
    after,
    around_softmax,
    before_attention,
    cast_to,
    in_dtype,
    int8_by_row,
    intercept,
    keep_bits,
    on_the_nearest_ties,
    reference_model,
    run_draw,
)
from hypothesis import given, strategies as st
from support import small_model
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

from aria_tiny_lab import Trace, diagnose, record
from aria_tiny_lab.core.models.parts import Target
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.course.faults.catalogue import record_as_engine
from aria_tiny_lab.tool.diagnosis.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FORMATS
from aria_tiny_lab.tool.findings import Coverage, decide, doubt, logic_bug, precision_defect

IDS = random_tokens(200, 2, 32)
both_recorders = pytest.mark.parametrize("recorder", [record, lambda model, ids: record_as_engine(model, ids, 0)])
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
in_fp8 = partial(cast_to, torch.float8_e4m3fn)


def pair(dtype=torch.float32, kind="llama"):
    return reference_model(kind), Target(in_dtype(reference_model(kind), dtype), 1)


def summary(report):
    return report.verdict, report.location, report.cause_kind


def test_the_gravest_and_earliest_finding_decides_and_nothing_compared_is_never_clean():
    unsure, coarse = doubt("a", "A."), precision_defect("b", "B.")
    wrong, later = logic_bug("c", "C."), logic_bug("d", "D.")
    compared = Coverage(comparisons=1)
    assert decide([], compared) == ("rounding noise", None)
    assert decide([], Coverage()).verdict == "inconclusive"
    assert decide([unsure], compared) == ("inconclusive", unsure)
    assert decide([unsure, coarse], compared) == ("precision defect", coarse)
    assert decide([coarse, wrong, later, unsure], compared) == ("logic bug", wrong)


@given(st.integers(0, 2**31), st.integers(-26, 5))
def test_the_formats_round_as_torch_casts_do(seed, exponent):
    values = torch.randn(256, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    casts = {BFLOAT16: torch.bfloat16, FLOAT16: torch.float16, E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}
    for format, dtype in casts.items():
        assert torch.equal(format.round(values), values.to(dtype).float()), format
        assert torch.equal(format.round(values.double()), values.to(dtype).double()), format


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_every_format_passes_over_a_mask_and_leaves_its_input_alone(dtype):
    values = torch.randn(4, 40, generator=torch.Generator().manual_seed(0)).to(dtype)
    values[0, :2] = 0
    masked = values.clone()
    masked[0, :2] = torch.tensor([-torch.inf, torch.finfo(dtype).min], dtype=dtype)
    before = values.clone()
    for format in FORMATS:
        expected = format.round(values)
        expected[0, :2] = masked[0, :2]
        assert torch.equal(format.round(masked), expected) and torch.equal(values, before), format


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_a_drawn_rounding_is_no_logic_bug_and_a_drawn_bug_is_no_precision_defect(seed):
    outcome = run_draw(seed)
    assert outcome.report.verdict != ("logic bug" if outcome.is_rounding else "precision defect"), outcome
    if outcome.changes_a_confident_choice and not outcome.changes_experts:
        assert outcome.report.verdict != "rounding noise", outcome


def swap_best_two(logits):
    best = logits.topk(2)
    return logits.scatter(-1, best.indices, best.values.flip(-1))


def lift_one(logits):
    logits[1, 7, 123] += 3
    return logits


@both_recorders
@pytest.mark.parametrize("spoil", [swap_best_two, lift_one])
def test_a_few_wrong_logits_do_not_vanish_in_a_large_vocabulary(spoil, recorder):
    reference = small_model(vocab_size=30000).requires_grad_(False)
    reference.lm_head.weight.mul_(4)
    candidate = in_dtype(reference, torch.bfloat16)
    after(candidate.lm_head, spoil)
    report = diagnose(reference, recorder(candidate, IDS))
    assert summary(report) == ("logic bug", "lm_head", "entries"), report
    assert spoil is swap_best_two or "token id 123 at sequence 1, position 7" in report.cause


@both_dtypes
def test_a_masked_token_is_a_logic_bug_and_no_overflow(dtype):
    reference, target = pair(dtype)
    after(target.model.lm_head, lambda logits: logits.index_fill(-1, torch.tensor([2]), -math.inf))
    assert summary(diagnose(reference, record(target.model, IDS))) == ("logic bug", "lm_head", "masked token")


@both_recorders
@pytest.mark.parametrize(
    "change",
    [
        lambda weights, experts, scores: (weights, (-scores).topk(experts.shape[-1]).indices),
        lambda weights, experts, scores: (0 * weights, experts),
    ],
    ids=["the worst experts", "weights of zero"],
)
def test_a_tie_at_a_router_excuses_only_the_tied_experts(change, recorder):
    reference, target = pair(torch.bfloat16, "qwen3_moe")
    on_the_nearest_ties(target, change)
    report = diagnose(reference, recorder(target.model, IDS))
    assert report.verdict == "logic bug" and report.location.startswith("model.layers.1.mlp"), report


@both_recorders
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", dict(num_experts=128, num_experts_per_tok=8, head_dim=16)),
        (
            "glm4_moe",
            dict(n_routed_experts=32, num_experts_per_tok=4, n_group=8, topk_group=3, first_k_dense_replace=0),
        ),
    ],
)
def test_a_sound_router_that_breaks_its_ties_another_way_is_followed(kind, settings, recorder):
    reference = small_model(kind, moe_intermediate_size=16, **settings).requires_grad_(False)
    candidate, chance = in_dtype(reference, torch.bfloat16), torch.Generator().manual_seed(0)
    reference = in_dtype(candidate, torch.float32)
    ids = random_tokens(200, 4, 48)

    def nudged(own, scores, *rest):
        """By the last bit of a logit in the router's own dtype, and so only where there is a tie."""
        size = 2.0**-8 if kind == "qwen3_moe" else 2.0**-22
        found = own(scores * (1 + size * torch.rand(scores.shape, generator=chance)), *rest)
        return scores.gather(-1, found[1]), found[1]

    for model in (reference, candidate) if kind == "glm4_moe" else ():  # two groups that always tie
        for layer in model.model.layers:
            layer.mlp.gate.weight[4:8] = layer.mlp.gate.weight[:4]
            layer.mlp.gate.e_score_correction_bias[4:8] = layer.mlp.gate.e_score_correction_bias[:4]
    for layer in candidate.model.layers:
        intercept(layer.mlp.gate, ["topk"], nudged)
    assert not torch.equal(record(candidate, ids).output("logits"), in_dtype(reference, torch.bfloat16)(ids).logits)
    report = diagnose(reference, recorder(candidate, ids))
    assert report.verdict == "rounding noise", report


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, *rest, **more: (q, k)),
        (modeling_llama, "rotate_half", modeling_cohere.rotate_half),
        (modeling_llama, "create_causal_mask", lambda **_: None),
        (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight),
        (F, "silu", lambda x, inplace=False: x.relu()),
        (torch, "rsqrt", lambda x: 1 / x),
    ],
)
def test_a_patch_for_the_whole_process_is_named(owner, name, replacement, monkeypatch):
    reference, target = pair()
    monkeypatch.setattr(owner, name, replacement)
    report = diagnose(reference, record(target.model, IDS))
    assert report.verdict != "rounding noise" and f".{name}" in str(report)


@both_recorders
@both_dtypes
@pytest.mark.parametrize(
    ("rounder", "format"),
    [
        (in_fp8, "fp8 (e4m3)"),
        (partial(cast_to, torch.float8_e5m2), "fp8 (e5m2)"),
        (lambda x: in_fp8(x / 0.0377) * 0.0377, "fp8 (e4m3) with a fixed scale"),
    ],
)
def test_rounded_keys_and_values_are_a_precision_defect(rounder, format, dtype, recorder):
    reference, target = pair(dtype)
    before_attention(target, lambda q, k, v: (q, rounder(k), rounder(v)))
    report = diagnose(reference, recorder(target.model, IDS))
    assert summary(report) == ("precision defect", "model.layers.1.self_attn", "too few bits"), report
    assert format in report.cause and "the values" in report.cause


def test_a_cache_in_8_bits_is_noise_when_the_run_is_declared_quantised_and_a_bug_beside_it_is_not():
    reference, target = pair()
    before_attention(target, lambda q, k, v: (q, int8_by_row(k), int8_by_row(v)))
    assert diagnose(reference, record(target.model, IDS)).verdict == "precision defect"
    assert diagnose(reference, record(target.model, IDS), quantised=True).verdict == "rounding noise"
    target.part("self_attn").scaling *= 1.2
    assert diagnose(reference, record(target.model, IDS), quantised=True).verdict == "logic bug"


def test_a_rounded_softmax_and_rounded_angles_and_frequencies_are_named():
    reference, target = pair()
    around_softmax(target, lambda own, *args: cast_to(torch.bfloat16, own(*args)))
    assert "the softmax's probabilities to bfloat16" in diagnose(reference, record(target.model, IDS)).cause
    reference, target = pair()
    rotary = target.model.model.rotary_emb
    intercept(rotary, ["cos", "sin"], lambda own, angles: own(cast_to(torch.float16, angles)))
    assert "RoPE's angles to float16" in diagnose(reference, record(target.model, IDS)).cause
    reference, target = pair()
    target.model.model.rotary_emb.inv_freq.copy_(rotary.inv_freq.bfloat16())
    assert "RoPE's frequencies to bfloat16" in diagnose(reference, record(target.model, IDS)).cause


def test_tf32_is_a_precision_defect_unless_the_process_allowed_it():
    reference, target = pair()
    cut = partial(keep_bits, 10, "truncated")
    intercept(target.model, ["linear"], lambda own, x, weight, *bias: own(cut(x), cut(weight), *bias))
    report = diagnose(reference, record(target.model, IDS))
    assert report.verdict == "precision defect" and "truncating" in report.cause
    assert report.cause_numbers["bits"] == 11
    torch.set_float32_matmul_precision("high")
    try:
        assert diagnose(reference, record(target.model, IDS)).verdict == "rounding noise"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_flushed_denormals_are_a_precision_defect(dtype):
    reference = copy.deepcopy(reference_model("llama"))
    reference.model.layers[1].mlp.up_proj.weight.mul_(2.0**-10)
    target = Target(in_dtype(reference, dtype), 1)
    intercept(target.part("mlp.down_proj"), ["linear"], lambda own, x, *rest: own(x * (x.abs() >= 2.0**-14), *rest))
    report = diagnose(reference, record(target.model, IDS))
    assert report.verdict == "precision defect" and "flushing the denormals" in report.cause, report


@pytest.mark.parametrize("factor", [0.997, 1.003])
@pytest.mark.parametrize("before_the_cast", [False, True])
@pytest.mark.parametrize("part", ["input_layernorm", "mlp.down_proj"])
def test_a_gain_of_the_size_of_truncation_is_a_logic_bug(part, before_the_cast, factor):
    reference, target = pair(torch.bfloat16)
    module = target.part(part)
    wide = copy.deepcopy(module).float() if before_the_cast else copy.deepcopy(module)
    module.forward = lambda x: (wide(x.to(wide.weight.dtype)) * factor).to(x.dtype)
    assert summary(diagnose(reference, record(target.model, IDS))) == ("logic bug", f"model.layers.1.{part}", "gain")


def test_a_constant_in_bfloat16_is_a_precision_defect_and_a_wrong_one_is_a_bug():
    reference = small_model("granite", embedding_multiplier=1.2345)
    for factor, verdict in ((torch.tensor(1.2345).bfloat16().item(), "precision defect"), (1.2347, "logic bug")):
        candidate = small_model("granite", embedding_multiplier=factor)
        assert diagnose(reference, record(candidate, IDS)).verdict == verdict


@both_recorders
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_constant_that_is_computed_from_weights_in_16_bits_is_a_precision_defect(dtype, recorder):
    reference = small_model("apertus").requires_grad_(False)
    activation = reference.model.layers[1].mlp.act_fn.float()
    activation.alpha_p.fill_(0.2137), activation.alpha_n.fill_(-1.0371)
    candidate = copy.deepcopy(reference)
    own = candidate.model.layers[1].mlp.act_fn
    own.forward = copy.deepcopy(own).to(dtype).forward
    assert diagnose(reference, recorder(candidate, IDS)).verdict == "precision defect"


@both_recorders
@pytest.mark.parametrize("kind", ["llama", "gemma2", "starcoder2"])
@pytest.mark.parametrize("spread", [0.01, 0.05, 0.2])
def test_a_factor_near_1_that_is_left_out_is_no_rounding_to_a_few_bits(spread, kind, recorder):
    reference = small_model(kind).requires_grad_(False)
    neutral = float(kind != "gemma2")  # Gemma's norm multiplies by 1 + weight
    reference.model.norm.weight.uniform_(neutral - spread, neutral + spread, generator=torch.Generator().manual_seed(0))
    candidate = copy.deepcopy(reference)
    unloaded = copy.deepcopy(candidate.model.norm)
    unloaded.weight.fill_(neutral)
    candidate.model.norm.forward = unloaded.forward
    report = diagnose(reference, recorder(candidate, IDS))
    assert report.verdict == "logic bug" and "factor is left out" in report.cause, report


@pytest.mark.parametrize(
    ("scale", "expected"), [(2.0**-30, ("precision defect", "underflow")), (1, ("logic bug", "gain"))]
)
def test_an_output_of_zeros_is_an_underflow_only_if_it_is_too_small_for_float16(scale, expected):
    reference = copy.deepcopy(reference_model("llama"))
    reference.model.layers[1].mlp.down_proj.weight.mul_(scale)
    target = Target(copy.deepcopy(reference), 1)
    after(target.part("mlp.down_proj"), partial(cast_to, torch.float16) if scale < 1 else torch.zeros_like)
    report = diagnose(reference, record(target.model, IDS))
    assert (report.verdict, report.cause_kind) == expected, report


@both_recorders
def test_random_rounding_is_told_from_a_formula_of_the_same_size(recorder):
    torch.manual_seed(0)
    reference, target = pair()
    after(target.part("mlp.act_fn"), partial(keep_bits, 9, "stochastic"))
    assert diagnose(reference, recorder(target.model, IDS)).verdict == "precision defect"
    reference, target = small_model(hidden_act="gelu"), small_model(hidden_act="gelu_pytorch_tanh")
    assert diagnose(reference, recorder(target, IDS)).verdict == "logic bug"


def test_a_large_bug_is_not_hidden_behind_an_earlier_precision_defect():
    reference, target = pair()
    after(target.layers[0].mlp, partial(cast_to, torch.bfloat16))
    after(target.part("mlp"), lambda out: 2 * out)
    report = diagnose(reference, record(target.model, IDS))
    assert summary(report) == ("logic bug", "model.layers.1.mlp", "gain")
    assert "another fault at model.layers.0.mlp" in str(report)


@pytest.mark.parametrize(("bits", "verdict"), [(5, "precision defect"), (1, "logic bug")])
def test_roundings_that_add_up_in_modules_that_were_not_compared_are_no_further_bug(bits, verdict):
    """The MLPs give their outputs in two parts and the norms cannot be seen, as in some of vLLM's fused models."""
    torch.manual_seed(0)
    reference = small_model(num_hidden_layers=3).requires_grad_(False)
    candidate = copy.deepcopy(reference)
    after(candidate.model.layers[0].self_attn.o_proj, partial(cast_to, torch.bfloat16))
    for layer in candidate.model.layers:
        layer.mlp.shared_expert = torch.nn.Identity()
        layer.mlp.register_forward_hook(lambda _, args, out: (out * 0.25, out * 0.75))

        def forward(hidden, layer=layer, **others):
            hidden = hidden + layer.self_attn(layer.input_layernorm.forward(hidden), **others)[0]
            parts = layer.mlp(layer.post_attention_layernorm.forward(hidden))
            return keep_bits(bits, "truncated", hidden + sum(parts))

        layer.forward = forward
    candidate.model.norm = torch.nn.Sequential(candidate.model.norm)
    report = diagnose(reference, record_as_engine(candidate, IDS, 0))
    assert report.verdict == verdict, report


def halve_the_logits(graph, inputs):
    def run(*args):
        return [out / 2 if getattr(out, "shape", ())[-1:] == (200,) else out for out in graph(*args)]

    return run


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("backend", "verdict"), [("eager", "rounding noise"), (halve_the_logits, "logic bug")])
def test_a_compiled_model_is_judged_in_eager_mode_and_as_a_graph(backend, verdict, wrapped, tmp_path):
    torch.compiler.reset()
    reference = small_model(num_hidden_layers=1)
    candidate = in_dtype(reference, torch.bfloat16)
    if wrapped:
        candidate = torch.compile(candidate, backend=backend)
    else:
        candidate.compile(backend=backend)
    with torch.no_grad():  # so that a graph exists already, which knows of no hooks
        candidate(input_ids=IDS, attention_mask=None, use_cache=False, return_dict=True)
    record(candidate, IDS).save(tmp_path / "trace")
    report = diagnose(reference, Trace.load(tmp_path / "trace"))
    assert (report.verdict, report.location) == (verdict, "compiled graph" if verdict == "logic bug" else None), report


@both_dtypes
@pytest.mark.parametrize(("bits", "group"), [(8, 64), (4, 32), (4, 64)])
def test_sound_quantisation_with_a_float_offset_is_noise_and_a_wrong_offset_is_not(bits, group, dtype):
    reference, target = pair()
    for layer in target.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.view(-1, group)
            least, greatest = groups.aminmax(dim=1, keepdim=True)
            step = (greatest - least) / (2**bits - 1)
            groups.copy_(((groups - least) / step).round() * step + least)
    keep = True if (bits, dtype) == (8, torch.bfloat16) else None  # bfloat16 blurs 256 levels beyond recognition
    report = diagnose(reference, record(in_dtype(target.model, dtype), IDS, keep_weights=keep), quantised=True)
    assert report.verdict == "rounding noise" and f"int{bits} in groups of {group}" in str(report), report
    groups += step
    report = diagnose(reference, record(in_dtype(target.model, dtype), IDS, keep_weights=keep), quantised=True)
    assert (report.verdict, report.location) == ("logic bug", "model.layers.1.mlp.down_proj"), report


def test_a_report_leads_with_the_verdict_the_place_the_cause_and_the_next_step():
    reference, target = pair()
    after(target.part("mlp"), lambda out: 2 * out)
    headline, cause, step, *_ = str(diagnose(reference, record(target.model, IDS))).splitlines()
    assert headline == "logic bug at model.layers.1.mlp"
    assert cause == "Cause: a gain: the value is 2.00 times what it should be."
    assert step.startswith("Next: compare the candidate's code for model.layers.1.mlp")
