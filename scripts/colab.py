"""Lets a chapter run away from the checkout, as it must in Colab. None of this has been tried in Colab itself.

A chapter's first cell installs the package if it is missing. Only a build knows the repository's address, so it writes
that into the notebooks that the site offers. The publishing workflow pushes those to a branch, since Colab opens
notebooks only from GitHub.
"""

from pathlib import Path

import nbformat

BRANCH = "colab"
_GITHUB = "https://github.com/"
_UNKNOWN = 'repository = ""'


def colab_link(repository: str | None, chapter: str) -> str | None:
    if not (repository and repository.startswith(_GITHUB)):
        return None
    return f"https://colab.research.google.com/github/{repository.removeprefix(_GITHUB)}/blob/{BRANCH}/{chapter}.ipynb"


def write_with_repository(source: Path, target: Path, repository: str | None) -> None:
    notebook = nbformat.read(source, 4)
    installer = next(cell for cell in notebook.cells if cell.cell_type == "code")
    if repository:
        installer.source = installer.source.replace(_UNKNOWN, f"repository = {repository!r}")
    nbformat.write(notebook, target)
