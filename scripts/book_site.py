"""A Sphinx extension for what plain Markdown cannot give: the way to the code, figures, and a search index."""

import os
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from colab import colab_link, write_with_repository
from docutils import nodes
from run_module import run_module
from search_index import build_index

NOT_RUN = "ARIA_LAB_NOT_RUN"  # the chapters that a partial build shows without results
GET_THE_CODE = "<!-- get the code -->"  # in a page; JupyterLab, whose reader has the code, shows nothing there
_FIGURE = re.compile(r"<!-- figure: (\w+) from (\w+) -->")  # the name that a chapter gave to `show`, and the chapter


def heading_anchor(title: str) -> str:
    """As JupyterLab makes it, so that one link to a section works in both."""
    return title.replace(" ", "-")


def web_address(remote: str) -> str | None:
    """A git remote as a page that a visitor can open, without any credentials. None for a folder."""
    if short_form := re.fullmatch(r"[\w.-]+@([\w.-]+):(.+)", remote):
        remote = f"ssh://{short_form[1]}/{short_form[2]}"
    parts = urlsplit(remote)
    if parts.scheme not in ("http", "https", "ssh") or "." not in (parts.hostname or ""):
        return None
    path = parts.path.rstrip("/").removesuffix(".git")
    if parts.scheme == "ssh":
        return f"https://{parts.hostname}{path}"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


def repository(root: Path) -> str | None:
    if given := os.environ.get("ARIA_LAB_REPOSITORY"):
        return web_address(given)
    if on_github := os.environ.get("GITHUB_REPOSITORY"):
        return f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{on_github}"
    if not (root / ".git").exists():
        return None
    origin = subprocess.run(["git", "config", "remote.origin.url"], cwd=root, capture_output=True, text=True)
    return web_address(origin.stdout.strip())


def _archive_folder(root: Path) -> str:
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    return f"{project['name'].replace('-', '_')}-{project['version']}"


def way_to_the_code(root: Path) -> str:
    """Markdown, for a page one folder below the site's top."""
    folder, address = _archive_folder(root), repository(root)
    archive = f'<a href="../{folder}.tar.gz" download>the source archive</a>'
    if address:
        commands = f"git clone {address} aria-tiny-lab\ncd aria-tiny-lab"
        return f"Download {archive}, or clone [the repository]({address}):\n\n```sh\n{commands}\n```"
    return f"Download {archive}, and unpack it:\n\n```sh\ntar -xf {folder}.tar.gz\ncd {folder}\n```"


def with_figures(page: str) -> str:
    """A page asks for a chapter's figure in a comment, because JupyterLab would show MyST's directive as raw text."""
    return _FIGURE.sub(r"```{glue} \1\n:doc: ../notebooks/\2.ipynb\n```", page)


def _fill_in(app: Any, page: str, source: list[str]) -> None:
    source[0] = with_figures(source[0])
    if GET_THE_CODE in source[0]:
        source[0] = source[0].replace(GET_THE_CODE, way_to_the_code(Path(app.srcdir)))


def _prose_pages(app: Any, env: Any, *_: object) -> list[str]:
    """They are read again in every build, since the repository's address may have changed."""
    return [page for page in env.found_docs if page.startswith("book/")]


def _not_run() -> list[str]:
    return os.environ.get(NOT_RUN, "").split()


def _leave_out_chapters(app: Any, config: Any) -> None:
    if _not_run():
        config.nb_execution_excludepatterns = [f"{name}.ipynb" for name in _not_run()]
        config.suppress_warnings = [*config.suppress_warnings, "mystnb.glue_ref"]  # the landing page may lack a figure


def _say_if_not_run(app: Any, page: nodes.document) -> None:
    if Path(app.env.docname).name in _not_run():
        text = "This build did not run this chapter, so it shows no results. For those, run make book."
        page.next_node(nodes.section).insert(1, nodes.note("", nodes.paragraph(text=text)))


def _offer_colab(app: Any, page: nodes.document, name: str) -> None:
    folder, _, chapter = name.partition("/")
    link = folder == "notebooks" and colab_link(repository(Path(app.srcdir)), chapter)
    if link:
        reference = nodes.reference(text="Open in Colab", refuri=link)
        page.next_node(nodes.section).insert(1, nodes.paragraph("", "", reference, classes=["lab-colab"]))


def _add_downloads_and_index(app: Any, error: Exception | None) -> None:
    if error or app.builder.name != "html":
        return
    root, site = Path(app.srcdir), Path(app.outdir)
    for offered in (site / "_sources" / "notebooks").glob("*.ipynb"):
        if (source := root / "notebooks" / offered.name).exists():
            write_with_repository(source, offered, repository(root))
    run_module("hatchling", "build", "--target", "sdist", "--directory", str(site), folder=root)
    build_index(site)


def setup(app: Any) -> dict[str, bool]:
    os.environ["ARIA_LAB_STRICT"] = "1"  # for any chapter that Sphinx itself runs
    app.connect("config-inited", _leave_out_chapters)
    app.connect("doctree-read", _say_if_not_run)
    app.connect("source-read", _fill_in)
    app.connect("env-get-outdated", _prose_pages)
    app.connect("doctree-resolved", _offer_colab)
    app.connect("build-finished", _add_downloads_and_index)
    return {"parallel_read_safe": True}
