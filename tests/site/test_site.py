"""The built book in Chromium, served from a sub-path. `make check-site` runs this."""

import re
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlencode, urlsplit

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


@pytest.fixture
def page(browser, base):
    """A phone's screen. Any error, failed load or request to another host fails the test."""
    problems = []
    with browser.new_page(viewport={"width": 390, "height": 800}) as tab:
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
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("[...document.images].filter(i => !i.naturalWidth || !i.alt.trim()).map(i => i.src)") == []
    assert page.locator(".math").count() == page.locator(".math:has(.katex)").count()
    assert page.locator('.katex-error, .katex [style*="cc0000"], .katex [style*="204, 0, 0"]').count() == 0
    for link in set(page.evaluate("[...document.links].map(a => a.href)")):
        if link.startswith("http://127.0.0.1"):
            assert link.startswith(base)
            parts = urlsplit(link.removeprefix(base))
            content = (SITE / unquote(parts.path)).read_bytes()
            assert not parts.fragment or f'id="{unquote(parts.fragment)}"'.encode() in content, link
    outputs = "\n".join(page.locator(".cell_output").all_inner_texts())
    assert page.locator(".stderr, .traceback").count() == 0
    assert not re.search(f"{REMNANTS}|{re.escape(str(Path.home()))}/", outputs)
    for caption in page.locator(".cell_output figcaption").all_text_contents():
        assert re.search("(?i)measured|interpreted|emulated|published|diagram", caption)
        assert not re.match(r"(Measured|Emulated)\b(?!:)|Brackets", caption), "it should first say what it shows"
    assert not re.search(r"(?<![\d.])1 nats|logits is|\b0\.0+%\.|no longer holds that", outputs)
    assert [
        text for text in page.locator(".cell_output th").all_text_contents() if re.fullmatch(r"[a-z1]+_\w+", text)
    ] == []
    assert page.locator("div.highlight pre").count() == page.locator("button.copybtn").count()


def test_the_landing_page_shows_both_figures_of_this_build(page, base):
    page.goto(base)
    page.wait_for_url(f"{base}book/index.html")
    page.wait_for_load_state()
    shown = page.locator("article figure img").evaluate_all("images => images.map(image => image.src)")
    chapters = [(SITE / f"notebooks/{name}.html").read_text() for name in ("02_aria_symptom", "06_mixtral_drift")]
    assert [source in chapter for source, chapter in zip(shown, chapters, strict=True)] == [True, True]


def test_stepping_through_the_assembly_shows_the_lower_half_go(page, base):
    page.goto(f"{base}notebooks/10_real_kernel.html")
    steps = page.locator(".lab-steps")
    for _ in range(3):
        steps.locator("input").press("ArrowRight")
    assert steps.locator("li[aria-current]:visible").inner_text().startswith("v_perm_b32")
    assert "now another value" in steps.locator(".lab-bits:visible").inner_text()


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


def test_a_mystery_under_load_shows_only_the_experiment_that_is_chosen(page, base):
    page.goto(f"{base}notebooks/22_load_mysteries.html")
    experiments, answers = page.locator(".lab-choices").all()[-2:]
    experiments.get_by_text("Send one short request").click()
    assert ["is right to" in text for text in experiments.locator("details p:visible").all_inner_texts()] == [True]
    assert [text.startswith("Right") for text in answers.locator("details p").all_text_contents()].count(True) == 1


def test_the_schedulers_diagram_steps(page, base):
    page.goto(f"{base}notebooks/18_the_scheduler.html")
    slider = page.locator(".lab-slider")
    slider.locator("input").press("ArrowRight")
    assert slider.locator("img:visible").get_attribute("alt").endswith("(step: 1)")


def test_the_field_guide_prints_on_one_sheet(page, base):
    page.goto(f"{base}book/field_guide.html")
    margins = dict.fromkeys(("top", "bottom", "left", "right"), "1cm")
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4", margin=margins))) == 1


def search(page, base, words):
    """The titles of the pages found, and all the text of the results."""
    page.goto(f"{base}search.html?{urlencode({'q': words})}")
    page.locator(".pagefind-ui__message", has_text=re.compile("results? for")).wait_for()
    page.wait_for_function("!document.querySelector('.pagefind-ui__loading')")
    titles = page.locator(".pagefind-ui__result-inner > .pagefind-ui__result-title").all_inner_texts()
    return titles, page.locator("#search-results").inner_text()


