import ast
import re

import nbformat
import pytest
from playing import code_cells
from support import ROOT

from aria_tiny_lab import LabError
from aria_tiny_lab.course.exercises import EXERCISES, check

# A plausible slip in each worked solution, and a part of what the checker must then say.
SLIPS = {
    "partial_sum": ("x.chunk(tp, dim=1)[rank] @ weight.chunk(tp, dim=1)", "x @ weight.chunk(tp)", "column split"),
    "shard_gate_up": ("gate, up = fused.chunk(2)", "return fused.chunk(tp)[rank]", "contiguous"),
    "perplexity": (".mean().exp()", ".exp().mean()", "mean first"),
    "expert_weights": (" / kept.sum(-1, keepdim=True)", "", "add up to 1"),
    "reduced_twice": ('outer + ".")', "outer) and inner != outer", "dot"),
    "read_tp": ("1 + ", "", "extra copies"),
    "block_error": ("(tp - 1)", "tp", "TP=1"),
    "rms_norm": ("(x * scale * weight.float()).bfloat16()", "(x * scale).bfloat16() * weight", "Cast once"),
    "spacing": ("128", "256", "half the spacing"),
    "nearest_even": (" and upper % 2 == 1", "", "ties always go up"),
    "near_tie_share": (".mean()", ".sum()", "a count"),
    "share_toward_zero": (".abs()", "", "negative value"),
    "truncate": (" & -0x10000", "", "rounds to nearest"),
    "round_first": ("v_add_u32 {value}, {spare}, {value}", "", "ties always go down"),
    "passes": (" and b[t] in a_top[t]", "", "b's token"),
    "typical_error": ("median", "mean", "router flip"),
    "noise_ratio": ("candidate - exact", "candidate - baseline", "two noises"),
    "gain": ("(candidate - exact)", "candidate", "Subtract 1"),
    "comparable": ("t + 1", "t", "counts too"),
    "one_bos": ("while", "if", "a doubled one"),
    "nucleus_size": (" - probs < p", " <= p", "crosses p"),
    "share_budget": (" - sum(given)", "", "whole step"),
    "cache_hit": ("< len(prompt)", "<= len(prompt)", "last token"),
    "expected_error": ("math.sqrt(12)", "2", "half a step"),
    "to_int8": (".amax(1, keepdim=True)", ".max()", "one scale"),
    "merge_tiles": (" * math.exp(own - peak)", "", "own maximum"),
    "local_experts": ("divmod(experts, ranks)", "experts // ranks, 0", "no rank"),
    "most_checks": ("2 + ", "", "two ends"),
    "count_changes": (" if verdict is not None", "", "neither good nor bad"),
    "first_wrong": ("not error <= limit", "error > limit", "NaN"),
    "always_needed": ("intersection", "union", "every one"),
    "token_logprobs": ("logits[:-1]", "logits[1:]", "position before"),
}


def in_the_book():
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        notebook = nbformat.read(path, 4)
        cells, setup = notebook.cells, ast.parse(code_cells(notebook)[0].source)
        imports = [ast.unparse(line) for line in setup.body if isinstance(line, ast.Import | ast.ImportFrom)]
        for stub, answer in zip(cells, cells[1:], strict=False):
            if "exercise" in stub.metadata.get("tags", ()):
                yield re.match(r"def (\w+)", stub.source)[1], (imports, stub.source, answer.source)


BOOK = dict(in_the_book())


def checked(name, code):
    """With only the names that the exercise's own chapter imports."""
    space = {}
    exec("\n".join([*BOOK[name][0], code]), space)
    return check(space[name])


def test_the_book_the_checkers_and_this_file_list_the_same_exercises():
    assert BOOK.keys() == EXERCISES.keys() == SLIPS.keys() and len(BOOK) >= 15


@pytest.mark.parametrize("name", BOOK)
def test_the_solution_passes_and_the_stub_and_a_slip_do_not(name):
    _, stub, answer = BOOK[name]
    solution = re.search(r"(?s)<summary>Hint<.*<summary>Solution<.*```python\n(.*?)```", answer)[1]
    old, new, advice = SLIPS[name]
    assert checked(name, solution).right
    assert not checked(name, stub).right
    slipped = checked(name, solution.replace(old, new))
    assert not slipped.right and advice in slipped.message


@pytest.mark.parametrize("name", EXERCISES)
def test_each_known_mistake_gets_its_own_advice(name):
    mistakes = EXERCISES[name].mistakes
    assert [EXERCISES[name].check(mistake).message for mistake in mistakes.values()] == list(mistakes)
    assert not EXERCISES[name].check(lambda *_: None).right


@pytest.mark.parametrize(
    ("body", "message"), [("x[0]", "shape [24], where [9, 24]"), ("x", "torch.float32, where"), ("y", "NameError")]
)
def test_an_unknown_mistake_is_described(body, message):
    assert message in checked("truncate", f"def truncate(x): return {body}").message


def test_a_renamed_stub_is_explained():
    with pytest.raises(LabError, match="Keep the name"):
        check(len)
