import importlib
import json
import pkgutil
import re
import subprocess
import sys

import playing
import pytest
from support import ROOT

from aria_tiny_lab import _moved

PACKAGE = ROOT / "aria_tiny_lab"
FIRST_EDITION = json.loads((ROOT / "tests/book/first_edition_imports.json").read_text())
DOORS = [
    "aria_tiny_lab",
    "aria_tiny_lab.course",
    *(f"aria_tiny_lab.incidents.{n}" for n in ("aria", "rms_norm", "survey")),
]


def test_all_that_the_first_editions_chapters_import_still_imports():
    """In a new process, where no new module has been imported yet."""
    assert sum(map(len, FIRST_EDITION.values())) == 103
    lines = [f"from {module} import {', '.join(names)}" for module, names in FIRST_EDITION.items()]
    subprocess.run([sys.executable, "-c", "\n".join(line for line in lines if "triton_norm" not in line)], check=True)


@pytest.mark.parametrize("old", _moved.MOVED)
def test_an_old_module_gives_the_objects_of_its_new_home(old):
    if "triton" in old:
        pytest.importorskip("triton")
    module = importlib.import_module(f"aria_tiny_lab.{old}")
    homes = [vars(importlib.import_module(f"aria_tiny_lab.{home}")) for home in _moved.MOVED[old]]
    assert not (PACKAGE / f"{old.replace('.', '/')}.py").exists()
    for name in FIRST_EDITION.get(module.__name__, ()) if homes else ():
        assert any(home.get(name) is getattr(module, name) for home in homes)


def test_the_first_editions_engine_still_has_its_switch(small_aria):
    import torch
    from aria_tiny_lab.engines.lab import LabEngine

    with LabEngine() as engine, engine.start(small_aria, 2, torch.float32) as model:
        released = model.trace([5, 6, 7])
        assert model.set_fixed(True)
        assert released.output("0/norm", call=1).shape == (1, 3, 160)
        assert not torch.equal(released.output("0/mlp"), model.trace([5, 6, 7]).output("0/mlp"))


@pytest.mark.parametrize("door", DOORS)
def test_every_name_at_a_front_door_is_there_and_hides_no_module(door):
    package = importlib.import_module(door)
    assert all(hasattr(package, name) for name in package.__all__)
    assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & set(package.__all__)


def test_the_tool_names_no_incident():
    tables = {"__init__.py", "_moved.py", "models/built_in.py", "models/quirks.py"}
    files = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    tool = {name: text for name, text in files.items() if not name.startswith(("incidents/", "course/", "cli/"))}
    incident = r"(?i)(?<![a-z])aria(?![-_](tiny|lab))|mixtral|MI300"
    assert {name for name, text in tool.items() if re.search(incident, text)} == tables


@pytest.mark.parametrize("number", range(1, len(playing.NOTEBOOKS) + 1))
def test_a_chapter_opens_a_deeper_module_only_to_show_its_source(number):
    code = "\n".join(cell.source for cell in playing.code_cells(playing.read(number)))
    for module, names in re.findall(r"from (aria_tiny_lab\S*) import (\([^)]*\)|.*)", code):
        assert module in DOORS or any(f"source({name}" in code for name in re.findall(r"\w+", names))
