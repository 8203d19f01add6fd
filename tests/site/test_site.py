"""The built book in Chromium, served from a sub-path. `make check-site` runs this."""

import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from support import ROOT

pytestmark = pytest.mark.browser
SITE, PREFIX = ROOT / "_build" / "html", "/some/sub-path/"
PAGES = [f"{name}.html" for name in re.findall(r"(?:root|file): (\S+)", (ROOT / "_toc.yml").read_text())]
REMNANTS = r"Warning|WARNING|deprecated|Traceback|\d%\||it/s|/tmp/|site-packages|" + re.escape(str(ROOT))


class Handler(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return super().translate_path(path.removeprefix(PREFIX) if path.startswith(PREFIX) else "/outside")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def base():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}{PREFIX}"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as chromium:
        yield chromium


@pytest.fixture
def page(browser, base):
    """A phone's screen. Any error, failed load or request to another host fails the test."""
    problems = []
    with browser.new_page(viewport={"width": 400, "height": 800}) as tab:
        tab.on("pageerror", lambda error: problems.append(str(error)))
        tab.on("console", lambda message: message.type == "error" and problems.append((message.text, message.location)))
        tab.on("response", lambda response: response.status >= 400 and problems.append(response.url))
        tab.route(
            lambda url: not url.startswith(base), lambda route: (problems.append(route.request.url), route.abort())
        )
        yield tab
    assert problems == []


@pytest.mark.parametrize("name", [*PAGES, "genindex.html", "search.html"])
def test_a_page_is_whole(page, base, name):
    page.goto(base + name)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.evaluate("[...document.images].filter(i => !i.naturalWidth || !i.alt.trim()).map(i => i.src)") == []
    assert page.locator(".math").count() == page.locator(".math:has(.katex)").count()
    assert page.locator('.katex-error, .katex [style*="cc0000"], .katex [style*="204, 0, 0"]').count() == 0
    for link in set(page.evaluate("[...document.links].map(a => a.href)")):
        if link.startswith("http://127.0.0.1"):
            assert link.startswith(base)
            parts = urlsplit(link.removeprefix(base))
            content = (SITE / unquote(parts.path)).read_text()
            assert not parts.fragment or f'id="{unquote(parts.fragment)}"' in content, link
    outputs = "\n".join(page.locator(".cell_output").all_inner_texts())
    assert page.locator(".stderr, .traceback").count() == 0
    assert not re.search(f"{REMNANTS}|{re.escape(str(Path.home()))}/", outputs)
    for caption in page.locator(".cell_output figcaption").all_text_contents():
        assert re.search("(?i)measured|emulated|published|diagram", caption)


def test_the_landing_page_shows_both_figures_of_this_build(page, base):
    page.goto(base)
    page.wait_for_url(f"{base}book/index.html")
    page.wait_for_load_state()
    shown = page.locator("article figure img").evaluate_all("images => images.map(image => image.src)")
    chapters = [(SITE / f"notebooks/{name}.html").read_text() for name in ("02_aria_symptom", "06_mixtral_drift")]
    assert [source in chapter for source, chapter in zip(shown, chapters, strict=True)] == [True, True]


def test_a_slider_changes_its_figure(page, base):
    page.goto(f"{base}notebooks/07_bfloat16.html")
    slider = page.locator(".lab-slider").first
    before = slider.locator("img:visible").get_attribute("src")
    slider.locator("input").press("Home")
    assert slider.locator("img:visible").get_attribute("src") != before
    assert slider.locator("output").inner_text() == "1"


def test_a_solution_is_hidden_until_asked_for(page, base):
    page.goto(f"{base}notebooks/01_tensor_parallelism.html")
    solution = page.locator("details", has=page.get_by_text("Solution", exact=True)).first
    assert not solution.locator("pre").is_visible()
    solution.locator("summary").click()
    assert "def partial_sum" in solution.locator("pre").inner_text()


def test_a_phone_gets_a_figure_with_its_panels_stacked(page, base):
    page.goto(f"{base}notebooks/02_aria_symptom.html")
    image, tall = page.locator("article figure img").first, "image => image.naturalHeight > image.naturalWidth"
    assert image.evaluate(tall)
    page.set_viewport_size({"width": 1200, "height": 800})
    page.reload()
    assert not image.evaluate(tall)


def test_a_mystery_answers_the_verdict_that_is_opened(page, base):
    page.goto(f"{base}notebooks/15_mysteries.html")
    replies = []
    for choice in page.locator(".lab-choices").first.locator("details").all():
        assert not choice.locator("p").is_visible()
        choice.locator("summary").click()
        replies.append(choice.locator("p").inner_text().partition(".")[0])
    assert sorted(replies) == ["Not yet", "Not yet", "Right"]


def test_the_field_guide_prints_on_one_sheet(page, base):
    page.goto(f"{base}book/field_guide.html")
    margins = dict.fromkeys(("top", "bottom", "left", "right"), "1cm")
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4", margin=margins))) == 1


def test_search_finds_a_chapter(page, base):
    page.goto(f"{base}search.html?q=philox")
    assert "Which kernel made this table" in page.locator("#search-results li").first.inner_text()


@pytest.mark.parametrize("name", [name for name in PAGES if name.startswith("notebooks/")])
def test_a_chapter_downloads_as_its_notebook(name):
    source = name.replace(".html", ".ipynb")
    assert f'href="../_sources/{source}"' in (SITE / name).read_text()
    assert nbformat.read(SITE / "_sources" / source, 4) == nbformat.read(ROOT / source, 4)
