"""`check` in the release that the book installs, and in the newest that was tested."""

import json
import shutil

import httpx
import pytest
import support
import torch
from support import RECENT

from aria_tiny_lab import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.workloads import RECIPES
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint
from aria_tiny_lab.vllm_engine.engine import TESTED, VllmEngine

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    def run(version, name, changes=None, **given):
        folder = tmp_path_factory.mktemp("model")
        shutil.copytree(CONFIGS / name, folder, dirs_exist_ok=True)
        fields = json.loads((CONFIGS / name / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(fields | (changes or {})))
        options = Settings(folder, **{"tiny": True, "workloads": ["single"]} | given)
        engines[version].arguments = options.engine_args
        return check_in(engines[version], options)

    with VllmEngine(vllm=TESTED) as old, VllmEngine(vllm=RECENT) as new:
        engines = {TESTED: old, RECENT: new}
        yield run


def test_a_later_release_serves_though_its_server_needs_other_packages(tmp_path):
    checkpoint, _ = tiny_checkpoint(Checkpoint("mixtral", CONFIGS / "mixtral"), 1, tmp_path)
    with VllmEngine(vllm=RECENT) as engine, engine.serve(checkpoint, 1, torch.float32) as server:
        request = {"prompt": [5, 6, 7], "max_tokens": 3, "ignore_eos": True}
        reply = httpx.post(f"{server.url}/v1/completions", json=request, trust_env=False, timeout=60)
    assert reply.json()["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("version", [TESTED, RECENT])
def test_every_workload_happens_and_passes_a_sound_moe(check, version):
    report = check(version, "mixtral", tp=2, workloads=[])
    assert {each.name: each.verdict for each in report.workloads} == dict.fromkeys(
        RECIPES.keys() - {"image", "request", "reload", "overwrite"}, "rounding noise"
    ), report
    assert report.provenance["versions"]["vllm"] == version and report.trigger is None
    assert "unified_attention" in report.provenance["stood_in"]
    assert ("pins unmet" in str(report)) == (version == RECENT)


def test_in_bfloat16_a_router_flip_among_cached_tokens_is_no_alarm(check):
    assert check(TESTED, "mixtral", tp=2, dtype="bfloat16", workloads=["prefix"]).verdict == "rounding noise"


def test_the_report_lists_the_kernels_that_ran_and_the_ops_that_were_stood_in_for(check):
    report = check(RECENT, "mixtral", tp=2, kernels="triton")
    assert report.verdict == "rounding noise", report
    assert {"kernel_unified_attention", "fused_moe_kernel"} <= set(report.provenance["interpreted"])
    assert "topk_softmax" in report.provenance["stood_in"] and "unified_attention" not in report.provenance["stood_in"]


@pytest.mark.parametrize(
    ("version", "name", "changes", "kernel"),
    [
        (RECENT, "mamba2", {}, "_chunk_scan_fwd_kernel"),
        (RECENT, "lfm2", {}, "_causal_conv1d_fwd_kernel"),
        (RECENT, "qwen3_next", {}, "chunk_fwd_kernel_o"),
        (RECENT, "deepseek_v3", {"attention_bias": False}, "_fwd_grouped_kernel_stage1"),
        (TESTED, "jamba", {}, "_causal_conv1d_fwd_kernel"),
    ],
)
def test_hybrids_and_latent_attention_choose_vllms_own_kernels(check, version, name, changes, kernel):
    report = check(version, name, changes)
    assert report.verdict == "rounding noise" and kernel in report.provenance["interpreted"], report


def test_a_dropped_architecture_names_the_last_release_that_had_it(check):
    with pytest.raises(LabError, match="dropped JambaForCausalLM after 0.34.0"):
        check(RECENT, "jamba")


def test_a_sound_fp8_cache_is_no_bug_and_hides_no_large_one(check):
    in_fp8 = {"engine_args": {"kv_cache_dtype": "fp8"}}
    assert check(RECENT, "qwen3", {"attention_bias": False}, **in_fp8).verdict == "rounding noise"
    assert check(RECENT, "qwen3", {"attention_bias": True}, **in_fp8).cause_kind == "dropped bias"


def test_a_bias_that_vllm_drops_inside_attention_is_named(check):
    report = check(TESTED, "olmoe/load_biases", tp=2)
    assert (report.site, report.cause_kind) == ("model.layers.0.self_attn.q_proj", "dropped bias")


def test_a_window_of_thousands_of_tokens_is_shrunk_and_passed(check):
    """vLLM gives Qwen3 no window when only some of its layers have one."""
    window = {
        "use_sliding_window": True,
        "sliding_window": 4096,
        "max_window_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    changes = window | {"attention_bias": False, "num_hidden_layers": 2, "rope_parameters": {"rope_type": "default"}}
    changes["max_position_embeddings"] = 32768
    report = check(TESTED, "qwen3", changes, workloads=["single", "long"])
    assert (report.verdict, report.location) == ("logic bug", "model.layers.0.self_attn")
    assert "from position" in report.trigger


def test_a_default_workload_that_conflicts_with_an_argument_is_named_and_skipped(check):
    arguments = {"enable_prefix_caching": False, "speculative_config": None, "enable_lora": False}
    report = check(TESTED, "llama", workloads=[], engine_args=arguments)
    assert report.verdict == "rounding noise" and "the prefix cache" in report.coverage.not_exercised
    assert "The workload prefix was skipped: it conflicts with enable_prefix_caching=False." in report.notes


def test_a_users_adapter_is_checked_against_peft(check, tmp_path):
    import peft

    model = support.small_model(hidden_size=128)
    model.save_pretrained(tmp_path / "model")
    settings = peft.LoraConfig(r=4, use_rslora=True, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(tmp_path / "adapter")
    report = check(TESTED, tmp_path / "model", tiny=False, lora=tmp_path / "adapter")
    assert [each.name for each in report.workloads] == ["single", "lora"] and report.verdict == "rounding noise"
