"""Build the book into _build/html. Jupyter Book's cache sees only the notebooks, so this watches everything else."""

import argparse
import hashlib
import os
import re
import shutil
import signal
import sys
from importlib import metadata
from pathlib import Path

from book_site import NOT_RUN
from huggingface_hub.utils import logging as hub_logging
from run_chapters import run_chapters, without_results

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models import hub
from aria_tiny_lab.core.program import unwind_on

ROOT = Path(__file__).resolve().parent.parent
_SETTINGS = ("ARIA_LAB_ARIA", "ARIA_LAB_MIXTRAL", "ARIA_LAB_TP", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def inputs_digest(root: Path) -> str:
    """Changes with the package's files, the installed versions, and the settings that the notebooks read."""
    digest = hashlib.sha256()
    for path in sorted((root / "aria_tiny_lab").rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(bytes(path.relative_to(root)) + hashlib.sha256(path.read_bytes()).digest())
    versions = sorted({f"{each.name}=={each.version}" for each in metadata.distributions()})
    digest.update(repr([versions, *map(os.environ.get, _SETTINGS)]).encode())
    return digest.hexdigest()


def drop_stale_results(root: Path) -> None:
    cache, stamp, digest = root / "_build" / ".jupyter_cache", root / "_build" / "inputs", inputs_digest(root)
    if not stamp.exists() or stamp.read_text() != digest:
        shutil.rmtree(cache, ignore_errors=True)
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(digest)


def fetch_donor() -> None:
    """Most chapters need it. Once it is cached, this asks nothing of the network."""
    hub_logging.set_verbosity_error()  # it would report each retry
    try:
        hub.fetch(hub.DONOR)
    except LabError as error:
        sys.exit(f"{error}\nNo chapter was run. Run `make book` again when the model can be fetched.")


def chosen(paths: list[Path], numbers: list[str]) -> list[Path]:
    """As people type them: "02", "2", "02,06" or "02_aria_symptom". None means all."""
    by_number = {path.stem.partition("_")[0].lstrip("0"): path for path in paths}
    wanted = {}
    for word in " ".join(numbers).replace(",", " ").split():
        number = Path(word).name.partition("_")[0].lstrip("0")
        if number not in by_number:
            sys.exit(f"There is no chapter {word!r}. CHAPTERS takes numbers from 1 to {len(paths)}.")
        wanted[number] = by_number[number]
    return list(wanted.values()) or paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, help="chapters to run at once (default: as cores and memory allow)")
    parser.add_argument("chapters", nargs="*", help="the numbers of those to run (default: all)")
    arguments = parser.parse_args()
    jobs = arguments.jobs
    if jobs is not None and jobs < 1:
        parser.error(f"JOBS must be 1 or more, not {jobs}")
    names = re.findall(r"file: (notebooks/\S+)", (ROOT / "_toc.yml").read_text())
    paths, cache = [ROOT / f"{name}.ipynb" for name in names], ROOT / "_build" / ".jupyter_cache"
    to_run = chosen(paths, arguments.chapters)
    fetch_donor()
    drop_stale_results(ROOT)
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # this environment's kernel, not one that the user has registered
    unwind_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # which is what stops the kernels
    run_chapters(to_run, cache, jobs)
    os.environ[NOT_RUN] = " ".join(path.stem for path in without_results(paths, cache))
    # A new process, since one of Sphinx's extensions inspects every live object, and torch's warn when it does.
    jupyter_book = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    # --all writes every page again, so that the landing page shows the figures of this build.
    os.execv(sys.executable, [*jupyter_book, "build", "--all", "-W", "-n", "--keep-going", "-q", str(ROOT)])


if __name__ == "__main__":
    main()
