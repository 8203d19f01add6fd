"""What `check` covers, and what it says of the rest. One import of vLLM serves them all."""

import json
import re
import shlex

import pytest
import support
import torch
from quantised_support import change_config, write_checkpoint
from safetensors.torch import load_file, save_file

from aria_tiny_lab import LabError, Trace
from aria_tiny_lab.cli.checking import settings_from
from aria_tiny_lab.cli.parser import build_parser
from aria_tiny_lab.core.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.course.faults.in_vllm import patched
from aria_tiny_lab.course.faults.schemes import SCHEMES
from aria_tiny_lab.tool.check import run as setup
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.honoured import doubts_about
from aria_tiny_lab.tool.check.saved import diagnose_file
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint
from aria_tiny_lab.vllm_engine.engine import TESTED, VllmEngine

CLEAN = "rounding noise"
# What DeepGEMM's kernel does on Hopper, with vLLM's own requantiser, in the kernel that a CPU takes.
AS_ON_HOPPER = (
    "model_executor/kernels/linear/scaled_mm/BlockScaledMMLinearKernel.py",
    "        replace_parameter(layer, params.WEIGHT, new_weight.data)\n",
    "        from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace\n"
    "        requant_weight_ue8m0_inplace(new_weight.data, new_weight_scale.data, layer.weight_block_size)\n"
    "        self.quant_fp8.use_ue8m0 = True\n"
    "        replace_parameter(layer, params.WEIGHT, new_weight.data)\n",
)
MISTRALS_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    **{f"mlp.{part}_proj": f"feed_forward.w{number}" for number, part in enumerate(("gate", "down", "up"), 1)},
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with VllmEngine(python=patched(TESTED, [AS_ON_HOPPER], tmp_path_factory.mktemp("vllm"))) as started:
        yield started


@pytest.fixture
def check(engine, monkeypatch):
    def run(folder, keep_trace=None, **given):
        options = Settings(folder, **{"workloads": ["single"]} | given)
        monkeypatch.setattr(engine, "arguments", options.engine_args)
        return check_in(engine, options, False, keep_trace)

    return run


def config_like(name, folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((CONFIGS / name / "config.json").read_text()) | changes))
    return folder


def add_mistrals_format(folder, model, **changes):
    """Mistral keeps the two halves of each rotated pair side by side."""
    config, tensors = model.config, {}
    for name, tensor in model.state_dict().items():
        if re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for ours, theirs in MISTRALS_NAMES.items():
            name = name.replace(ours, theirs)
        tensors[name] = tensor.clone()
    save_file(tensors, folder / "consolidated.safetensors")
    params = dict(dim=config.hidden_size, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=config.head_dim)
    params |= dict(hidden_dim=config.intermediate_size, vocab_size=config.vocab_size, norm_eps=config.rms_norm_eps)
    (folder / "params.json").write_text(json.dumps(params | dict(rope_theta=1e4, max_seq_len=512) | changes))


@pytest.mark.vllm
def test_a_clamp_that_vllm_ignores_is_found_at_its_published_value_and_again_from_the_trace(check, tmp_path):
    config_like("olmoe/clip_qkv", tmp_path, clip_qkv=8.0)
    report = check(tmp_path, tmp_path / "trace", tiny=True)
    assert (report.verdict, report.location) == ("logic bug", "model.layers.0.self_attn")
    assert diagnose_file(tmp_path, tmp_path / "trace").rows == report.rows

    title, command = report.markdown.partition("\n")[0], re.search("```sh\n(.*)", report.markdown)[1]
    assert tmp_path.name in title and str(tmp_path) not in report.markdown
    again = settings_from(build_parser().parse_args(shlex.split(command)[1:]))
    assert (again.model, again.tiny, list(again.workloads)) == (tmp_path.name, True, ["single"])
    assert "vllm/model_executor/models/olmoe.py" in report.markdown
    script = report.markdown.partition("```python\n")[2]
    assert "GAINS" in script and not re.search("PREEMPT|lora|adapter|image|PROCESSOR|draft|allowed", script)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("name", "changes", "verdict", "gap"),
    [
        ("llama", {}, CLEAN, None),
        ("olmoe/clip_qkv", {"clip_qkv": 8.0}, "inconclusive", "without clip_qkv"),
        ("qwen2", {"num_hidden_layers": 28, "max_window_layers": 21}, "inconclusive", "sliding_attention"),
    ],
)
def test_a_trace_of_the_first_way_of_shrinking_meets_its_own_model(
    check, monkeypatch, tmp_path, name, changes, verdict, gap
):
    if layers := changes.get("num_hidden_layers"):
        types = ["full_attention"] * 21 + ["sliding_attention"] * (layers - 21)
        changes = changes | {"layer_types": types}
    config_like(name, tmp_path, **changes)
    monkeypatch.setattr(setup, "tiny_checkpoint", lambda *given, **_: tiny_checkpoint(*given, version=1, gains={}))
    check(tmp_path, tmp_path / "trace", tiny=True, engine_args={"disable_sliding_window": bool(layers)})
    trace = Trace.load(tmp_path / "trace")
    del trace.run["tiny_version"], trace.run["tiny_gains"], trace.run["check"]["not_honoured"]
    del trace.provenance["attention_backends"], trace.provenance["model_runners"]
    trace.save(tmp_path / "trace")
    report = diagnose_file(tmp_path, tmp_path / "trace")
    assert [row.verdict for row in report.workloads] == [CLEAN] and report.verdict == verdict
    assert gap is None or gap in report.doubt.sentence


