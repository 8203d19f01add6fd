import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import colab
import nbformat
import playing
from support import ROOT


def test_every_chapter_starts_with_the_same_installer():
    firsts = {nbformat.read(path, 4).cells[1].source for path in playing.NOTEBOOKS}
    assert len(firsts) == 1 and "%pip install" in firsts.pop()


def test_only_a_repository_on_github_gets_a_link():
    link = colab.colab_link("https://github.com/team/book", "07_bfloat16")
    assert link == "https://colab.research.google.com/github/team/book/blob/colab/07_bfloat16.ipynb"
    assert colab.colab_link("https://example.org/team/book", "07_bfloat16") is None
    assert colab.colab_link(None, "07_bfloat16") is None


def committed_copy(folder):
    shutil.copytree(ROOT / "aria_tiny_lab", folder / "aria_tiny_lab", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder.as_uri()


def python_without_the_package(folder):
    """Like Colab's, it already has torch and the other large libraries."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if "aria_tiny_lab" not in library.name:
            (packages / library.name).symlink_to(library)
    return folder / "bin" / "python", packages


def test_a_downloaded_chapter_installs_the_package_once_and_runs(tmp_path):
    address = committed_copy(tmp_path / "repository")
    python, packages = python_without_the_package(tmp_path / "bare")
    kernel = tmp_path / "jupyter" / "kernels" / "python3"
    kernel.mkdir(parents=True)
    start = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": start, "language": "python", "display_name": "bare"}))
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "ARIA_LAB_REPOSITORY")}
    env |= {"JUPYTER_PATH": str(tmp_path / "jupyter"), "ARIA_LAB_STRICT": "1"}

    def run(repository):
        colab.write_with_repository(playing.NOTEBOOKS[0], tmp_path / "chapter.ipynb", repository)
        command = [python, "-c", "from nbclient.cli import main; main()", "chapter.ipynb"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "Set `repository`" in run(None).stderr
    done = run(address)
    assert done.returncode == 0 and (packages / "aria_tiny_lab").is_dir(), done.stderr
    assert run("file:///no/such/repository").returncode == 0
