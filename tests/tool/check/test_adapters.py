"""Adapters and drafts as people use them, and a server that crashes. One engine serves them all."""

import httpx
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.tool.check.adapter_faults import NOT_APPLIED, STALE
from aria_tiny_lab.tool.check.adapters import read_adapter
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.saved import diagnose_file
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.tiny.tiny import random_model
from aria_tiny_lab.vllm_engine.engine import VllmEngine

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::UserWarning")]

SIZES = dict(vocab_size=384, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
LAYER = "model.layers.0"


@pytest.fixture(scope="module")
def engine():
    with VllmEngine() as running:
        yield running


@pytest.fixture
def check(engine, tmp_path):
    def run(*workloads, lora=None, **engine_args):
        settings = Settings(tmp_path, workloads=workloads, lora=lora, engine_args=engine_args)
        return check_in(engine, settings, find_trigger=False)

    return run


def saved(folder, kind="llama", **fields):
    model = random_model(transformers.AutoConfig.for_model(kind, **SIZES | fields))
    model.save_pretrained(folder)
    return model


def adapter(folder, targets, change=None, tied=False, **settings):
    """Saves a model in `folder`, and an adapter for it. `change` makes other tensors from those that peft saved."""
    model, file = saved(folder, tie_word_embeddings=tied), folder / "adapter" / "adapter_model.safetensors"
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)
    peft.get_peft_model(model, config).save_pretrained(file.parent)
    if change:
        save_file(change(load_file(file)), file)
    return file.parent


def renamed(old, new):
    return lambda weights: {key.replace(old, new): tensor for key, tensor in weights.items()}


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_on_the_head_and_the_embedding_is_clean(check, tmp_path, tied):
    folder = adapter(tmp_path, ["embed_tokens", "v_proj", "lm_head"], tied=tied, use_rslora=True)
    assert check("lora", lora=folder).verdict == "rounding noise"


@pytest.mark.parametrize(
    ("target", "site"),
    [("down_proj", f"{LAYER}.mlp.down_proj"), ("lm_head", "lm_head"), ("embed_tokens", "model.embed_tokens")],
)
def test_a_module_that_the_engine_leaves_out_is_named(check, tmp_path, target, site):
    report = check("lora", lora=adapter(tmp_path, [target, "k_proj"]), lora_target_modules=["qkv_proj"])
    assert (report.verdict, report.site, report.cause_kind) == ("logic bug", site, NOT_APPLIED)


def test_keys_that_bind_to_no_module_are_a_fault(check, tmp_path):
    folder = adapter(tmp_path, ["q_proj", "v_proj"], renamed("model.layers", "model.language_model.layers"))
    report = check("lora", lora=folder)
    assert (report.location, report.cause_kind) == (f"{LAYER}.self_attn", NOT_APPLIED)


def test_the_trigger_names_the_setting_and_a_saved_trace_keeps_the_cause(engine, tmp_path):
    folder, targets = adapter(tmp_path, ["down_proj"]), {"lora_target_modules": ["qkv_proj"]}
    settings = Settings(tmp_path, workloads=["lora"], lora=folder, engine_args=targets)
    report = check_in(engine, settings, keep_trace=folder / "trace")
    assert report.trigger.startswith("only with a LoRA adapter; needs lora_target_modules")
    assert diagnose_file(tmp_path, folder / "trace").cause == report.cause


def test_a_wrong_scale_is_not_taken_for_a_missing_adapter(check, tmp_path):
    report = check("lora", lora=adapter(tmp_path, ["v_proj"], alpha_pattern={"v_proj": 64}))
    assert report.verdict == "logic bug" and report.cause_kind not in (NOT_APPLIED, STALE)


def test_a_retrained_row_of_the_adapters_own_embedding_is_a_fault(check, tmp_path):
    def retrain(weights):
        weights["base_model.model.model.embed_tokens.base_layer.weight"][-1] += 0.1
        return weights

    report = check("lora", lora=adapter(tmp_path, ["embed_tokens"], retrain))
    assert (report.location, report.cause_kind, report.cause_numbers) == (
        "model.embed_tokens",
        NOT_APPLIED,
        {"rows": 1},
    )


def test_random_adapters_keep_to_the_modules_that_the_engine_adapts(check, tmp_path):
    saved(tmp_path)
    assert check("lora", lora_target_modules=["qkv_proj", "lm_head"]).verdict == "rounding noise"


@pytest.mark.parametrize("workload", ["reload", "overwrite"])
def test_a_reloaded_adapter_gets_a_stale_cache(check, tmp_path, workload):
    saved(tmp_path)
    assert check(workload).cause_kind == STALE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renamed("layers.1", "layers.7"), "Only LoRA on"),
        (renamed("lora_B.weight", "lora_magnitude_vector"), "lacks|Only LoRA on"),
        (lambda weights: {key: tensor[:3, :3].clone() for key, tensor in weights.items()}, "for another model"),
    ],
)
def test_an_adapter_that_fits_no_reference_is_refused(tmp_path, change, message):
    with pytest.raises(LabError, match=message):
        read_adapter(adapter(tmp_path, ["q_proj"], change), resolve(tmp_path).config)


def test_a_model_with_mtp_drafts_is_judged(check, tmp_path):
    experts = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    saved(tmp_path, "glm4_moe", head_dim=32, num_key_value_heads=2, num_nextn_predict_layers=1, **experts)
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    with pytest.raises(LabError, match="no weights for multi-token prediction"):
        check("speculative", speculative_config=drafts)

    weights = load_file(tmp_path / "model.safetensors")
    own = {key.removeprefix("model.layers.1."): tensor for key, tensor in weights.items() if ".layers.1." in key}
    own |= {f"{name}.weight": torch.ones(128) for name in ("enorm", "hnorm", "shared_head.norm")}
    own |= {"eh_proj.weight": torch.eye(128, 256), "shared_head.head.weight": weights["lm_head.weight"]}
    own |= {"embed_tokens.weight": weights["model.embed_tokens.weight"]}
    weights |= {f"model.layers.2.{key}": tensor.clone() for key, tensor in own.items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    report = check("speculative", speculative_config=drafts)
    assert report.verdict == "rounding noise", report


def fail_to_load(model):
    print("OSError: [Errno 24] Too many open files")
    raise IndexError("the real cause")


def fail_to_run(model):
    model.compute_logits = fail_to_load


@pytest.mark.parametrize("on_load", [fail_to_load, fail_to_run])
def test_a_servers_crash_is_reported_by_its_own_exception(engine, tmp_path, on_load):
    saved(tmp_path)
    with (
        pytest.raises(LabError, match="IndexError: the real cause"),
        engine.serve(resolve(tmp_path), 1, torch.float32, on_load) as server,
    ):
        httpx.post(f"{server.url}/v1/completions", json={"prompt": [5, 6]}, trust_env=False, timeout=60)
