import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, small_model

import aria_tiny_lab
from aria_tiny_lab import LabError, Report, Trace, Verdict, diagnose, record
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.pytest_plugin import Lab, _file_name
from aria_tiny_lab.tool.findings import doubt
from aria_tiny_lab.vllm_engine.engine import why_not

IDS = random_tokens(200, 2, 16)
EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (ROOT / "book/testing.md").read_text())[1]
PLANTED = """
import test_example


def test_planted(aria_lab, monkeypatch):
    model = test_example.load_my_model()
    model.model.layers[3].mlp.register_forward_hook(lambda module, args, output: 1.2 * output)
    monkeypatch.setattr(test_example, "load_my_model", lambda: model)
    test_example.test_my_changes_only_round(aria_lab)
"""
UNUSED = """
import sys


def test_nothing_heavy(request):
    assert request.config.pluginmanager.has_plugin("aria_lab")
    assert not {"torch", "numpy", "transformers", "httpx"} & set(sys.modules)
"""


def run_pytest(folder, *arguments):
    """As a user's own project, with only this package's plugin, which is found by its entry point."""
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "-p", "aria_lab", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    (folder / "pytest.ini").touch()
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_the_books_example_passes_and_fails_on_a_planted_fault(tmp_path):
    (tmp_path / "test_example.py").write_text(EXAMPLE)
    (tmp_path / "test_planted.py").write_text(PLANTED)
    out = run_pytest(tmp_path, *(["-k", "not vllm"] if why_not() else []))
    assert f"1 failed, {1 if why_not() else 2} passed" in out and "FAILED test_planted.py" in out, out
    assert "logic bug at model.layers.3.mlp" in out and "\nrounding noise\n" in out
    (kept,) = (tmp_path / "aria-lab-traces").iterdir()
    assert str(kept) in out and Trace.load(kept).model["model_type"] == "llama"


def test_a_run_that_does_not_use_the_fixture_is_left_alone(tmp_path):
    (tmp_path / "test_unused.py").write_text(UNUSED)
    assert "1 passed" in run_pytest(tmp_path)
    assert not (tmp_path / "aria-lab-traces").exists()


@pytest.fixture
def models():
    reference = small_model()
    candidate = copy.deepcopy(reference)
    candidate.model.layers[1].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    return reference, candidate


def test_the_kept_trace_gives_the_same_verdict_again(tmp_path, models):
    reference, candidate = models
    lab = Lab(tmp_path / "kept" / "trace")
    assert lab.diagnose(reference, reference, IDS).verdict == Verdict.NOISE and not list(tmp_path.iterdir())
    with pytest.raises(AssertionError, match="logic bug at model.layers.1.mlp"):
        lab.diagnose(reference, record(candidate, IDS))
    assert diagnose(reference, Trace.load(tmp_path / "kept" / "trace")).location == "model.layers.1.mlp"


def test_a_folder_that_cannot_be_made_does_not_hide_the_report(tmp_path, models):
    (tmp_path / "file").touch()
    with pytest.raises(AssertionError, match="(?s)logic bug.*could not be kept"):
        Lab(tmp_path / "file" / "trace").diagnose(*models, IDS)


def test_a_model_needs_inputs_and_a_trace_takes_none(tmp_path, models):
    with pytest.raises(LabError, match="Give the input_ids"):
        Lab(tmp_path / "trace").diagnose(*models)
    with pytest.raises(LabError, match="Give no inputs"):
        Lab(tmp_path / "trace").diagnose(models[0], record(models[1], IDS), IDS)


def test_an_inconclusive_check_fails_and_keeps_what_was_recorded(tmp_path, monkeypatch, nothing_left):
    def check(model, tp, keep_trace):
        Path(keep_trace).write_text(f"{model} at {tp}")
        return Report([doubt("near the floor", "Too close to call.")])

    monkeypatch.setattr(aria_tiny_lab, "check", check)
    with pytest.raises(AssertionError, match="inconclusive\nToo close to call"):
        Lab(tmp_path / "trace").check("mine", tp=2)
    assert (tmp_path / "trace").read_text() == "mine at 2"


def test_an_inconclusive_comparison_fails(tmp_path):
    for name, length in (("a", 12), ("b", 9)):
        logprobs = {"tokens": ["x"] * length, "token_logprobs": [-0.37] * length}
        (tmp_path / name).write_text(json.dumps({"choices": [{"logprobs": logprobs}]}))
    assert Lab(tmp_path / "trace").compare(tmp_path / "a", tmp_path / "a").verdict == Verdict.NOISE
    with pytest.raises(AssertionError, match="inconclusive"):
        Lab(tmp_path / "trace").compare(tmp_path / "a", tmp_path / "b")


def test_each_test_gets_a_plain_file_name_of_its_own():
    tests = ["a.py::test[org/model]", "a.py::test[org-model]", "b.py::test[org/model]", f"a.py::test[../{'é_' * 300}]"]
    names = set(map(_file_name, tests))
    assert len(names) == len(tests) and all(re.fullmatch(r"[\w-]{1,120}\.safetensors", name) for name in names)
