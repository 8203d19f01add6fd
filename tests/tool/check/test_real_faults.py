"""Real faults of vLLM's, in its own wheels. benchmarks/real_faults.py runs all of them."""

import importlib

import pytest
from support import ROOT

from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.vllm_engine.engine import VllmEngine

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def engine():
    """Only the latest one is kept, so the tests are in the order of their releases."""
    running = {}

    def of(release, arguments=None):
        if release not in running:
            close()
            running[release] = VllmEngine(vllm=release)
        running[release].arguments = arguments or {}
        return running[release]

    def close():
        while running:
            running.popitem()[1].__exit__()

    yield of
    close()


@pytest.fixture
def measure(engine, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("real_faults")

    def run(name, release):
        case = benchmark.all_cases()[name]
        return benchmark.measure(engine(release, case.engine_args), case)

    return run


@pytest.mark.parametrize(
    ("name", "release", "place", "workload"),
    [
        ("head_bias", "0.24.0", "lm_head", "single"),
        ("gdn_stale_state", "0.30.0", "model.layers.0.linear_attn", "reuse"),
        ("alpha_pattern", "0.31.0", "model.layers.0.self_attn", "lora"),
    ],
)
def test_a_real_fault_is_found_in_the_release_that_had_it(measure, name, release, place, workload):
    found = measure(name, release)
    assert (found["verdict"], found["location"]) == ("logic bug", place)
    assert [each for each, verdict in found["workloads"].items() if verdict != "rounding noise"] == [workload]


def test_a_step_with_no_draft_after_an_accepted_one_shows_a_stale_recurrent_state(engine):
    """vllm#39273, which 0.32.0 fixed."""
    options = Settings(CONFIGS / "qwen3_next", tiny=True, workloads=["speculative"])
    report = check_in(engine("0.31.0"), options, find_trigger=False)
    assert (report.verdict, report.location) == ("logic bug", "model.layers.0.linear_attn")
    assert report.coverage.draftless_steps >= 2


def test_a_real_fault_is_gone_in_the_release_that_fixed_it(measure):
    assert measure("gdn_stale_state", "0.31.0")["verdict"] == "rounding noise"
