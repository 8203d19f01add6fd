"""Faults in vLLM's own source, reached through another interpreter, as a maintainer's checkout is."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import support

from aria_tiny_lab.course.bench import Bench, stand_in_config
from aria_tiny_lab.course.faults.in_vllm import Switches
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.survey.architectures import CONFIGS

pytestmark = pytest.mark.vllm
ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp"


@pytest.fixture(scope="module")
def switches():
    with Switches() as switches:
        yield switches


@pytest.fixture(scope="module")
def bench(switches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(support.__file__).parent))
        with Bench(edits=switches.edits) as bench:
            yield bench


@pytest.fixture
def check_with(switches, bench):
    def check(fault, model, **options):
        with switches.on(fault):
            return check_in(bench.engine, Settings(model, tiny=True, **options))

    return check


@pytest.fixture
def require_the_script_to_show(switches, bench, tmp_path):
    def shows_a_fault():
        with bench.engine.host("cpu").ranks(1, support.script_output, tmp_path) as ranks:
            rows = re.findall(r"gap (\S+); (\d+) tokens", ranks.call("strip")[0])
        assert rows
        return any(float(gap) > 1e-3 or int(tokens) for gap, tokens in rows)

    def require(fault, report):
        for name, language in (("config.json", "json"), ("script.py", "python")):
            (tmp_path / name).write_text(report.markdown.partition(f"```{language}\n")[2].partition("```")[0])
        assert not shows_a_fault()
        with switches.on(fault):
            assert shows_a_fault()

    return require


@pytest.mark.parametrize(
    ("workload", "location", "trigger"),
    [
        ("batch", ATTENTION, "only when requests share a batch"),
        ("chunked", ATTENTION, "only when a prefill is split"),
        ("prefix", ATTENTION, "only after a hit in the prefix cache"),
        ("reuse", ATTENTION, "only when a request reuses freed blocks or is preempted"),
        ("long", ATTENTION, "only in a long sequence; from position 128"),
        ("speculative", "sampler", "only with speculative decoding"),
        ("lora", ATTENTION, "only with a LoRA adapter"),
    ],
)
def test_a_fault_of_one_workload_is_placed_and_given_its_trigger(
    check_with, require_the_script_to_show, workload, location, trigger
):
    report = check_with(workload, CONFIGS / "llama", workloads=["single", workload])
    assert [(each.name, each.verdict) for each in report.workloads] == [
        ("single", "rounding noise"),
        (workload, "logic bug"),
    ]
    assert (report.location, report.trigger) == (location, trigger)
    require_the_script_to_show(workload, report)


def test_a_fault_that_needs_an_image(check_with, require_the_script_to_show, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(stand_in_config("qwen3_vl")))
    report = check_with("image", tmp_path, workloads=["single", "image"])
    assert [each.verdict for each in report.workloads] == ["rounding noise", "logic bug"]
    assert report.trigger == "only with an image", report
    assert report.location == "the code between model.visual.merger and the first layer"
    require_the_script_to_show("image", report)


def test_arias_tower_attends_to_padding_until_it_is_masked(bench, monkeypatch):
    def check():
        return check_in(bench.engine, Settings("tiny-aria", tiny=True, workloads=["image"]), find_trigger=False)

    @contextmanager
    def launch_masked(config, launch=bench.engine.launch):
        with launch(config) as live:
            live.apply(support.mask_padded_patches)
            yield live

    assert check().location == "model.vision_tower.encoder.layers.0"
    monkeypatch.setattr(bench.engine, "launch", launch_masked)
    assert check().verdict == "rounding noise"


@pytest.mark.parametrize(
    ("fault", "options", "location", "need"),
    [
        ("ep", {"tp": 2, "ep": True}, EXPERTS, "needs expert parallelism"),
        ("pp", {"pp": 2}, "model.layers.0", "needs pipeline parallelism"),  # its output is spoilt on the way
        ("attention kernel", {"kernels": "triton"}, ATTENTION, "needs vLLM's Triton kernels"),
        ("experts kernel", {"kernels": "triton"}, EXPERTS, "needs vLLM's Triton kernels"),
    ],
)
def test_a_fault_that_needs_an_option_goes_when_that_is_taken_away(check_with, fault, options, location, need):
    report = check_with(fault, CONFIGS / "mixtral", workloads=["single"], **options)
    assert report.verdict == "logic bug" and report.location.startswith(location), report
    assert report.trigger.split("; ")[:2] == ["on a single short request", need]
