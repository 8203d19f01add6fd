"""A shrunken model keeps each kind of layer, and each of its limits binds."""

import hashlib
import json

import pytest
import torch
from support import small_model
from transformers import AutoConfig

from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.tiny import tiny
from aria_tiny_lab.tool.tiny.limits import Probe, idle_limits, limits_of
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint

JAMBA = dict(hidden_size=512, num_hidden_layers=16)
LATE_WINDOWS = dict(use_sliding_window=True, sliding_window=4096, num_hidden_layers=28, num_key_value_heads=4)


@pytest.fixture
def shrunk(tmp_path_factory):
    """transformers' defaults are the sizes of a published model."""

    def make(model_type, fields=None, without=(), **options):
        full = tmp_path_factory.mktemp("full")
        saved = json.loads(AutoConfig.for_model(model_type, **fields or {}).to_json_string(use_diff=False))
        (full / "config.json").write_text(json.dumps({name: saved[name] for name in saved.keys() - set(without)}))
        return tiny_checkpoint(Checkpoint(model_type, full), 1, tmp_path_factory.mktemp("tiny"), **options)[0]

    return make


def tokens(checkpoint, count=44):
    return random_tokens(checkpoint.text_config.vocab_size, 1, count, seed=5)


def test_jamba_keeps_its_attention_and_the_first_way_of_shrinking_says_that_it_did_not(shrunk):
    small = shrunk("jamba", JAMBA)
    assert set(small.config.layers_block_type) == {"mamba", "attention"} and not small.shrunken.lost
    assert shrunk("jamba", JAMBA, version=1).shrunken.lost == ["its layers with JambaAttention (full_attention)"]


@pytest.mark.parametrize("without", [(), ("layer_types",)])
def test_a_window_that_starts_in_a_late_layer_is_kept(shrunk, without):
    config = shrunk("qwen2", LATE_WINDOWS | {"max_window_layers": 21}, without).config
    assert config.layer_types == ["full_attention"] * config.max_window_layers + ["sliding_attention"]
    assert config.max_window_layers > 0


def test_a_window_that_no_layer_has_is_not_invented(shrunk):
    config = shrunk("qwen2", LATE_WINDOWS | {"max_window_layers": 28}, ["layer_types"]).config
    assert set(config.layer_types) == {"full_attention"}


def test_experts_that_start_in_a_late_layer_are_kept(shrunk):
    small = shrunk("qwen3_moe", {"mlp_only_layers": list(range(12))})
    assert [type(layer.mlp).__name__ for layer in small.load().model.layers] == [
        "Qwen3MoeMLP",
        "Qwen3MoeSparseMoeBlock",
    ]


def test_a_kind_of_layer_that_cannot_be_kept_is_named(shrunk, monkeypatch):
    monkeypatch.setattr(tiny, "_MAX_PARAMETERS", shrunk("jamba", JAMBA, version=1).parameters)
    assert shrunk("jamba", JAMBA).shrunken.lost == ["its layers with JambaAttention (full_attention)"]


@pytest.mark.parametrize(
    ("model_type", "fields", "heads"),
    [
        ("bloom", dict(n_head=12, hidden_size=768), 12),
        ("bloom", dict(n_head=112, hidden_size=1792), 28),
        ("bloom", dict(n_head=16, hidden_size=1024), 4),
        ("mpt", dict(n_heads=48, d_model=768, n_layers=2), 12),
        ("gpt2", {}, 4),  # it has 12 too, and no ALiBi
    ],
)
def test_alibi_keeps_a_count_of_heads_that_is_no_power_of_two(shrunk, model_type, fields, heads):
    assert shrunk(model_type, fields).config.num_attention_heads == heads


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model_type", "fields", "limits"),
    [
        ("olmoe", dict(clip_qkv=8.0), {"clip_qkv": 8}),
        ("gpt_oss", {}, {"swiglu_limit": 7}),
        ("gemma2", {}, {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}),
    ],
)
def test_a_published_limit_keeps_its_value_and_binds(shrunk, model_type, fields, limits, dtype):
    small = shrunk(model_type, fields, dtype=dtype)
    assert {limit.name: limit.value for limit in limits_of(small.config) if not limit.is_window} == limits
    assert idle_limits(small.load(dtype, attn_implementation="eager"), [tokens(small)], dtype) == []


def test_a_limits_effect_is_that_of_building_the_model_without_it():
    capped, free = (small_model("gemma2", final_logit_softcapping=cap) for cap in (2.0, None))
    ids, (limit,) = torch.arange(3, 23)[None], [each for each in limits_of(capped.config) if each.value == 2]
    before, after = capped(ids).logits, free(ids).logits
    assert Probe(capped, ids).effect(limit) == pytest.approx(
        (before - after).norm().item() / before.norm().item(), 1e-3
    )
    assert torch.equal(capped(ids).logits, before)


def test_a_window_binds_only_on_a_longer_sequence_and_an_unread_setting_is_no_limit():
    model = small_model("mistral", sliding_window=16, clip_qkv=8.0)
    short, long = torch.arange(3, 19)[None], torch.arange(3, 43)[None]
    assert [limit.name for limit in idle_limits(model, [short], torch.float32)] == ["sliding_window"]
    assert idle_limits(model, [short, long], torch.float32) == []


def test_the_gains_alone_make_the_same_model_again(shrunk):
    first = shrunk("olmoe", dict(clip_qkv=8.0), dtype=torch.bfloat16)
    again = shrunk("olmoe", dict(clip_qkv=8.0), gains=json.loads(json.dumps(first.shrunken.gains)))
    digests = {hashlib.sha256((each.folder / "model.safetensors").read_bytes()).digest() for each in (first, again)}
    assert first.shrunken.gains and len(digests) == 1


@pytest.mark.parametrize("name", ["gemma2", "olmoe", "dbrx", "jamba"])
def test_a_model_that_loses_nothing_is_left_as_it_was(name, tmp_path):
    small, _ = tiny_checkpoint(Checkpoint(name, CONFIGS / name), 2, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == json.loads(
        (CONFIGS / name / "config.json").read_text()
    )
    assert (small.shrunken.gains, small.shrunken.lost) == ({}, [])
