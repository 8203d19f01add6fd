"""Faults in vLLM's own source, reached through another interpreter, as a maintainer's checkout is."""

import pytest

from aria_tiny_lab.course.bench import Bench
from aria_tiny_lab.course.faults.in_vllm import Switches
from aria_tiny_lab.incidents.survey.findings import CONFIGS
from aria_tiny_lab.runs.check import check_in
from aria_tiny_lab.runs.options import Options

pytestmark = pytest.mark.vllm
ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp"


@pytest.fixture(scope="module")
def check_with():
    def check(fault, model, **options):
        with switches.on(fault):
            return check_in(bench.engine, Options(model, tiny=True, **options))

    with Switches() as switches, Bench(edits=switches.edits) as bench:
        yield check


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
def test_a_fault_of_one_workload_is_placed_and_given_its_trigger(check_with, workload, location, trigger):
    report = check_with(workload, CONFIGS / "llama", workloads=["single", workload])
    assert [(each.name, each.verdict) for each in report.workloads] == [
        ("single", "rounding noise"),
        (workload, "logic bug"),
    ]
    assert (report.location, report.trigger) == (location, trigger)
    compile(report.markdown.partition("```python\n")[2].partition("```")[0], "script", "exec")


def test_a_fault_that_needs_an_image(check_with):
    report = check_with("image", "tiny-aria", workloads=["single", "image"])
    assert [each.verdict for each in report.workloads] == ["rounding noise", "logic bug"]
    assert report.trigger == "only with an image" and "layers.0" in report.location, report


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