@pytest.mark.parametrize(
    ("words", "title", "within"),
    [
        ("--tiny", "Checking a model", 2),
        ("--engine-arg", "Commands", 1),
        ("tensor_parallel_size", "Glossary", 3),
        ("DeepSeek-V3", "Is Aria the only one?", 1),
        ("gibberish", "Field guide", 2),
        ("onboarding", "Teaching plan", 2),
        ("quantized", "Quantised models", 2),
        ("4-bit", "four bits", 3),
        ("concurrent requests", "The request before yours", 3),
        ("one-line fix", "The catch", 5),
        ("philox", "Which kernel made this table", 1),
    ],
)
def test_search_finds_a_flag_a_model_and_a_symptom(page, base, words, title, within):
    titles, text = search(page, base, words)
    assert any(title in found for found in titles[:within]), titles
    assert not re.search(r"Show the code|Hide the code|Previous:|Skip to|\w#", text)  # a heading ends in its anchor


def test_search_leads_to_a_section_and_to_a_models_own_row(page, base):
    for words, target in (("Zaya", "16_survey.html#model-zaya"), ("--engine-arg", "commands.html#aria-lab-sweep")):
        search(page, base, words)
        links = page.locator(".pagefind-ui__result-nested a").evaluate_all("links => links.map(link => link.href)")
        assert any(link.endswith(target) for link in links), links


def test_search_keeps_the_mysteries_answers(page, base):
    titles, text = search(page, base, "truncating")
    assert titles and "The fault was" not in text and not any("Mystery" in title for title in titles)


def test_a_search_control_is_in_view_far_down_the_book_and_leads_to_results(page, base):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"{base}book/contributing.html")
    button = page.locator(".article-header-buttons .search-button")
    assert 0 <= button.bounding_box()["y"] < 800
    button.click()
    page.locator("#pst-search-dialog input").fill("philox")
    page.keyboard.press("Enter")
    page.locator(".pagefind-ui__result-link").first.click()
    page.wait_for_url(f"{base}notebooks/09_which_kernel.html*")


def test_opened_as_a_file_search_says_how_to_serve_the_book(browser):
    with browser.new_page() as tab:
        tab.goto((SITE / "search.html").as_uri() + "?q=philox")
        assert tab.get_by_text("make serve").is_visible()


def test_the_survey_is_filtered_by_a_familiar_name_and_links_to_its_finding(page, base):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{base}notebooks/16_survey.html")
    rows = page.locator(".lab-directory tbody tr:visible")
    assert rows.count() > 60
    page.locator(".lab-directory input").fill("qwen3 moe")
    assert rows.count() == 1 and page.locator(".lab-directory output").inner_text().startswith("1 of")
    name, verdict = rows.locator("td").all_inner_texts()[:2]
    assert (name, verdict) == ("Qwen3-MoE", "logic bug in vLLM 0.36.0")
    rows.locator("button.copybtn").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == "aria-lab survey qwen3_moe --vllm 0.36.0 --tp 1 --workload single"
    rows.locator("a").click()
    assert page.locator(":target").inner_text().startswith("Biases in the checkpoint are dropped")


@pytest.mark.parametrize(
    ("typed", "architecture", "at_most"),
    [
        ("Llama 3", "llama", 1),
        ("LlamaForCausalLM", "llama", 4),
        ("Qwen/Qwen3-8B", "qwen3", 12),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama", 1),
        ("mistralai/Mixtral-8x7B-v0.1", "mixtral", 1),
        ("Qwen/Qwen2.5-7B-Instruct", "qwen2", 4),
        ("google/gemma-3-27b-it", "gemma3_text", 4),
        ("PaliGemmaForConditionalGeneration", "paligemma", 1),
    ],
)
def test_the_filter_knows_the_names_that_people_type(page, base, typed, architecture, at_most):
    page.goto(f"{base}notebooks/16_survey.html")
    page.locator(".lab-directory input").fill(typed)
    assert page.locator(f"#model-{architecture}").is_visible()
    assert page.locator(".lab-directory tbody tr:visible").count() <= at_most


def test_a_link_in_the_look_up_table_lands_on_its_own_row(page, base):
    page.goto(f"{base}notebooks/16_survey.html")
    page.locator("#model-zaya a").click()
    assert "zaya" in page.locator("tr:target").inner_text()


@pytest.mark.parametrize("name", PAGES)
def test_no_column_of_a_table_is_off_a_phones_screen(page, base, name):
    page.goto(base + name)
    page.evaluate("document.fonts.ready")
    cells = page.locator("article td:visible")
    assert (
        cells.evaluate_all("all => all.filter(c => c.getBoundingClientRect().right > 390).map(c => c.innerText)") == []
    )


