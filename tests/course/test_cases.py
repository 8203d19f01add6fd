import pytest

from aria_tiny_lab import LabError
from aria_tiny_lab.core.processes.ranks import Host
from aria_tiny_lab.course.faults.benchmark import run_cases, scores
from aria_tiny_lab.course.faults.catalogue import HANG, RANKS, CaseWorker
from aria_tiny_lab.course.faults.subjects import subject


def test_each_case_gets_its_verdict_and_place_on_a_seed_that_the_book_does_not_use():
    runs = run_cases(["glm4_moe"], seed=1, dtypes=["float32"])
    assert len(runs) >= 18 and runs["right"].all(), runs[~runs["right"]]
    assert scores(runs).loc["diagnose"].tolist() == [(runs["expected"] != "rounding noise").sum(), 0]


def test_the_hang_leaves_no_trace_and_the_collective_log_reports_it():
    model, ids = subject("olmo2")
    with Host(["transformers.models.olmo2.modeling_olmo2", CaseWorker.__module__]) as host:
        with pytest.raises(LabError, match=r"first disagree at .*layers\.1\.self_attn\.o_proj"):
            with host.ranks(RANKS, CaseWorker, timeout=8) as ranks:
                ranks.call("hold", model)
                ranks.call("run", HANG.name, 1, ids)
