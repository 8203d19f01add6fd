import re
import shutil
import subprocess
from importlib import metadata

import book_site
import playing
import pytest
from playing import markdown
from support import ROOT

from aria_tiny_lab.core.versions import version_of
from aria_tiny_lab.vllm_engine.engine import TESTED

PROSE = sorted(ROOT.glob("book/*.md"))


def test_the_contents_page_lists_every_page():
    listed = {
        (ROOT / "book" / link).resolve() for link in re.findall(r"\]\((.*?)\)", markdown(ROOT / "book/contents.md"))
    }
    assert listed == {*PROSE, *playing.NOTEBOOKS} - {ROOT / "book/index.md", ROOT / "book/contents.md"}


def test_each_chapter_links_to_its_neighbours():
    for earlier, later in zip(playing.NOTEBOOKS, playing.NOTEBOOKS[1:], strict=False):
        assert re.search(rf"Next: \[.*\]\({later.name}\)", markdown(earlier))
        assert re.search(rf"Previous: \[.*\]\({earlier.name}\)", markdown(later))


@pytest.mark.parametrize("path", [*PROSE, *playing.NOTEBOOKS], ids=lambda path: path.stem)
def test_a_command_with_flags_is_in_a_block(path):
    prose = re.sub(r"(?s)```.*?```", "", markdown(path))
    assert re.findall(r"`(?:\S*aria-lab|make|pip) [^`]*(?:--|=|\[)[^`]*`", prose) == []


@pytest.mark.parametrize("path", PROSE, ids=lambda path: path.stem)
def test_a_page_has_no_markup_that_jupyterlab_would_show_raw(path):
    assert re.findall(r"(?m)^(?::::|```\{|\(\S+\)=).*", markdown(path)) == []


def test_the_built_landing_page_takes_two_figures_that_chapters_name():
    built = book_site.with_figures(markdown(ROOT / "book/index.md"))
    figures = re.findall(r"```\{glue\} (\w+)\n:doc: (\S+)\n```", built)
    assert [name for name, _ in figures] == ["coherence", "drift"]
    for name, chapter in figures:
        assert rf"name=\"{name}\"" in (ROOT / "book" / chapter).read_text()


@pytest.mark.skipif(version_of("vllm") != TESTED, reason=f"needs vLLM {TESTED}")
@pytest.mark.parametrize(
    ("command", "ending"),
    [("patch -p1 --fuzz=0", "\n"), ("git apply", "\n"), ("patch -p1", "")],  # the copy button drops the last newline
)
def test_the_fix_in_chapter_4_applies_to_vllms_file(tmp_path, command, ending):
    if not shutil.which(program := command.split()[0]):
        pytest.skip(f"needs {program}")
    diff = re.search(r"(?s)```diff\n(.*?)\n```", markdown(playing.NOTEBOOKS[3]))[1]
    name = "vllm/model_executor/models/aria.py"
    released = metadata.distribution("vllm").locate_file(name).read_text()
    (copy := tmp_path / name).parent.mkdir(parents=True)
    copy.write_text(released)
    subprocess.run(command.split(), input=diff + ending, text=True, cwd=tmp_path, check=True)
    last_argument = "            bias=config.mlp_bias,\n"
    assert copy.read_text() == released.replace(last_argument, f"{last_argument}            reduce_results=False,\n")


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("git@example.org:team/book.git", "https://example.org/team/book"),
        ("ssh://git@example.org:2222/team/book.git", "https://example.org/team/book"),
        ("https://me:token@example.org:8443/team/book.git/", "https://example.org:8443/team/book"),
        ("/home/me/book", None),
        ("file:///home/me/book", None),
        ("", None),
    ],
)
def test_the_repository_is_linked_when_it_has_a_web_address(tmp_path, monkeypatch, remote, address):
    for name in ("ARIA_LAB_REPOSITORY", "GITHUB_REPOSITORY"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "pyproject.toml").write_bytes((ROOT / "pyproject.toml").read_bytes())
    for command in (["init", "-q"], ["config", "remote.origin.url", remote]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    text = book_site.way_to_the_code(tmp_path)
    assert ".tar.gz" in text and "token" not in text and "/home" not in text
    assert re.findall(r"\[the repository\]\((.*?)\)", text) == ([address] if address else [])
