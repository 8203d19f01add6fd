import ast
import re
from collections import Counter

import playing
import pytest
from playing import CHANGES, LIGHT, code_cells, is_folded, kernel, read

CHAPTERS = range(1, len(playing.NOTEBOOKS) + 1)
SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def free_names(scope):
    own = {node.arg for node in ast.walk(scope) if isinstance(node, ast.arg)}
    names = [node for node in ast.walk(scope) if isinstance(node, ast.Name)]
    own |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return {node.id for node in names} - own


def events(node):
    """Each ("binds" or "reads", name) of the notebook's namespace, in the order of execution."""
    if isinstance(node, SCOPES):
        yield from (("reads", name) for name in free_names(node))
        if hasattr(node, "name"):
            yield "binds", node.name
    elif isinstance(node, ast.Name):
        yield "reads" if isinstance(node.ctx, ast.Load) else "binds", node.id
    elif isinstance(node, ast.alias):
        yield "binds", node.asname or node.name
    else:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.AugAssign):
            yield from (("reads", name) for _, name in events(node.target))
        for child in reversed(children) if isinstance(node, ast.Assign | ast.NamedExpr) else children:
            yield from events(child)


def rebound_names(sources):
    """Names that one cell takes from another, and that more than one cell binds."""
    binders, shared = Counter(), set()
    for tree in map(ast.parse, sources):
        bound = set()
        for kind, name in events(tree):
            if kind == "binds":
                bound.add(name)
            elif name not in bound:
                shared.add(name)
        binders.update(bound)
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        for function in functions:  # it reads its globals when it is called, which may be from any cell
            if any(
                re.search(rf"\b{function.name}\(", other) and f"def {function.name}(" not in other for other in sources
            ):
                shared |= free_names(function)
    return {name for name in shared if binders[name] > 1}


def test_a_rebound_name_is_noticed():
    assert rebound_names(["signs = {}", "signs = table(signs)"]) == {"signs"}
    assert rebound_names(["good = 1\ndef error(): return good", "good = 2", "error()"]) == {"good"}
    assert rebound_names(["x = 1\nprint(x)", "x = 2\nprint(x)"]) == set()


@pytest.mark.parametrize("number", CHAPTERS)
def test_cells_can_be_run_again_in_any_order(number):
    assert rebound_names([cell.source for cell in code_cells(read(number))]) == set()


@pytest.mark.parametrize("number", CHAPTERS)
def test_every_assertion_is_folded_and_inside_a_claim(number):
    for cell in code_cells(read(number)):
        tree = ast.parse(cell.source)
        claims = [n for n in ast.walk(tree) if isinstance(n, ast.With) and "claim(" in ast.unparse(n.items[-1])]
        held = {node for claim in claims for node in ast.walk(claim)}
        for assertion in (node for node in ast.walk(tree) if isinstance(node, ast.Assert)):
            assert is_folded(cell) and assertion in held, ast.unparse(assertion)


@pytest.mark.parametrize("number", CHAPTERS)
def test_each_change_names_something_that_the_chapter_shows(number):
    shipped = playing.changed_sources(number, {})
    assert all(playing.changed_sources(number, changes) != shipped for changes in CHANGES[number])


@pytest.mark.parametrize("number", LIGHT)
def test_a_cell_gives_the_same_when_run_again_and_each_solution_is_right(number):
    notebook = read(number)
    sources = [cell.source for cell in code_cells(notebook)]
    with kernel(strict=True) as run:
        first = [run(source) for source in sources]
        assert [text for ended, text in first if not ended] == []
        for source, (_, text) in reversed(list(zip(sources, first, strict=True))):
            ended, again = run(source)
            assert ended and again.split() == text.split(), source
        for code in playing.solutions(notebook):
            exercise = re.match(r"def (\w+)", code)
            assert "Right." in run(f"{code}\ncheck({exercise[1]})" if exercise else code)[1], code


@pytest.mark.parametrize("number", LIGHT)
def test_a_changed_value_gives_a_result_or_a_sentence(number):
    shown = playing.play(number)
    assert len(set(shown)) == len(CHANGES[number])
    if number == 7:
        assert (
            "0% of the outputs differ" in shown[1] and "no longer holds that the two kernels often differ" in shown[1]
        )


@pytest.mark.parametrize("strict", [True, False])
def test_a_failed_claim_stops_a_build_and_not_a_learner(strict):
    with kernel(strict) as run:
        run(code_cells(read(1))[0].source)
        for body, sentence in (("assert 1 > 2", "no longer holds that one"), ("{}[4]", "needed to show that one")):
            ended, text = run(f"with claim('one is large'):\n    {body}\n    print('so')\nprint('goes on')")
            assert (ended, sentence in text) == (not strict, not strict)
            assert "The claim that one is large fails" in text if strict else "so\n" not in text


def test_a_cell_that_fails_in_a_live_kernel_says_why_in_a_sentence():
    with kernel(strict=False) as run:
        run(code_cells(read(1))[0].source)
        assert run("check(len)") == (False, "No exercise is called 'len'. Keep the name that the stub has.")
        ended, text = run("tp = 0\ntorch.ones(4).chunk(tp)")
        assert not ended and text.startswith("This cell stopped at “torch.ones(4).chunk(tp)”, with RuntimeError: chunk")
        assert "Traceback" not in text and "Traceback" in run("%tb")[1]


def test_the_cell_after_an_interrupted_one_says_so_once():
    with playing.kernel(strict=False) as run:
        for _ in range(2):  # a learner may run the set-up again
            run("from aria_tiny_lab.course import explain_errors; explain_errors()")
        run("import signal, time; signal.raise_signal(signal.SIGINT); time.sleep(60)")
        assert run("1 + 1")[1].count("did not finish") == 1
        assert "did not finish" not in run("2 + 2")[1]


@pytest.mark.vllm
def test_a_chapters_vllm_stays_between_cells_and_ends_when_one_fails():
    start = "import_vllm_meanwhile(1, torch.float32)"
    count = "print(len(psutil.Process().children()))"
    with kernel(strict=False) as run:
        run("import psutil, torch\nfrom aria_tiny_lab.course import chapter_engine, import_vllm_meanwhile")
        for ending in ("1 / 0", "raise KeyboardInterrupt", "with chapter_engine('vllm'): pass"):
            assert run(start)[0] and run(start)[0]
            assert run(count)[1].strip() == "1"
            run(ending)
            assert run(count)[1].strip() == "0"
