import ast

import playing
import pytest
import torch

from aria_tiny_lab import LabError, diagnose, record
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.course.mystery import Mystery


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
    assert first._fault.name not in repr(first)
    with pytest.raises(LabError, match="must be one of"):
        first.submit("broken")


@pytest.mark.parametrize(
    ("seed", "innocent", "guilty"),
    [(1, "self_attn.v_proj", "self_attn"), (31, "mlp.gate", "mlp.experts"), (14, "mlp.experts", "mlp.gate")],
)
def test_an_innocent_part_of_the_faulty_block_is_refused(seed, innocent, guilty):
    case = Mystery(seed)
    layer = ".".join(case._place.split(".")[:3])
    assert case.submit("logic bug", f"{layer}.{guilty}").right
    assert "does its own work rightly" in case.submit("logic bug", f"{layer}.{innocent}").message


@pytest.mark.parametrize("typed", ["Logic bug", " LOGIC_BUG ", "a logic-bug.", "bug"])
def test_a_verdict_is_taken_as_people_type_it(typed):
    assert Mystery(1).submit(typed, " model.layers.1.self_attn ").right


@pytest.fixture(scope="module")
def clues():
    """The function that chapter 15 teaches."""
    space = {"torch": torch, "record": record, "dtype_name": dtype_name}
    for cell in playing.code_cells(playing.read(15)):
        functions = [node for node in ast.parse(cell.source).body if isinstance(node, ast.FunctionDef)]
        exec("\n".join(map(ast.unparse, functions)), space)
    return space["clues"]


@pytest.mark.parametrize("seed", [109, *range(45)])
def test_the_taught_method_leads_to_the_place(clues, seed):
    case = Mystery(seed)
    found = clues(case)
    assert case.submit(case._fault.verdict, found["starts in"]).right, found
    assert found["starts in"] != "model.embed_tokens"
    if seed == 109:
        assert found["from position"] == case.ids.shape[1]
