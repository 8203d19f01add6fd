"""A real JupyterLab, started by `make lab` in a copy of the book, and driven in Chromium."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from urllib.parse import unquote

import httpx
import pytest
import support
from support import ROOT

pytestmark = pytest.mark.browser
TOKEN = "only-for-this-test"
DRAWING_SECONDS = 60
CURRENT = ".jp-Document:not(.lm-mod-hidden):not([style*='visibility: hidden'])"
OWN_LINKS = f"{CURRENT} .jp-RenderedMarkdown a:not(.jp-InternalAnchorLink):not([href^='https://'])"


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/api", trust_env=False).is_success


@pytest.fixture
def lab(tmp_path_factory):
    """JupyterLab saves what it runs, so it gets a copy."""
    folder = tmp_path_factory.mktemp("lab")
    for name in ("book", "notebooks", "scripts"):
        shutil.copytree(ROOT / name, folder / name)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    private = {name: str(folder / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")}
    options = f"ARGS=--no-browser --allow-root --port={port} --IdentityProvider.token={TOKEN} --expose-app-in-browser"
    command = ["make", "-f", ROOT / "Makefile", "--assume-old=setup", "lab", f"PYTHON={sys.executable}", options]
    with subprocess.Popen(command, cwd=folder, env=os.environ | private, start_new_session=True) as server:
        try:
            assert support.eventually(lambda: answers(f"http://127.0.0.1:{port}"), 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@pytest.fixture
def page(browser, lab):
    with browser.new_page(viewport={"width": 1280, "height": 800}) as tab:
        tab.set_default_timeout(120_000)
        tab.goto(f"{lab}/?token={TOKEN}")
        tab.locator(f"{CURRENT} h1").wait_for()
        yield tab


def command(page, name, **arguments):
    page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments])


def wait_until_current(page, path):
    page.wait_for_function("path => jupyterapp.shell.currentWidget?.context?.path === path", arg=path)
    page.locator(f"{CURRENT} h1").wait_for(state="attached")


def show(page, path):
    command(page, "docmanager:open", path=path)
    wait_until_current(page, path)
    if path.endswith(".ipynb"):
        page.locator(CURRENT).get_by_role("link", name="Contents", exact=True).wait_for(state="attached")
    # JupyterLab resolves links after it has drawn them.
    resolved = "a => /^(#|http)/.test(a.getAttribute('href'))"
    page.wait_for_function(f"links => [...document.querySelectorAll(links)].every({resolved})", arg=OWN_LINKS)


def test_it_opens_on_the_contents_and_every_link_leads_to_its_page_and_section(page):
    assert page.locator(f"{CURRENT} h1").inner_text().startswith("Contents")
    waiting, seen = ["book/contents.md"], set()
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        show(page, path)
        assert not re.search(r"```|:::|\{(term|glue|glossary)\}|<!--", page.locator(CURRENT).inner_text())
        for index in range(page.locator(OWN_LINKS).count()):
            show(page, path)
            link = page.locator(OWN_LINKS).nth(index)
            address, _, section = unquote(link.get_attribute("href")).partition("#")
            target = address.partition("/files/")[2].partition("?")[0] or path
            assert (ROOT / target).is_file(), (path, address)
            link.dispatch_event("click")  # some are inside a closed answer
            wait_until_current(page, target)
            if section:
                heading = page.locator(f'{CURRENT} :is([id="{section}"], [data-jupyter-id="{section}"])')
                assert support.eventually(lambda h=heading: 0 < h.bounding_box()["y"] < 800), (path, target, section)
            assert page.locator(".jp-Dialog").count() == 0
            waiting.append(target)
    pages = {path.relative_to(ROOT).as_posix() for path in (*ROOT.glob("book/*.md"), *ROOT.glob("notebooks/*.ipynb"))}
    assert seen == pages - {"book/index.md"}


def assert_comes_to_show(element, pattern):
    """JupyterLab draws a cell's text over the frames that follow its run, so it may be empty or cut short at first."""
    is_shown = support.eventually(lambda: re.search(pattern, element.inner_text()), DRAWING_SECONDS)
    assert is_shown, element.inner_text()


def test_a_mystery_is_solved_after_run_all(page):
    def answer(verdict, place):
        cell = page.locator(f"{CURRENT} .jp-CodeCell", has_text="# Your verdict")
        cell.locator(".cm-content").fill(f"# Your verdict\ncase.submit({verdict!r}, {place!r})")
        command(page, "notebook:run-cell")
        return cell.locator(".jp-OutputArea-output")

    show(page, "notebooks/15_mysteries.ipynb")
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status === 'idle'")
    command(page, "notebook:run-all-cells")
    notebook, place = page.locator(CURRENT), "model.layers.1.self_attn"
    assert_comes_to_show(notebook, r"\d+ of 10 solved")
    assert_comes_to_show(notebook, r"starts in: \S+\s")
    assert re.search(r"starts in: (\S+)", notebook.inner_text())[1] == place
    assert "no longer holds" not in notebook.inner_text()
    assert_comes_to_show(answer("Logic bug", f"{place}.v_proj"), r"^Not yet\. The verdict is right, but")
    assert_comes_to_show(answer("Logic bug", place), r"^Right\. The fault was: RoPE")
