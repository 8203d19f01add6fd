import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_chapter_has_its_parts_and_no_outputs(path):
    cells = nbformat.read(path, 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    assert "You will be able to" in cells[0].source and "**Time:**" in cells[0].source
    assert "## Takeaways" in cells[-1].source
    assert f"notebooks/{path.stem}" in (ROOT / "_toc.yml").read_text()


def test_the_aria_chapter_adds_a_further_checkpoint_and_says_what_it_cannot_run(small_aria, monkeypatch):
    monkeypatch.setenv("ARIA_LAB_ARIA", str(small_aria.folder))
    monkeypatch.setenv("ARIA_LAB_STRICT", "1")
    monkeypatch.setenv("ARIA_LAB_TP", "1 2")
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    notebook = nbformat.read(ROOT / "notebooks/02_aria_symptom.ipynb", 4)
    without_vllm = "from aria_tiny_lab.vllm_engine import engine; engine.version_of = lambda name: None"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(without_vllm))
    NotebookClient(notebook, timeout=900).execute()
    text = "\n".join(out.get("data", {}).get("text/plain", "") for c in notebook.cells for out in c.get("outputs", ()))
    assert f"{small_aria.label} agrees with the stand-in" in text and str(small_aria.folder) not in text
    assert "Not run here: the sweep in vLLM. vLLM is not installed" in text
