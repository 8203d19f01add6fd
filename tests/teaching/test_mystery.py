import pytest
import torch

from aria_tiny_lab import LabError, diagnose, record
from aria_tiny_lab.teaching.mystery import Mystery


@pytest.mark.parametrize("seed", range(12))
def test_a_mystery_can_be_solved_and_only_one_verdict_is_accepted(seed):
    case = Mystery(seed)
    report = diagnose(case.reference, record(case.candidate, case.ids, decode_steps=4))
    accepted = [v for v in type(report.verdict) if case.submit(v, report.location).right]
    assert accepted == [report.verdict]
    if report.verdict.is_fault:
        for place in (None, "", "model", "lm_head", "nowhere"):
            assert "The verdict is right, but" in case.submit(report.verdict, place).message


def test_a_seed_gives_the_same_case_and_does_not_give_it_away():
    first, second = Mystery(3), Mystery(3)
    assert torch.equal(first.candidate(first.ids).logits, second.candidate(second.ids).logits)
    assert first._case.name not in repr(first)
    with pytest.raises(LabError, match="must be one of"):
        first.submit("broken")