@pytest.mark.vllm
def test_a_format_that_the_tiny_model_cannot_have_is_never_clean(check, tmp_path):
    config_like("llama", tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    with pytest.raises(LabError, match="cannot call the model clean"):
        check(tmp_path)
    report = check(tmp_path, tiny=True)
    assert report.verdict == "inconclusive" and "its quantisation" in report.doubt.sentence


@pytest.mark.vllm
def test_a_setting_that_vllm_turns_off_is_a_doubt_and_the_text_names_no_kernel(check):
    report = check(CONFIGS / "llama", tiny=True, engine_args={"async_scheduling": True})
    assert report.verdict == "inconclusive" and "async_scheduling was not exercised" in report.doubt.sentence
    assert re.search(r"attention backend was TRITON_ATTN, and its model runner was V\d", str(report))
    assert "unified_attention" in report.provenance["stood_in"] and "unified_attention" not in str(report)


@pytest.mark.parametrize(
    ("code", "arguments", "doubt"),
    [
        ("modeling_acme.AcmeForCausalLM", {"trust_remote_code": True}, "own code .* is never run"),
        ("modeling_acme.AcmeForCausalLM", {}, "own code .* is never run"),
        ("modeling_llama.LlamaForCausalLM", {"trust_remote_code": True}, "own code .* is never run"),
        ("modeling_llama.LlamaForCausalLM", {}, None),
        (None, {"trust_remote_code": True, "tokenizer_mode": "auto"}, None),
        (None, {"hf_overrides": {"rms_norm_eps": 0.1}}, "for vLLM and not for the reference"),
        (None, {"hf_overrides": {"architectures": ["MistralForCausalLM"], "model_type": "llama"}}, None),
        (None, {"revision": "v2"}, "revision was not exercised"),
        (None, {"compilation_config": {"mode": 3}}, "runs no compiled graph"),
    ],
)
def test_code_or_a_setting_that_a_check_cannot_honour_is_a_doubt(tmp_path, code, arguments, doubt):
    config_like("llama", tmp_path, **{"auto_map": {"AutoModelForCausalLM": code}} if code else {})
    found = doubts_about(resolve(tmp_path), Settings(tmp_path, engine_args=arguments), [])
    assert [bool(re.search(doubt, each.sentence)) for each in found] == [True] * bool(doubt)


def test_a_feature_that_an_argument_turns_on_must_happen():
    assert Settings("", engine_args={"speculative_config": {"method": "ngram"}}).required == ["speculative"]
    assert Settings("", engine_args={"enable_prefix_caching": False}).required == []


@pytest.mark.vllm
def test_a_tensor_that_neither_side_uses_is_a_doubt(check, tmp_path):
    support.small_model("qwen3", head_dim=32).save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"model.layers.0.self_attn.o_proj.bias": torch.ones(64)}, tmp_path / "model.safetensors")
    report = check(tmp_path)
    assert report.verdict == "inconclusive" and "self_attn.o_proj.bias" in report.doubt.sentence


@pytest.mark.vllm
def test_a_tokenizer_that_drops_every_space_is_a_logic_bug_at_the_prompt(check, tmp_path, monkeypatch):
    support.small_model(hidden_size=128).save_pretrained(tmp_path)
    tokenizer = support.word_tokenizer()
    tokenizer.backend_tokenizer.decoder = pytest.importorskip("tokenizers").decoders.Fuse()
    monkeypatch.setattr(Checkpoint, "tokenizer", tokenizer)
    report = check(tmp_path, tmp_path / "trace")
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", "prompt", "tokenizer")
    assert "AutoTokenizer" in report.markdown and "import LLM" not in report.markdown
    assert diagnose_file(tmp_path, tmp_path / "trace").cause == report.cause


@pytest.mark.vllm
def test_mistrals_own_files_are_loaded_as_production_loads_them(check, tmp_path):
    model = support.small_model("mistral", hidden_size=128, sliding_window=None)
    model.save_pretrained(tmp_path)
    add_mistrals_format(tmp_path, model)
    report = check(tmp_path)
    assert report.verdict == CLEAN and "Mistral's own format" in str(report)
    assert "params.json" in doubts_about(resolve(tmp_path), Settings(tmp_path, tiny=True), [])[0].sentence
    model.model.layers[1].mlp.down_proj.weight.data *= 2  # in that copy alone
    add_mistrals_format(tmp_path, model)
    assert check(tmp_path).location == "model.layers.1.mlp"


@pytest.mark.vllm
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_block_fp8_that_is_rounded_again_to_powers_of_two_is_clean(check, tmp_path, dtype):
    write_checkpoint(tmp_path)
    change_config(tmp_path, quantization_config=SCHEMES["fp8 block"])
    report = check(tmp_path, tmp_path / "trace", tiny=True, dtype=dtype)
    assert report.verdict == CLEAN, report
    assert report.table["floor"].median() < 2 * torch.finfo(getattr(torch, dtype)).eps + 1e-5
    seen = Trace.load(tmp_path / "trace").provenance["power_of_two_scales"]
    assert seen["mlp/down_proj"] == {"weights": True, "inputs": True}


@pytest.mark.vllm
def test_a_convolution_that_keeps_rejected_drafts_is_placed_inside_its_block(check):
    """vllm#50272. vLLM's block returns nothing, and writes its output into an argument."""
    report = check(CONFIGS / "lfm2", tiny=True, workloads=["speculative"])
    assert (report.verdict, report.location) == ("logic bug", "model.layers.0.conv")


@pytest.mark.vllm
def test_attention_is_compared_where_the_layer_holds_its_parts_itself(check):
    report = check(CONFIGS / "jamba", tiny=True, tp=2)
    errors = report.table.set_index(["place", "what"])["error"]
    assert report.verdict == CLEAN and errors["model.layers.1.self_attn", "output"] < 1e-5
