"""Built models and fetched releases, kept outside the repository. A folder there is always complete."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.files import cache_dir
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.progress import progress


def cached(key: str, build: Callable[[Path], None], part: str = "models", doing: str = "") -> Path:
    """The folder for `key`, built if it is missing. Change the key whenever `build` would write something else."""
    folder = cache_dir(part) / key
    if folder.is_dir():
        return folder
    partial = folder.with_name(f".{key}.partial")
    with FileLock(cache_dir("locks") / key):
        if not folder.is_dir():  # another builder may have finished while this one waited
            shutil.rmtree(partial, ignore_errors=True)  # left by a builder that was killed
            try:
                partial.mkdir()
                with progress(None, doing or f"Building {key}"), quiet_transformers():
                    build(partial)
                partial.rename(folder)
            except (OSError, SafetensorError) as error:
                raise LabError(f"Cannot build {folder}: {one_line(error)}") from error
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
