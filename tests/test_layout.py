import importlib
import pkgutil
import re
import subprocess
import sys

import playing
import pytest
from support import ROOT

PACKAGE = ROOT / "aria_tiny_lab"
DOORS = ["aria_tiny_lab", "aria_tiny_lab.course", "aria_tiny_lab.incidents.aria", "aria_tiny_lab.incidents.rms_norm"]


def modules_after(code):
    """In a new process."""
    program = f"import sys; {code}; print(*sys.modules)"
    return subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize("door", DOORS)
def test_every_name_at_a_front_door_is_there_and_hides_no_module(door):
    package = importlib.import_module(door)
    assert package.__all__ and all(hasattr(package, name) for name in package.__all__)
    assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & set(package.__all__)


def test_the_reproductions_load_nothing_of_the_tool():
    loaded = modules_after("from aria_tiny_lab import coherence_figure, drift, drift_figure, fingerprint, sweep")
    assert "aria_tiny_lab.incidents.aria.experiment" in loaded
    assert not [name for name in loaded if name.startswith("aria_tiny_lab.tool")]


def test_the_command_line_is_parsed_without_torch():
    loaded = modules_after("from aria_tiny_lab.cli import checking, parser; parser.build_parser()")
    assert not {"torch", "pandas", "pydantic"} & set(loaded)


def test_the_tool_names_no_incident():
    files = [path for folder in ("tool", "core", "vllm_engine") for path in (PACKAGE / folder).rglob("*.py")]
    incident = r"(?i)(?<![a-z])aria(?![-_](tiny|lab))|mixtral|MI300"
    naming = {path.name for path in files if re.search(incident, path.read_text())}
    assert naming == {"named_models.py", "findings.py"}  # the second is the survey's, whose positive control is Aria


@pytest.mark.parametrize("number", range(1, len(playing.NOTEBOOKS) + 1))
def test_a_chapter_opens_a_deeper_module_only_to_show_its_source(number):
    code = "\n".join(cell.source for cell in playing.code_cells(playing.read(number)))
    for module, names in re.findall(r"from (aria_tiny_lab\S*) import (\([^)]*\)|.*)", code):
        assert module in DOORS or any(f"source({name}" in code for name in re.findall(r"\w+", names))
