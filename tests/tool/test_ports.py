from functools import cache

import pytest
import torch
import torch.nn.functional as F
from support import small_model
from tool.port_styles import Fast, Flat, Nano, Scale
from torch import nn

from aria_tiny_lab import LabError, Trace, diagnose, record
from aria_tiny_lab.core.models.prompts import random_tokens

IDS = random_tokens(200, 2, 20)
DTYPES = [torch.float32, torch.bfloat16]
KINDS = {Fast: "llama", Flat: "qwen3", Nano: "gpt2"}


@cache
def reference_of(style):
    return small_model(KINDS[style], **{"head_dim": 16} if style is Flat else {})


def judged(style, change=None, dtype=torch.float32, **options):
    port = style(reference_of(style)).to(dtype)
    with torch.no_grad():
        if change:
            change(port)
    return diagnose(reference_of(style), record(port, IDS, **options))


def setting(module, name, value):
    return lambda port: setattr(port.get_submodule(module), name, value)


def output(module, change):
    return lambda port: port.get_submodule(module).register_forward_hook(lambda _, args, out: change(out))


def weight(name, change):
    return lambda port: port.get_parameter(name).copy_(change(port.get_parameter(name).clone()))


def unpermuted(port):
    source = reference_of(Fast).model.layers[1].self_attn
    port.stack[1].mix.wqkv.weight.copy_(torch.cat([source.q_proj.weight, source.k_proj.weight, source.v_proj.weight]))


def permuted(port):
    port.stack[0].qkv.weight[:96] = (
        port.stack[0].qkv.weight[:96].view(6, 2, 8, 64).transpose(1, 2).flatten(0, 2).clone()
    )
    for norm in (port.stack[0].q_norm, port.stack[0].k_norm):
        norm.gain.copy_(norm.gain.view(2, 8).T.flatten().clone())


def as_a_function(port):
    norm = port.stack[1].second
    del port.stack[1].second
    port.stack[1].second = norm.forward


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("style", KINDS)
def test_a_sound_port_is_clean_with_every_part_compared(style, dtype):
    report = judged(style, dtype=dtype)
    assert report.verdict == "rounding noise", report
    assert (report.coverage.tokens, report.coverage.cached_tokens, report.coverage.dropped) == (40, 0, {})
    assert {row["status"] for row in report.rows} == {"noise"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("style", "change", "site", "kind"),
    [
        (Fast, setting("stack.1.mix", "base", 500.0), "model.layers.1.self_attn", "RoPE base"),
        (Fast, unpermuted, "model.layers.1.self_attn", "RoPE pairing"),
        (Fast, setting("stack.0.mix", "scale", 0.125), "model.layers.0.self_attn", "softmax scale"),
        (Fast, setting("stack.1.feed", "act", F.relu), "model.layers.1.mlp", None),
        (Fast, output("stack.0.feed", lambda out: out * 1.05), "model.layers.0.mlp", "gain"),
        (Fast, weight("stack.1.first.gain", torch.ones_like), "model.layers.1.input_layernorm", "channel scale"),
        (Fast, weight("stack.0.mix.wo.weight", torch.t), "model.layers.0.self_attn.o_proj", None),
        (Flat, permuted, "model.layers.0.self_attn", "RoPE pairing"),
        (Flat, weight("stack.1.gate_up.weight", lambda both: both.roll(96, 0)), "model.layers.1.mlp", None),
        (Flat, setting("stack.1", "k_norm", nn.Identity()), "model.layers.1.self_attn", None),
        (Nano, setting("body.2.1", "heads", 2), "transformer.h.1.attn", None),
        (Nano, weight("body.1.3.bias", lambda bias: bias + 0.5), "transformer.h.0.mlp.c_proj", "bias"),
    ],
)
def test_a_fault_is_placed_and_named(style, change, site, kind, dtype):
    report = judged(style, change, dtype)
    assert (report.verdict, report.site) == ("logic bug", site), report
    assert report.cause_kind == kind if kind else "RoPE" not in str(report.cause_kind)
    assert "In the port," in str(report)
    if kind == "RoPE base":
        assert report.cause_numbers == pytest.approx({"base": 500, "expected": 10000}, rel=0.05)


