import ast
import math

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
    assert "itself computes correctly" in case.submit("logic bug", f"{layer}.{innocent}").message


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


FEW_ULPS = 5  # the chapter allows "2 or 3" for a long sum, and takes ten for a fault


def ulps(found):
    return found["error, in ULPs of 1"]


def share_toward_zero(found):
    """None where the chapter says that too few values differ."""
    share = found["toward zero"]
    return int(share.removesuffix("%")) / 100 if share.endswith("%") else None


def scales(found):
    return [float(scale) for scale in found["scale of each token"].split(" to ")]


def looks_like_noise(found):
    if "seen in" not in found:  # every value is equal
        return True
    share = share_toward_zero(found)
    return ulps(found) < FEW_ULPS and (share is None or 0.35 < share < 0.65)


def taught_verdict(found):
    """By the chapter's hint."""
    if looks_like_noise(found):
        return "rounding noise"
    lost_bits = found["dtype"] == "float32" and found["fits in bfloat16"]
    return "precision defect" if ulps(found) < FEW_ULPS or math.isinf(ulps(found)) or lost_bits else "logic bug"


def under_a_bfloat16_step(found):
    return ulps(found) * torch.finfo(getattr(torch, found["dtype"])).eps < torch.finfo(torch.bfloat16).eps


# What each tell says, and what the clues must then show. A tell that is reworded has to be looked at again here.
TELLS = {
    "a few ULPs at most, and show no lean": looks_like_noise,
    "one fixed multiple": lambda found: scales(found)[1] / scales(found)[0] < 1.01 and "experts" in found["seen in"],
    "multiplied by a factor of its own": lambda found: scales(found)[1] / scales(found)[0] > 1.1,
    "Position 0 can attend only to itself": lambda found: found["from position"] == 1,
    "scaled a little, and the small ones most": lambda found: 1 < scales(found)[0] < scales(found)[1] < 1.01,
    "The prefill is right": lambda found: found["from position"] == found["prompt"],
    "become infinite": lambda found: math.isinf(ulps(found)),
    "keep 8 significant bits": lambda found: found["dtype"] == "float32" and found["fits in bfloat16"],
    "under one bfloat16 step, and every one points toward zero": lambda found: (
        under_a_bfloat16_step(found) and share_toward_zero(found) >= 0.98
    ),
}


# In 17 only two values differ, in 29 a float32 sum errs by over one ULP, and in 49 the router's weights grow.
@pytest.mark.parametrize("seed", [109, 49, *range(45)])
def test_the_taught_clues_lead_to_the_verdict_and_the_place_and_agree_with_the_tell(clues, seed):
    case = Mystery(seed)
    found = clues(case)
    assert case.submit(taught_verdict(found), found["starts in"]).right, found
    assert found["starts in"] != "model.embed_tokens"
    (agrees,) = [shows for words, shows in TELLS.items() if words in case._fault.tell]
    assert agrees(found | {"prompt": case.ids.shape[1]}), (case._fault.tell, found)
