"""`record` and `diagnose`: the two halves of a check."""

import json

import psutil
import pytest
import support
import torch

from aria_tiny_lab import diagnose, record
from aria_tiny_lab.cli import run
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.tool.reference import load_mapped
from aria_tiny_lab.tool.survey.architectures import CONFIGS


@pytest.mark.vllm
def test_two_ranks_that_were_started_apart_record_one_trace(tmp_path, monkeypatch, capsys, nothing_left):
    model, trace, ranks = CONFIGS / "aria", tmp_path / "trace", []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        ranks.append(support.launch("record", model, trace, "--tiny", "--tp", 2, "--workload", "single", "batch"))
    errors = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], errors
    assert run(["diagnose", str(model), str(trace), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert "shared_experts counted 2.00 times" in found["cause"]
    assert [row["name"] for row in found["workloads"]] == ["single", "batch"]


@pytest.mark.parametrize("kind", ["mixtral", "gemma"])
def test_a_reference_that_stays_in_its_files_judges_as_a_loaded_one_does(tmp_path, kind):
    support.small_model(kind, torch.bfloat16).save_pretrained(tmp_path)
    loaded, candidate = (resolve(tmp_path).load(torch.float32, attn_implementation="eager") for _ in range(2))
    mapped, ids = load_mapped(resolve(tmp_path), torch.float32), torch.arange(3, 23)[None]
    assert diagnose(mapped, record(candidate, ids)).verdict == "rounding noise"
    support.plant(candidate, "model.layers.1.self_attn.o_proj")
    trace = record(candidate, ids)
    assert str(diagnose(mapped, trace)) == str(diagnose(loaded, trace))


def test_a_mapped_reference_does_not_undo_changes_to_a_model_from_the_same_file(tmp_path):
    support.small_model().save_pretrained(tmp_path)
    weight = resolve(tmp_path).load(torch.float32).lm_head.weight.data.zero_()
    load_mapped(resolve(tmp_path), torch.float32)(torch.arange(3, 23)[None])
    assert not weight.any()


def test_a_mapped_reference_leaves_its_weights_in_the_checkpoint_and_none_of_them_in_memory(tmp_path):
    support.small_model(hidden_size=512, intermediate_size=2048).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    mapped = load_mapped(resolve(tmp_path), torch.float32)
    mapped(torch.arange(3, 23)[None])
    regions = psutil.Process().memory_maps()
    assert [region.rss < file.stat().st_size / 10 for region in regions if region.path == str(file)] == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ep"], "needs --tp 2"),
        (["--ep", "--tp", "2"], "has no experts"),
        (["--pp", "99"], "too few for 99 stages"),
        (["--workload", "image"], "no vision tower"),
        (["--workload", "prefix", "--engine-arg", "enable_prefix_caching=false"], "conflicts with"),
        (["--engine-arg", "enforce_eager=false"], "Use a GPU"),
        (["--engine-arg", "max_num_seq=4"], "Did you mean max_num_seqs?"),
        (["--lora", "nowhere"], "Give the folder that peft saved"),
    ],
)
@pytest.mark.vllm
def test_what_cannot_work_is_refused_before_vllm_is_imported(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr("aria_tiny_lab.vllm_engine.hosts.Host", lambda *_: pytest.fail("vLLM was started"))
    assert run(["check", str(CONFIGS / "llama"), *arguments]) == 2
    assert message in capsys.readouterr().err
