import re
import subprocess
from importlib import metadata

import book_site
import playing
import pytest
from support import ROOT

from aria_tiny_lab.core.versions import version_of
from aria_tiny_lab.vllm_engine.engine import TESTED

PROSE = sorted(ROOT.glob("book/*.md"))


def markdown(path):
    if path.suffix == ".md":
        return path.read_text()
    cells = playing.read(playing.NOTEBOOKS.index(path) + 1).cells
    return "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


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


@pytest.mark.skipif(version_of("vllm") != TESTED, reason=f"needs vLLM {TESTED}")
def test_the_fix_in_chapter_4_applies_to_vllms_file():
    diff = re.search(r"(?s)```diff\n(.*?)```", markdown(playing.NOTEBOOKS[3]))[1].splitlines()
    path, start = diff[0].removeprefix("--- a/"), int(re.match(r"@@ -(\d+)", diff[2])[1])
    before = [line[1:] for line in diff[3:] if not line.startswith("+")]
    lines = metadata.distribution("vllm").locate_file(path).read_text().splitlines()
    assert lines[start - 1 :][: len(before)] == before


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
