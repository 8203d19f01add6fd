import json
from dataclasses import replace

import pytest
import verify_hardware
from verify_hardware import Step

from aria_tiny_lab.cli import doctor, run
from aria_tiny_lab.incidents.rms_norm import kernels


def test_a_cpu_skips_the_steps_that_need_a_gpu_by_name():
    skipped = {step.name: step.skipped for step in verify_hardware.steps()}
    assert "no GPU" in skipped["the GPU tests"] and "AITER" in skipped["drift in AITER"]
    assert not skipped["Aria in the lab's engine"] and not skipped["drift, emulated"]


@pytest.mark.parametrize(("kept", "status"), [(2, 0), (3, 1), (4, 1)])
def test_every_outcome_is_written_and_a_bad_one_fails_the_run(tmp_path, monkeypatch, kept, status):
    steps = [
        Step("skips", ["none"], bool, "there is no GPU"),
        Step("agrees", ["platform"], lambda result: result["status"] == 0),
        Step("crashes", ["no_such_module", "--json"], bool),
        Step("differs", ["platform"], lambda result: result["status"] == 1),
    ]
    monkeypatch.setattr(verify_hardware, "steps", lambda: steps[:kept])
    monkeypatch.setattr(verify_hardware, "REPORT", tmp_path / "report.json")
    assert verify_hardware.main() == status
    outcomes = [step["outcome"] for step in json.loads((tmp_path / "report.json").read_text())["steps"]]
    assert outcomes == ["skipped", "as the book says", "failed", "not as the book says"][:kept]


def step_named(start):
    return next(step for step in verify_hardware.steps() if step.name.startswith(start))


@pytest.mark.parametrize(("version", "has_bug"), [("0.24.0+rocm721", True), ("0.33.0", True), ("0.34.0rc1", False)])
def test_a_clean_aria_is_the_right_result_only_in_a_release_that_has_mended_it(monkeypatch, version, has_bug):
    def sweep(released_kl):
        return {"rows": [{"variant": "fixed", "tp": 2, "kl": 0}, {"variant": "released", "tp": 2, "kl": released_kl}]}

    monkeypatch.setattr(verify_hardware, "version_of", lambda name: version)
    agrees = step_named("Aria in vLLM").agrees
    assert (agrees(sweep(0.5)), agrees(sweep(0))) == (has_bug, not has_bug)
    [check] = [step for step in verify_hardware.steps() if "tiny-aria" in step.command]
    assert check.agrees({"verdict": "rounding noise", "cause": None}) != has_bug


@pytest.mark.triton
@pytest.mark.parametrize(("stand_in", "agrees"), [("truncate", True), ("native", False)])
def test_on_an_mi300_aiter_is_compared_with_its_interpreted_code(monkeypatch, capsys, stand_in, agrees):
    """The GPU is a mock, and an emulation plays AITER."""
    mock = replace(kernels.get_kernel(stand_in), name="aiter", real=True)
    monkeypatch.setitem(kernels._MAKERS, "aiter", lambda: mock)
    monkeypatch.setattr(doctor, "KERNELS", ("aiter", "aiter-gfx942"))
    monkeypatch.setattr(verify_hardware, "has_aiter", lambda: True)
    for module in (doctor, verify_hardware):
        monkeypatch.setattr(module, "rocm_architecture", lambda: "gfx942")
    step = step_named("AITER against")
    assert not step.skipped and run(step.command[1:]) == 0
    assert step.agrees(json.loads(capsys.readouterr().out)) == agrees
