"""Build the book into _build/html. Jupyter Book's cache sees only the notebooks, so this watches everything else."""

import hashlib
import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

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


def main() -> None:
    drop_stale_results(ROOT)
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # this environment's kernel, not one that the user has registered
    from jupyter_book.cli.main import main as jupyter_book

    # --all writes every page again, so that the landing page shows the figures of this build.
    sys.exit(jupyter_book(["build", "--all", "-W", "-n", "--keep-going", str(ROOT)]))


if __name__ == "__main__":
    main()