def test_a_wrapped_command_is_indented_and_is_copied_as_it_was_written(page, base):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{base}book/requests.html")
    listing = page.locator(".highlight-sh").first
    starts = listing.locator(".lab-line").first.evaluate(
        "line => { const text = new Range(); text.selectNodeContents(line);"
        " return [...text.getClientRects()].filter(box => box.width).map(box => [box.top, box.left]) }"
    )
    assert min(left for top, left in starts if top > starts[0][0] + 5) > starts[0][1] + 10
    listing.locator("button.copybtn").click()
    assert page.evaluate("navigator.clipboard.readText()") + "\n```" in (ROOT / "book/requests.md").read_text()


@pytest.mark.parametrize("name", ["book/api.html", "book/servers.html", "book/real_faults.html"])
def test_a_word_of_code_that_has_to_wrap_flows_with_the_text(page, base, name):
    page.goto(base + name)
    boxes = page.locator("article td span.pre").evaluate_all(
        "all => all.flatMap(word => [...word.getClientRects()].map(box => box.height))"
    )
    assert max(boxes) < 1.9 * min(boxes), "a box that holds two lines puts its neighbours out of order"


def test_a_diffs_removed_lines_have_the_texts_own_colour_in_the_dark(page, base):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{base}notebooks/21_bisect.html")
    colour = "element => getComputedStyle(element).color"
    assert page.locator(".gd").first.evaluate(colour) == page.locator("article p").first.evaluate(colour)


@pytest.mark.parametrize("name", [name for name in PAGES if name.startswith("notebooks/")])
def test_formulas_are_whole_on_the_narrowest_phone(page, base, name):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(base + name)
    page.evaluate("document.fonts.ready")
    cut = (
        "[...document.querySelectorAll('div.math .katex-html .base')].filter(part => part.getBoundingClientRect().right"
    )
    cut += " > part.closest('div.math').getBoundingClientRect().right + 1).map(part => part.innerText)"
    assert page.evaluate(cut) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_drawer_closes_after_a_tap(page, base):
    page.goto(f"{base}notebooks/04_the_catch.html")
    page.locator(".bd-header-article .secondary-toggle").click()
    page.locator("dialog[open]").get_by_role("link", name="Read TP off the error").click()
    assert page.locator("dialog[open]").count() == 0


def test_a_rate_stays_on_one_line(page, base):
    page.goto(f"{base}notebooks/11_what_fails.html")
    lines = "cell => { const text = new Range(); text.selectNodeContents(cell); return text.getClientRects().length }"
    assert {cell.evaluate(lines) for cell in page.locator("td", has_text=re.compile(r"^\d+/\d+ = ")).all()} == {1}


@pytest.mark.parametrize("name", ["02_aria_symptom", "16_survey"])
def test_a_table_of_sentences_needs_no_scrolling_on_a_phone(page, base, name):
    page.goto(f"{base}notebooks/{name}.html")
    boxes = page.locator(".lab-table:has(.lab-wordy)")
    assert set(boxes.evaluate_all("boxes => boxes.map(box => box.scrollWidth - box.clientWidth)")) == {0}


def test_the_extra_all_reduce_is_highlighted_in_each_log(page, base):
    page.goto(f"{base}notebooks/04_the_catch.html")
    rows = page.locator("tr.lab-highlight").all_text_contents()
    assert rows and all("shared_experts.down_proj" in row for row in rows)


def test_the_landing_page_offers_the_source_and_both_routes(page, base):
    page.goto(f"{base}book/index.html")
    assert re.search(r"(?s)reconstruct.*On a laptop.*On a ROCm box", page.locator("article").inner_text())
    with page.expect_download() as download:
        page.get_by_role("link", name="the source archive").click()
    with tarfile.open(download.value.path()) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"Makefile", "_config.yml", "notebooks/04_the_catch.ipynb", "aria_tiny_lab/data/texts.json"} <= names
    assert not any(name.startswith((".venv", "_build", ".git/")) for name in names)


@pytest.mark.parametrize("name", [name for name in PAGES if name.startswith("notebooks/")])
def test_a_chapter_downloads_as_its_notebook(name):
    source = name.replace(".html", ".ipynb")
    assert f'href="../_sources/{source}"' in (SITE / name).read_text()
    offered, own = (nbformat.read(folder / source, 4).cells for folder in (SITE / "_sources", ROOT))
    assert offered[0] == own[0] and offered[2:] == own[2:]  # the second has the repository's address


@pytest.mark.parametrize("name", ["04_the_catch", "18_the_scheduler", "19_quantisation", "21_bisect"])
def test_a_diffs_changed_lines_are_whole_on_a_phone(page, base, name):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{base}notebooks/{name}.html")
    hidden = page.locator(".highlight-diff pre").evaluate_all(
        "all => all.map(pre => pre.scrollWidth - pre.clientWidth)"
    )
    assert hidden and max(hidden) <= 1
