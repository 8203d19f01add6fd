"""Build the book's search index with Pagefind, from a copy of the pages that is marked up for it."""

import tempfile
from pathlib import Path

from bs4 import BeautifulSoup
from run_module import run_module

_NOT_SEARCHED = (
    ".headerlink, .lab-neighbours, .lab-colab, .lab-slider label, .lab-directory label, .math",  # furniture
    "details, .lab-choices",  # folded code, and answers
    ".lab-directory pre, .cell_output .highlight-sh",  # the survey repeats one command many times
)


def with_anchored_headings(page: str) -> str:
    """Pagefind files a match under the last heading that has an id, and Sphinx gives ids to sections instead.

    Each row of the survey's look-up table becomes a heading too, so that a match leads to that row.
    """
    start, end = page.index("<article"), page.rindex("</article>") + len("</article>")
    soup = BeautifulSoup(page[start:end], "html.parser")  # the rest is not searched, and is slow to parse
    for heading in soup.select("section[id] > :is(h2, h3, h4)"):
        heading["id"] = heading.find_parents("section")[0]["id"]
    for name in soup.select(".lab-directory tr[id] b"):
        name.name = "h5"
        name["id"] = name.find_parents("tr")[0]["id"]
    for caption in soup.select(".lab-directory figcaption"):
        caption.decompose()  # it would be filed under the last row
    return page[:start] + str(soup) + page[end:]


def build_index(site: Path) -> None:
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("book", "notebooks"):
            Path(copy, folder).mkdir()
            for page in (site / folder).glob("*.html"):
                Path(copy, folder, page.name).write_text(with_anchored_headings(page.read_text("utf-8")), "utf-8")
        options = [
            f"--site={copy}",
            f"--output-path={site / 'pagefind'}",
            "--root-selector=article.bd-article",
            f"--exclude-selectors={', '.join(_NOT_SEARCHED)}",
            "--include-characters=-_",  # so that the flag --tiny is not the word in tiny-aria
        ]
        run_module("pagefind", *options)
