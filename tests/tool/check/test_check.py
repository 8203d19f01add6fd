"""Faults are planted in a live vLLM, and found by the loop that `check` and the survey share."""

import json

import pytest
import support
import torch

from aria_tiny_lab import Trace, diagnose
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.tool.check import workloads
from aria_tiny_lab.tool.check.inputs import Inputs
from aria_tiny_lab.tool.check.run import plan_of
from aria_tiny_lab.tool.check.verdicts import judge_workloads
from aria_tiny_lab.tool.reference import load_reference
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint
from aria_tiny_lab.vllm_engine import capture
from aria_tiny_lab.vllm_engine.engine import VllmEngine


def record_workloads(live, names):
    return {name: plan_of(name, Inputs(live.config.checkpoint)).play(live) for name in names}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_checkpoint(resolve(CONFIGS / "glm4_moe"), 2, tmp_path_factory.mktemp("tiny"))[0]


@pytest.fixture(scope="module")
def live(tiny):
    with VllmEngine({"enable_prefix_caching": True}) as engine, engine.start(tiny, 2, torch.float32) as started:
        yield started


@pytest.fixture(scope="module")
def reference(live):
    return load_reference(live.config.checkpoint, live.config.dtype)


@pytest.fixture
def planted(live, reference):
    def judge(names=("single",), **fault):
        live.apply(support.plant, **fault)
        return judge_workloads(reference, record_workloads(live, names))

    yield judge
    live.apply(support.unplant)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("module", "site"),
    [
        ("self_attn.qkv_proj", "self_attn.q_proj"),
        ("self_attn.k_norm", "self_attn.k_norm"),
        ("self_attn.attn", "self_attn.attn"),
        ("self_attn.o_proj", "self_attn.o_proj"),
        ("mlp.shared_experts.gate_up_proj", "mlp.shared_experts.gate_proj"),
        ("mlp.shared_experts.down_proj", "mlp.shared_experts.down_proj"),
        ("mlp.gate", "mlp.gate"),
    ],
)
def test_a_fault_is_placed_inside_its_block(planted, module, site):
    report = planted(module=f"model.layers.1.{module}")
    assert (report.location, report.site) == (f"model.layers.1.{site.partition('.')[0]}", f"model.layers.1.{site}")


@pytest.mark.vllm
def test_a_fault_in_the_shared_rotary_embedding_is_placed_in_the_first_layer(planted):
    assert planted(module="model.layers.1.self_attn.rotary_emb").site == "model.layers.0.self_attn.rotary_emb"


@pytest.mark.vllm
def test_a_fault_that_needs_a_split_prefill_shows_in_that_workload_alone(planted):
    report = planted(["single", "chunked"], module="model.layers.0.self_attn.attn", rows=8)
    assert [(each.name, each.verdict) for each in report.workloads] == [
        ("single", "rounding noise"),
        ("chunked", "logic bug"),
    ]
    assert report.verdict == "logic bug" and set(report.table["workload"]) == {"single", "chunked"}


@pytest.mark.vllm
def test_a_batch_and_a_hit_in_the_prefix_cache_are_just_rows(live, reference):
    prompt = list(range(10, 60))
    first, later = workloads.Workload("first", [prompt], 1), workloads.Workload("later", [prompt[:40], [7, 8, 9]], 2)
    report = diagnose(reference, live.record(first, later))
    covered = report.coverage
    assert report.verdict == "rounding noise", report
    assert (covered.requests, covered.cached_tokens, covered.shared_steps, covered.split_prefills) == (3, 32, 3, 0)


@pytest.mark.vllm
@pytest.mark.parametrize(("required", "verdict"), [(True, "inconclusive"), (False, "rounding noise")])
def test_a_workload_counts_only_if_it_happened(live, reference, required, verdict):
    whole = record_workloads(live, ["single"])["single"]
    report = judge_workloads(reference, {"single": whole, "chunked": whole}, required)
    assert (report.verdict, report.workloads[1].verdict) == (verdict, "inconclusive")
    assert "does not show that the workload chunked happened" in str(report)


@pytest.mark.vllm
def test_a_token_that_is_not_the_best_of_its_logits_is_a_fault(live, reference):
    trace = live.trace([5, 6, 7], 1)
    trace.requests[0].sampled[-1] = int(trace.output("logits")[0, -1].argmin())
    report = diagnose(reference, trace)
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", "sampler", "sampler")


@pytest.mark.vllm
def test_the_capture_program_writes_a_trace_that_is_judged_elsewhere(tiny, tmp_path, nothing_left):
    run = {"format_version": 1, "model": str(tiny.folder), "tp": 2}
    run["workloads"] = [{"name": "mine", "prompts": [[5, 6, 7, 8, 9]], "decode_steps": 2, "step_tokens": 2}]
    (tmp_path / "run.json").write_text(json.dumps(run), "utf-16")
    assert capture.run([f"{tmp_path}/run.json", f"{tmp_path}/out"]) == 0
    trace = Trace.load(tmp_path / "out")
    assert diagnose(tiny.load(), trace).verdict == "rounding noise"
    assert trace.run["tp"] == 2 and str(tiny.folder) not in str(trace.run)
    shards = next(rows for key, rows in trace.rows.items() if key.label == "0/attention/q_proj" and key.part == "out0")
    assert shards[1].tags.T.tolist() == [[0] * 7, list(range(7)), [0, 0, 1, 1, 2, 3, 4], [1] * 7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format_version: Input should be 1"),
        ({"tensor_parallel": 2}, "tensor_parallel: Extra inputs"),
        ({"workloads": [{"name": "a", "prompts": [[]]}]}, "workloads.0.prompts.0: List should have at least 1"),
        ({"workloads": [{"name": "a", "prompts": [[10**9]]}]}, "beyond the vocabulary"),
    ],
)
def test_a_bad_run_file_is_named(tiny, tmp_path, capsys, change, message):
    run = {"format_version": 1, "model": str(tiny.folder), "workloads": [{"name": "a", "prompts": [[5]]}]}
    (tmp_path / "run.json").write_text(json.dumps(run | change))
    assert capture.run([f"{tmp_path}/run.json", f"{tmp_path}/out"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
