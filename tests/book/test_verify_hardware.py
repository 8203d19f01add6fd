import json

import pytest
import verify_hardware
from verify_hardware import Step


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