def test_a_wrong_rope_base_is_fitted_in_a_transformers_model_too():
    candidate = small_model(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    report = diagnose(reference_of(Fast), record(candidate, IDS))
    assert (report.location, report.cause_kind) == ("model.rotary_emb", "RoPE base")
    assert report.cause_numbers["base"] == pytest.approx(5e5, rel=0.01)


def test_one_narrow_module_is_a_precision_defect():
    report = judged(Fast, output("stack.1.feed", lambda out: out.bfloat16().float()))
    assert (report.verdict, report.location) == ("precision defect", "model.layers.1.mlp")


def test_a_port_decodes_from_its_own_cache():
    assert judged(Fast, decode_steps=4).verdict == "rounding noise"
    report = judged(Fast, setting("stack.1.mix", "cache_slip", 1), decode_steps=4)
    assert (report.location, report.cause_kind) == ("model.layers.1.self_attn", "decoding")


def test_optional_positions_are_left_out_if_the_port_rejects_them():
    class NeedsACache(Fast):
        def forward(self, idx, input_pos=None):
            assert input_pos is None, "Set up the cache first."
            return super().forward(idx)

    report = diagnose(reference_of(Fast), record(NeedsACache(reference_of(Fast)), IDS))
    assert report.verdict == "rounding noise" and "with no positions" in str(report)


def test_a_leak_between_sequences_is_found():
    report = judged(Fast, output("stack.0.mix", lambda out: (out + out.flip(0)) / 2))
    assert (report.verdict, report.location) == ("logic bug", "model.layers.0.self_attn")


def test_a_part_that_was_not_paired_is_never_clean():
    report = judged(Fast, as_a_function)
    assert (report.verdict, report.doubt.kind) == ("inconclusive", "not paired")
    assert list(report.coverage.dropped) == ["model.layers.1.post_attention_layernorm"]


@pytest.mark.parametrize("change", [setting("", "last", nn.Identity()), lambda port: port.stack.pop(1)])
def test_a_part_that_is_missing_is_a_fault(change):
    report = judged(Fast, change)
    assert report.verdict == "logic bug" and "No module of the port was paired with" in str(report)


def test_names_override_the_pairing_and_are_saved_with_the_trace(tmp_path):
    class Opaque(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.forward = Scale(norm).forward

    reference = reference_of(Fast)
    port = Fast(reference)
    for layer, source in zip(port.stack, reference.model.layers, strict=True):
        layer.first = Opaque(source.input_layernorm)
    names, trace = {"stack.*.first": "model.layers.*.input_layernorm"}, record(port, IDS)
    assert diagnose(reference, trace).verdict == "inconclusive"
    report = diagnose(reference, trace, names=names)
    record(port, IDS, names=names).save(tmp_path / "trace")
    assert report.verdict == "rounding noise"
    assert diagnose(reference, Trace.load(tmp_path / "trace")).table.equals(report.table)


@pytest.mark.parametrize("style", [Flat, Nano])
def test_a_saved_trace_is_judged_alike(style, tmp_path):
    trace = record(style(reference_of(style)).bfloat16(), IDS)
    trace.save(tmp_path / "trace")
    reports = [diagnose(reference_of(style), each) for each in (trace, Trace.load(tmp_path / "trace"))]
    assert reports[0].table.equals(reports[1].table)


@pytest.mark.parametrize(
    ("style", "change", "options", "message"),
    [
        (Fast, None, {"names": {"stack.0.nowhere": "model.norm"}}, "stack.0.nowhere"),
        (Fast, None, {"names": {"stack.0.feed.w1": "model.norm"}}, "other shapes"),
        (Fast, None, {"names": ["last"]}, "must be a dict"),
        (Fast, None, {"attention_mask": (torch.arange(20) > 2).expand(2, 20)}, "padding"),
        (Fast, setting("", "forward", lambda ids, cache: None), {}, "cannot supply cache"),
        (Fast, setting("", "forward", lambda ids: ids), {}, "returned no logits"),
        (Fast, setting("", "output", nn.Identity()), {}, "hidden states"),
        (Fast, lambda port: [each.normal_() for each in port.parameters()], {}, "does not hold the weights"),
        (Nano, None, {"decode_steps": 2}, "takes no positions"),
    ],
)
def test_what_cannot_be_run_or_paired_is_refused(style, change, options, message):
    with pytest.raises(LabError, match=message):
        judged(style, change, **options)
