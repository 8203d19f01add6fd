import json

import pytest
import torch
from transformers import AutoConfig

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint, model_class
from aria_tiny_lab.core.models.prompts import own_or_random
from aria_tiny_lab.core.processes.capacity import dividing_sizes
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.tiny.images import image_prompt
from aria_tiny_lab.tool.tiny.shrink import Plan, parameter_count, shrink
from aria_tiny_lab.tool.tiny.tiny import random_model, tiny_checkpoint
from aria_tiny_lab.vllm_engine.engine import VllmEngine

LARGE = ["deepseek_v3", "qwen3_moe", "llama4", "gemma3", "gpt_oss", "mixtral", "glm4_moe"]
SMALL = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)


def saved(folder, fields):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(fields))
    return Checkpoint(folder.name, folder)


def full_size(tmp_path, model_type, **fields):
    """transformers' defaults are the sizes of a published model."""
    config = AutoConfig.for_model(model_type, **fields)
    config.architectures = [model_class(config).__name__]
    return saved(tmp_path / model_type, json.loads(config.to_json_string(use_diff=False)))


def shrunk(tmp_path, full, tp=2):
    return saved(tmp_path / f"small-{tp}", shrink(full, Plan(tp))[0])


@pytest.mark.parametrize("model_type", LARGE)
def test_a_large_model_becomes_small_and_keeps_its_features(tmp_path, model_type):
    full = full_size(tmp_path, model_type)
    small = shrunk(tmp_path, full)
    assert parameter_count(full.config) > 2e9
    assert parameter_count(small.config) < 2e8
    before, after = full.text_config.to_dict(), small.text_config.to_dict()
    for fields in (before, after):  # which is cut, and has tests of its own
        fields["rope_parameters"].pop("original_max_position_embeddings", None)
    features = [key for key, value in before.items() if isinstance(value, bool | float | str | dict) and key[0] != "_"]
    assert {key: after[key] for key in features} == {key: before[key] for key in features}
    assert set(after.get("layer_types") or ()) == set(before.get("layer_types") or ())
    assert after.get("num_experts_per_tok") == before.get("num_experts_per_tok")


@pytest.mark.parametrize("tp", [2, 4, 8])
@pytest.mark.parametrize("model_type", LARGE)
def test_heads_stay_divisible_grouped_and_replicated_as_they_were(tmp_path, model_type, tp):
    full = full_size(tmp_path, model_type)
    before, after = full.text_config, shrunk(tmp_path, full, tp).text_config
    assert tp in dividing_sizes(after)
    assert (after.num_key_value_heads < tp) == (before.num_key_value_heads < tp)
    grouped = [config.num_key_value_heads < config.num_attention_heads for config in (before, after)]
    assert grouped[0] == grouped[1]


def test_deepseek_keeps_dense_layers_expert_groups_and_a_real_choice(tmp_path):
    config = shrunk(tmp_path, full_size(tmp_path, "deepseek_v3")).config
    assert config.num_hidden_layers > config.first_k_dense_replace > 0
    assert config.n_routed_experts % config.n_group == 0
    assert config.n_routed_experts // config.n_group * config.topk_group > config.num_experts_per_tok
    assert config.n_shared_experts == 1


def test_a_short_prompt_passes_the_window(tmp_path):
    assert shrunk(tmp_path, full_size(tmp_path, "mistral")).config.sliding_window < 40


def test_a_setting_under_another_name_shrinks_with_it(tmp_path):
    fields = {"model_type": "ergo", "architectures": ["ErgoForCausalLM"], "local_attention_window": 512}
    small, _ = shrink(saved(tmp_path / "full", fields), Plan(1))
    assert small["local_attention_window"] == small["sliding_window"] == 16


def test_what_is_turned_off_is_named(tmp_path):
    full = full_size(tmp_path, "deepseek_v3", quantization_config={"quant_method": "fp8"})
    fields, dropped = shrink(full, Plan(2))
    assert dropped == ["multi-token prediction layers"]
    assert "quantization_config" not in fields


def test_a_small_config_stays_as_it_is(tmp_path):
    fields = SMALL | {"model_type": "llama", "only_vllm_reads_this": 7}
    (tmp_path / "out").mkdir()
    checkpoint, dropped = tiny_checkpoint(saved(tmp_path / "in", fields), 2, tmp_path / "out")
    assert json.loads((checkpoint.folder / "config.json").read_text()) == fields
    assert not dropped


def test_weights_are_seeded_and_no_bias_or_norm_is_constant():
    config = AutoConfig.for_model("llama", **SMALL, attention_bias=True)
    state = torch.get_rng_state()
    first, again, other = (random_model(config, seed).state_dict() for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert any(name.endswith("bias") for name in first)
    for name, tensor in first.items():
        assert tensor.std() > 0.01, name
        assert torch.equal(tensor, again[name])
        assert not torch.equal(tensor, other[name])


def test_a_model_that_stays_large_is_refused_before_it_is_built(tmp_path):
    full = full_size(tmp_path, "gpt2", n_positions=50_000_000)
    with pytest.raises(LabError, match="still has"):
        tiny_checkpoint(full, 2, tmp_path)


def made_tiny(tmp_path, model_type):
    (tmp_path / "out").mkdir()
    return tiny_checkpoint(full_size(tmp_path, model_type), 2, tmp_path / "out")[0]


@pytest.mark.parametrize("model_type", ["mamba2", "falcon_h1", "qwen3_next", "zamba2"])
def test_a_hybrid_becomes_small_and_runs(tmp_path, model_type):
    small = made_tiny(tmp_path, model_type)
    assert small.parameters < 5e7
    assert small.load()(torch.arange(100, 108)[None], use_cache=False).logits.isfinite().all()


@pytest.mark.parametrize("model_type", ["llava", "qwen2_5_vl", "gemma3", "idefics3"])
def test_a_tiny_vision_language_model_sees_its_picture(tmp_path, model_type):
    small = made_tiny(tmp_path, model_type)
    model, inputs = small.load(), image_prompt(small).inputs
    inverted = inputs | {"pixel_values": -inputs["pixel_values"]}
    assert small.parameters < 2e7 and inputs["input_ids"].shape[1] < 256
    assert not torch.allclose(model(**inputs).logits[0, -1], model(**inverted).logits[0, -1], atol=1e-3)
    assert not set(own_or_random(small, ["text"], 2000)[0]) & set(small.tokenizer.added_tokens_decoder)


@pytest.mark.vllm
def test_shrunken_giants_run_in_vllm(tmp_path):
    # DeepSeek's published config has two routing fields that transformers' defaults lack.
    giants = {"deepseek_v3": dict(topk_method="noaux_tc", scoring_func="sigmoid"), "qwen3_moe": {}, "gemma3": {}}
    with VllmEngine() as engine:
        for model_type, fields in giants.items():
            folder = full_size(tmp_path, model_type, **fields).folder
            report = check_in(engine, Settings(folder, 2, tiny=True, workloads=["single", "chunked"]))
            assert report.verdict == "rounding noise", (model_type, report)
